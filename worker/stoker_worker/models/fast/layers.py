"""The layers that the image and the video encoder share.

Both encoders work on pictures turned upside down. Their downsamplers pad the right and bottom
edges alone, which takes a copy; turned over, that is a convolution's own padding.
"""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker_worker.models.fast import portable, winograd

# Rows are convolved in bands that stay in the CPU's cache through both transforms.
_BAND_BYTES = 2**20
# With fewer pixels, reading the larger Winograd kernels costs more than they save.
_MIN_WINOGRAD_PIXELS = 256


def operations_for(device: torch.device) -> ModuleType:
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        from stoker_worker.models.fast import fused

        return fused
    return portable


@contextmanager
def exact_inference() -> Iterator[None]:
    """By default cuDNN rounds fp32 inputs to 10 bits, which is ten times the allowed error."""
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def turn_over(frames: Tensor) -> Tensor:
    return frames.flip(1, 2)


def scale_pixels(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """0..255 to [-1, 1], rounded once."""
    return pixels.to(torch.float32, copy=True).div_(127.5).sub_(1).to(dtype)


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """One head, over the pixels of each frame."""
    q, k, v = (each.flatten(1, 2).unsqueeze(1) for each in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v).reshape(queries.shape)


class Linear:
    """A 1 x 1 convolution."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._weight = weight.detach().flatten(1).to(dtype)
        self._bias = None if bias is None else bias.detach().to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self._weight, self._bias)


class Conv:
    """A 3 x 3 convolution without bias, for pictures that are turned over."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, stride: int = 1) -> None:
        self._weight = _channels_last(weight.detach().flip(2, 3).to(dtype))
        self._stride = stride
        on_cpu = weight.device.type == "cpu" and dtype == torch.float32
        self._by_rows = on_cpu and stride == 1 and weight.shape[1] >= 32

    def __call__(self, x: Tensor) -> Tensor:
        frames, height, width, _ = x.shape
        if not self._by_rows or height % 4 or height * width < _MIN_WINOGRAD_PIXELS:
            return _conv2d(x, self._weight, self._stride, (1, 1))
        out = x.new_empty(frames, height, width, len(self._weight))
        for frame, target in zip(x, out, strict=True):
            self._convolve_rows(frame, target)
        return out

    def _convolve_rows(self, frame: Tensor, out: Tensor) -> None:
        height, width, _ = frame.shape
        rows = 4 * max(_BAND_BYTES // (4 * frame[0].nbytes), -(-_MIN_WINOGRAD_PIXELS // width))
        for top in range(0, height, rows):
            bottom = min(top + rows, height)
            band = frame[max(top - 1, 0) : bottom + 1]
            if top == 0 or bottom == height:
                band = F.pad(band, (0, 0, 0, 0, int(top == 0), int(bottom == height)))
            pairs = zip(winograd.mix(band), self._row_kernels, strict=True)
            products = [_conv2d(mixed[None], kernel, 1, (0, 1))[0] for mixed, kernel in pairs]
            winograd.unmix(products, out[top:bottom])

    @cached_property
    def _row_kernels(self) -> list[Tensor]:
        return [_channels_last(kernel.unsqueeze(2)) for kernel in winograd.mix_taps(self._weight)]


class InputConv:
    """The first convolution. Its bias rides on a channel of ones, which saves a pass."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        # Tensor cores want a multiple of eight channels.
        self._extra = 8 - weight.shape[1] % 8
        padded = F.pad(weight.detach(), (0, 0, 0, 0, 0, self._extra))
        padded[:, -1, 1, 1] = bias.detach()
        self._conv = Conv(padded, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self._conv(F.pad(x, (0, self._extra), value=1.0))


def _channels_last(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


def _conv2d(x: Tensor, weight: Tensor, stride: int, padding: tuple[int, int]) -> Tensor:
    result = F.conv2d(x.permute(0, 3, 1, 2), weight, None, stride, padding)
    return result.permute(0, 2, 3, 1).contiguous()
