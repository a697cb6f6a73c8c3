"""The encoder of AutoencoderKL and of FLUX.2 on diffusers' weights, channels last and fused."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from stoker_worker.autoencoders.fast.convolution import Conv
from stoker_worker.autoencoders.fast.layers import (
    InputConv,
    Linear,
    attend,
    operations_for,
    scale_pixels,
    turn_over,
)
from stoker_worker.autoencoders.fast.tiles import PhotoConv
from stoker_worker.runtime.device import true_fp32

Layer = Callable[[Tensor], Tensor]


class ImageEncoder:
    """uint8 [B, H, W, 3] on the VAE's device -> the posterior's mean and log variance.

    The result is [B, 2C, h, w], in float32.
    """

    def __init__(self, vae: Any, dtype: torch.dtype | None = None) -> None:
        config, encoder = vae.config, vae.encoder
        if set(config.down_block_types) != {"DownEncoderBlock2D"} or config.act_fn != "silu":
            raise NotImplementedError("the fast path covers the usual AutoencoderKL alone")
        self._dtype = dtype or vae.dtype
        self._multiple = 2 ** (len(encoder.down_blocks) - 1)
        build = _Builder(operations_for(vae.device), self._dtype)
        self._layers: list[Layer] = [
            InputConv(encoder.conv_in.weight, encoder.conv_in.bias, self._dtype)
        ]
        for block in encoder.down_blocks:
            self._layers += map(build.residual, block.resnets)
            self._layers += [build.conv(each.conv, stride=2) for each in block.downsamplers or []]
        first, second = encoder.mid_block.resnets
        self._layers += [
            build.residual(first),
            *map(build.attention, filter(None, encoder.mid_block.attentions)),
            build.residual(second),
            build.norm(encoder.conv_norm_out),
            build.conv(encoder.conv_out),
            torch.Tensor.float,
        ]
        if vae.quant_conv is not None:
            self._layers.append(Linear(vae.quant_conv.weight, vae.quant_conv.bias, torch.float32))

    def __call__(self, pixels: Tensor) -> Tensor:
        _, height, width, _ = pixels.shape
        if height % self._multiple or width % self._multiple:
            raise ValueError(f"need sides of {self._multiple}k pixels, got {width} x {height}")
        with torch.inference_mode(), true_fp32():
            x = scale_pixels(turn_over(pixels), self._dtype)
            for layer in self._layers:
                x = layer(x)
            return turn_over(x).permute(0, 3, 1, 2).contiguous()


class _Builder:
    """Makes our layers from diffusers' modules."""

    def __init__(self, ops: ModuleType, dtype: torch.dtype) -> None:
        self._ops, self._dtype = ops, dtype

    def conv(self, module: Any, stride: int = 1) -> Callable[..., Tensor]:
        weight, bias = module.weight, module.bias.detach().float()
        conv = PhotoConv(weight, self._dtype) if stride == 1 else Conv(weight, self._dtype, stride)
        return lambda x, residual=None: self._ops.add(conv(x), bias, residual, self._dtype)

    def norm(self, module: Any, bias: Tensor | None = None, silu: bool = True) -> Layer:
        norm = torch.nn.GroupNorm(module.num_groups, module.num_channels, module.eps)
        norm.to(module.weight.device).load_state_dict(module.state_dict())
        return lambda x: self._ops.group_norm(x, norm, bias, silu)

    def linear(self, module: Any) -> Layer:
        return Linear(module.weight, module.bias, self._dtype)

    def residual(self, block: Any) -> Layer:
        norm1, conv1 = self.norm(block.norm1), PhotoConv(block.conv1.weight, self._dtype)
        # The second norm adds the first convolution's bias on its way.
        norm2 = self.norm(block.norm2, block.conv1.bias.detach().float())
        conv2 = self.conv(block.conv2)
        shortcut = self.linear(block.conv_shortcut) if block.conv_shortcut else lambda x: x
        return lambda x: conv2(norm2(conv1(norm1(x))), shortcut(x))

    def attention(self, block: Any) -> Layer:
        norm, project = self.norm(block.group_norm, silu=False), self.linear(block.to_out[0])
        inputs = [self.linear(each) for each in (block.to_q, block.to_k, block.to_v)]

        def layer(x: Tensor) -> Tensor:
            normalised = norm(x)
            return project(attend(*(linear(normalised) for linear in inputs))).add_(x)

        return layer
