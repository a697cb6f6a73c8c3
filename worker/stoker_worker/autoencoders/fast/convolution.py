"""The 3 x 3 convolution of both encoders, on [frames, height, width, channels].

A CPU takes Winograd's algorithm along the height, in bands of rows that stay in its cache.
Photos have a faster way, in `tiles`.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker_worker.autoencoders.fast import winograd

# Each of a band's products costs a pass over its kernel, which fewer pixels would not repay.
_BAND_PIXELS = 5120
_MIN_WINOGRAD_PIXELS = 256


class Conv:
    """Without bias, for pictures that are turned over."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, stride: int = 1) -> None:
        self.weight = _channels_last(weight.detach().flip(2, 3).to(dtype))
        self._stride, self.channels = stride, len(weight)
        on_cpu = weight.is_cpu and dtype == torch.float32
        self._by_rows = on_cpu and stride == 1 and weight.shape[1] >= 32

    def __call__(self, x: Tensor) -> Tensor:
        if not self.takes_bands(x):
            return self.convolve_directly(x)
        out = x.new_empty(*x.shape[:3], self.channels)
        for frame, target in zip(x.split(1), out, strict=True):
            for rows, band in bands([frame]):
                self.convolve_band(band[0], target[rows])
        return out

    def convolve_directly(self, x: Tensor) -> Tensor:
        return _conv2d(x, self.weight, self._stride, (1, 1))

    def takes_bands(self, x: Tensor) -> bool:
        _, height, width, _ = x.shape
        return self._by_rows and height % 4 == 0 and height * width >= _MIN_WINOGRAD_PIXELS

    def convolve_band(self, band: Tensor, out: Tensor) -> None:
        """[rows + 2, width, channels] to [rows, width, channels]"""
        pairs = zip(winograd.mix(band), self._row_kernels, strict=True)
        products = [_conv2d(mixed[None], kernel, 1, (0, 1))[0] for mixed, kernel in pairs]
        winograd.unmix(torch.stack(products, 1), out)

    @cached_property
    def _row_kernels(self) -> list[Tensor]:
        return [_channels_last(kernel.unsqueeze(2)) for kernel in winograd.mix_taps(self.weight)]


def bands(parts: Sequence[Tensor]) -> Iterator[tuple[slice, Tensor]]:
    """Each band's rows, and its pixels in all the parts' frames, with a row above and below."""
    _, height, width, channels = parts[0].shape
    count = max(1, round(height * width / _BAND_PIXELS))
    step = 4 * -(-height // (4 * count))
    for top in range(0, height, step):
        bottom = min(top + step, height)
        pieces = [part[:, max(top - 1, 0) : bottom + 1] for part in parts]
        if len(parts) == 1 and top > 0 and bottom < height:
            yield slice(top, bottom), pieces[0]
            continue
        band = parts[0].new_empty(sum(map(len, parts)), bottom - top + 2, width, channels)
        band[:, 0] = band[:, -1] = 0
        inside = band[:, int(top == 0) :][:, : pieces[0].shape[1]]
        for target, piece in zip(inside.split(list(map(len, parts))), pieces, strict=True):
            target.copy_(piece)
        yield slice(top, bottom), band


def _channels_last(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


def _conv2d(x: Tensor, weight: Tensor, stride: int, padding: tuple[int, int]) -> Tensor:
    result = F.conv2d(x.permute(0, 3, 1, 2), weight, None, stride, padding)
    return result.permute(0, 2, 3, 1).contiguous()
