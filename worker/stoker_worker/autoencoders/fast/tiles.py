"""The 3 x 3 convolution of photos. A CPU takes Winograd's algorithm along both sides.

A tile of 4 x 4 pixels then costs 36 products in place of 144. Clips spend one of their two
transforms on time instead: with three, their kernels would take eight times the memory.
"""

from functools import cached_property

import torch
from torch import Tensor

from stoker_worker.autoencoders.fast import onednn, winograd
from stoker_worker.autoencoders.fast.convolution import Conv

# The kernels are read once for each run of tiles, which fewer tiles would not repay.
_TILES_AT_ONCE = 1024
_MIN_TILES = 48
_MIN_CHANNELS = 64  # with fewer, the transforms cost more than they save


class PhotoConv(Conv):
    """Of stride one. The photos of a batch share each pass over the kernels."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__(weight, dtype, stride=1)

    def __call__(self, x: Tensor) -> Tensor:
        if not onednn.serves(x):
            return super().__call__(x)
        photos, height, width, channels = x.shape
        across = -(-width // 4)
        strips = [(photo, top) for photo in range(photos) for top in range(0, height, 4)]
        if len(strips) * across < _MIN_TILES or min(channels, self.channels) < _MIN_CHANNELS:
            return self.convolve_directly(x)
        out = x.new_empty(photos, height, width, self.channels)
        runs = max(1, round(len(strips) * across / _TILES_AT_ONCE))
        step = -(-len(strips) // runs)
        for start in range(0, len(strips), step):
            run = strips[start : start + step]
            mixed = x.new_empty(len(run), across, 36 * channels)
            for (photo, top), tiles in zip(run, mixed, strict=True):
                winograd.mix_tiles(x[photo], top, tiles)
            products = onednn.linear(mixed, self._tile_kernels, groups=36)
            for (photo, top), tiles in zip(run, products, strict=True):
                winograd.unmix_tiles(tiles, out[photo, top : top + 4])
        return out

    @cached_property
    def _tile_kernels(self) -> Tensor:
        """[36 x out, in], in the order of a mixed tile's points."""
        rows = winograd.mix_taps(self.weight)
        return torch.stack([winograd.mix_taps(each) for each in rows], 1).flatten(0, 2)
