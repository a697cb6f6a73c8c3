"""The encoders of Wan's design on diffusers' weights, in half the arithmetic or less.

Those are Wan2.1's and Qwen-Image's, and with shortcuts around each stage, Wan2.2's and
Qwen-Image 2.1's. A first frame has only zeros behind it, so it needs 2D convolutions alone, and
photos go through those in batches. Later frames go through Winograd's algorithm along time, four
at once.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker_worker.autoencoders.fast import portable, winograd
from stoker_worker.autoencoders.fast.convolution import Conv, bands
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

# The earlier frames that each causal layer needs for the clip's next chunk. Without a memory,
# the frames are photos, which have nothing to do with each other.
Memory = dict[object, Tensor] | None
Layer = Callable[[Tensor, Memory], Tensor]

# The size of one chunk's activations. A GPU wants few launches, a CPU a warm cache.
_CHUNK_BYTES = {"cuda": 640 * 2**20, "cpu": 8 * 2**20}


@dataclass(frozen=True)
class _Arithmetic:
    ops: ModuleType
    dtype: torch.dtype
    # For convolutions of normalised values. Those are small, so fp16 can hold them, and its three
    # more bits than bf16 outweigh what Winograd's transforms lose.
    conv_dtype: torch.dtype
    use_winograd: bool


class WanEncoder:
    """uint8 [B, 1 + 4k, H, W, colours] on the VAE's device -> the raw posterior mean.

    The result is [B, C, 1 + k, h, w], in float32.
    """

    def __init__(self, vae: Any, dtype: torch.dtype | None = None) -> None:
        if vae.config.attn_scales:
            raise NotImplementedError("the fast path has attention in the middle block alone")
        self._patch = vae.config.get("patch_size") or 1
        self._dtype = dtype or vae.dtype
        ops, half = operations_for(vae.device), self._dtype != torch.float32
        math = _Arithmetic(
            ops,
            self._dtype,
            conv_dtype=torch.float16 if half and ops is not portable else self._dtype,
            use_winograd=not half or ops is not portable,
        )
        self._stages = _stages(vae.encoder, math)
        self._multiple = self._patch * 2 ** (len(self._stages) - 1)
        self._chunk_bytes = _CHUNK_BYTES.get(vae.device.type, _CHUNK_BYTES["cpu"])
        channels = vae.config.z_dim
        weight, bias = vae.quant_conv.weight[:channels], vae.quant_conv.bias[:channels]
        self._mean = Linear(weight, bias, torch.float32)

    def __call__(self, clips: Tensor) -> Tensor:
        _, length, height, width, _ = clips.shape
        if length % 4 != 1 or height % self._multiple or width % self._multiple:
            shape = f"{length} frames of {width} x {height}"
            raise ValueError(f"need 1 + 4k frames with sides of {self._multiple}k, got {shape}")
        with torch.inference_mode(), true_fp32():
            if length == 1:
                means = self._encode_photos(clips[:, 0])[:, None]
            else:
                means = torch.stack([self._encode_clip(clip) for clip in clips])
            return means.permute(0, 4, 1, 2, 3).contiguous()

    def _encode_photos(self, photos: Tensor) -> Tensor:
        x = turn_over(_patches_as_channels(photos, self._patch))
        for _, layers in self._stages:
            x = _run(layers, x, None)
        return turn_over(self._mean(x.float()))

    def _encode_clip(self, frames: Tensor) -> Tensor:
        chunks: Iterable[Tensor] = [turn_over(_patches_as_channels(frames, self._patch))]
        for channels, layers in self._stages:
            chunks = self._run_stage(iter(chunks), channels, layers)
        return turn_over(self._mean(torch.cat(list(chunks)).float()))

    def _run_stage(
        self, chunks: Iterator[Tensor], channels: int, layers: list[Layer]
    ) -> Iterator[Tensor]:
        first = next(chunks)
        frame_bytes = first.shape[1] * first.shape[2] * channels * self._dtype.itemsize
        length = 4 * max(1, self._chunk_bytes // (4 * frame_bytes))
        memory: Memory = {}
        for x in chain([first[:1]], _regroup(chain([first[1:]], chunks), length)):
            yield _run(layers, x, memory)


def _run(layers: list[Layer], x: Tensor, memory: Memory) -> Tensor:
    for layer in layers:
        x = layer(x, memory)
    return x


def _patches_as_channels(frames: Tensor, side: int) -> Tensor:
    """In diffusers' order: by colour, then by column, then by row."""
    patches = frames.unflatten(2, (-1, side)).unflatten(1, (-1, side))
    return patches.permute(0, 1, 3, 5, 4, 2).flatten(3).contiguous()


def _regroup(chunks: Iterable[Tensor], length: int) -> Iterator[Tensor]:
    """The same frames in chunks of `length`. Only the last may be shorter."""
    waiting: list[Tensor] = []
    for chunk in chunks:
        while len(chunk):
            room = length - sum(map(len, waiting))
            waiting.append(chunk[:room])
            chunk = chunk[room:]
            if len(waiting[-1]) == room:
                yield torch.cat(waiting) if len(waiting) > 1 else waiting[0]
                waiting = []
    if waiting:
        yield torch.cat(waiting)


def _stages(encoder: Any, math: _Arithmetic) -> list[tuple[int, list[Layer]]]:
    """The layers at each resolution, with their width."""
    stages: list[tuple[int, list[Layer]]] = []
    layers: list[Layer] = [_Input(encoder.conv_in, math)]
    for block in encoder.down_blocks:
        if hasattr(block, "resample"):
            stages.append((block.dim, [*layers, _Downsample(block, math)]))
            layers = []
        elif hasattr(block, "avg_shortcut"):
            layers.append(_BypassedStage(block, math))
            if block.downsampler:
                stages.append((block.downsampler.dim, layers))
                layers = []
        else:
            layers.append(_Residual(block, math))
    middle = encoder.mid_block
    layers += [
        _Residual(middle.resnets[0], math),
        _Attention(middle.attentions[0], math),
        _Residual(middle.resnets[1], math),
        _CausalConv(encoder.norm_out, encoder.conv_out, math),
    ]
    return [*stages, (encoder.conv_out.in_channels, layers)]


def _gain(norm: Any) -> Tensor:
    return norm.gamma.detach().flatten().float() * norm.scale


def _recall_two_frames(layer: object, x: Tensor, memory: dict[object, Tensor]) -> Tensor:
    """The two frames before `x`, with zeros before the clip's start."""
    past = memory[layer] if layer in memory else x.new_zeros(2, *x.shape[1:])
    memory[layer] = x[-2:].clone() if len(x) > 1 else torch.cat([past[1:], x])
    return past


def _last_tap(weight: Tensor) -> Tensor:
    """All that a photo meets of a causal kernel. Qwen-Image 2.1 stores no more than that."""
    return weight[:, :, -1] if weight.ndim == 5 else weight


def _taps_as_channels(weight: Tensor) -> Tensor:
    """[out, in, time, ...] -> [out, time x in, ...], to match `_frames_as_channels`."""
    return weight.detach().transpose(1, 2).flatten(1, 2)


def _frames_as_channels(window: Tensor, stride: int = 1) -> Tensor:
    return torch.cat([window[:-2:stride], window[1:-1:stride], window[2::stride]], -1)


class _Input:
    def __init__(self, conv: Any, math: _Arithmetic) -> None:
        self._weight, self._bias, self._dtype = conv.weight, conv.bias, math.dtype
        self._for_photos = InputConv(_last_tap(conv.weight), conv.bias, math.dtype)

    def __call__(self, pixels: Tensor, memory: Memory) -> Tensor:
        x = scale_pixels(pixels, self._dtype)
        if memory is None:
            return self._for_photos(x)
        window = torch.cat([_recall_two_frames(self, x, memory), x])
        return self._for_clips(_frames_as_channels(window))

    @cached_property
    def _for_clips(self) -> InputConv:
        return InputConv(_taps_as_channels(self._weight), self._bias, self._dtype)


class _CausalConv:
    """Norm, SiLU and a causal 3 x 3 x 3 convolution. Both of the first two keep a zero at zero."""

    def __init__(self, norm: Any, conv: Any, math: _Arithmetic) -> None:
        self._gain, self._math = _gain(norm), math
        self._weight, self._bias = conv.weight.detach(), conv.bias.detach().float()

    def __call__(self, x: Tensor, memory: Memory, residual: Tensor | None = None) -> Tensor:
        ops, dtype, conv_dtype = self._math.ops, self._math.dtype, self._math.conv_dtype
        if memory is None:
            result = self._for_photos(ops.unit_norm(x, self._gain, conv_dtype))
            return ops.add(result, self._bias, residual, dtype)
        is_first = self not in memory
        past = _recall_two_frames(self, x, memory)
        if is_first:
            result = self._taps[2](ops.unit_norm(x, self._gain, conv_dtype))
        elif self._math.use_winograd and len(x) % 4 == 0:
            if self._points[0].takes_bands(x):
                return self._in_bands(past, x, residual)
            mixed = ops.norm_and_mix(past, x, self._gain, conv_dtype)
            products = [conv(frames) for conv, frames in zip(self._points, mixed, strict=True)]
            return ops.unmix_and_add(products, self._bias, residual, dtype)
        else:
            window = ops.unit_norm(torch.cat([past, x]), self._gain, conv_dtype)
            a, b, c = (conv(window[t : t + len(x)]).float() for t, conv in enumerate(self._taps))
            result = a + b + c
        return ops.add(result, self._bias, residual, dtype)

    def _in_bands(self, past: Tensor, x: Tensor, residual: Tensor | None) -> Tensor:
        """Whole frames would go through main memory at every step. A band stays in the cache."""
        out = x.new_empty(*x.shape[:3], len(self._bias))
        for rows, band in bands([past, x]):
            mixed = winograd.mix(portable.unit_norm(band, self._gain, x.dtype))
            products = x.new_empty(len(x) // 4, 6, *out[0, rows].shape)
            for point, conv in enumerate(self._points):
                for frame, target in zip(mixed[point], products[:, point], strict=True):
                    conv.convolve_band(frame, target)
            shortcut = None if residual is None else residual[:, rows]
            out[:, rows] = portable.add(winograd.unmix(products), self._bias, shortcut, x.dtype)
        return out

    @cached_property
    def _for_photos(self) -> Conv:
        return PhotoConv(_last_tap(self._weight), self._math.conv_dtype)

    @cached_property
    def _taps(self) -> list[Conv]:
        return [Conv(tap, self._math.conv_dtype) for tap in self._weight.unbind(2)]

    @cached_property
    def _points(self) -> list[Conv]:
        kernels = winograd.mix_taps(self._weight.float())
        return [Conv(kernel, self._math.conv_dtype) for kernel in kernels]


class _Residual:
    def __init__(self, block: Any, math: _Arithmetic) -> None:
        self._first = _CausalConv(block.norm1, block.conv1, math)
        self._second = _CausalConv(block.norm2, block.conv2, math)
        self._shortcut = None
        if block.in_dim != block.out_dim:
            shortcut = block.conv_shortcut
            self._shortcut = Linear(shortcut.weight, shortcut.bias, math.dtype)

    def __call__(self, x: Tensor, memory: Memory) -> Tensor:
        residual = self._shortcut(x) if self._shortcut else x
        return self._second(self._first(x, memory), memory, residual)


class _Downsample:
    def __init__(self, block: Any, math: _Arithmetic) -> None:
        conv, self._math = block.resample[1], math
        self._space, self._bias = Conv(conv.weight, math.dtype, 2), conv.bias.detach().float()
        self._time_conv: Any = block.time_conv if block.mode == "downsample3d" else None

    def __call__(self, x: Tensor, memory: Memory) -> Tensor:
        x = self._math.ops.add(self._space(x), self._bias, None, self._math.dtype)
        if self._time_conv is None or memory is None:
            return x
        past, memory[self] = memory.get(self), x[-1:].clone()
        # The first frame skips the convolution along time.
        return x if past is None else self._time(_frames_as_channels(torch.cat([past, x]), 2))

    @cached_property
    def _time(self) -> Linear:
        conv = self._time_conv
        return Linear(_taps_as_channels(conv.weight), conv.bias, self._math.dtype)


class _BypassedStage:
    """A stage's layers, to whose result the averages of its input are added."""

    def __init__(self, block: Any, math: _Arithmetic) -> None:
        self._layers: list[Layer] = [_Residual(each, math) for each in block.resnets]
        if block.downsampler:
            self._layers.append(_Downsample(block.downsampler, math))
        shortcut = block.avg_shortcut
        self._side, self._frames = shortcut.factor_s, shortcut.factor_t
        self._channels = shortcut.out_channels
        if shortcut.group_size % self._side**2:
            raise NotImplementedError("the fast path's shortcuts average whole squares alone")

    def __call__(self, x: Tensor, memory: Memory) -> Tensor:
        # Where a stage halves the frames, only a clip's first frame comes alone.
        is_first = memory is None or len(x) == 1
        return _run(self._layers, x, memory).add_(self._averages(x, is_first))

    def _averages(self, x: Tensor, is_first: bool) -> Tensor:
        """Over each square, and then over neighbouring channels, with frames laid among them."""
        if self._side > 1:
            x = F.avg_pool2d(x.permute(0, 3, 1, 2), self._side).permute(0, 2, 3, 1)
        if self._frames > 1:  # a first frame is paired with zeros
            pairs = (torch.zeros_like(x), x) if is_first else (x[::2], x[1::2])
            x = torch.stack(pairs, -1).flatten(3)
        if x.shape[3] > self._channels:
            x = x.unflatten(3, (self._channels, -1)).mean(4)
        return x


class _Attention:
    def __init__(self, block: Any, math: _Arithmetic) -> None:
        self._gain, self._math = _gain(block.norm), math
        self._to_qkv = Linear(block.to_qkv.weight, block.to_qkv.bias, math.dtype)
        self._project = Linear(block.proj.weight, block.proj.bias, math.dtype)

    def __call__(self, x: Tensor, memory: Memory) -> Tensor:
        normalised = self._math.ops.unit_norm(x, self._gain, self._math.dtype, silu=False)
        return self._project(attend(*self._to_qkv(normalised).chunk(3, -1))).add_(x)
