"""Winograd's F(4,3): four outputs of a three-tap filter from six products, in place of twelve.

    outputs = OUTPUT @ ((KERNEL @ taps) * (INPUT @ inputs))

Here the product is a whole convolution over the other axes, so it halves the work for each axis
that it is applied to. The matrices interpolate at 0, 1, -1, 2, -2 and infinity.
"""

import torch
from torch import Tensor

_INPUT = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL = torch.tensor([[6.0, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]])
_OUTPUT = torch.tensor(
    [[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def mix_taps(weight: Tensor) -> Tensor:
    """[out, in, 3, ...] -> [6, out, in, ...]"""
    return torch.tensordot(_KERNEL.to(weight) / 24, weight, ([1], [2]))


def mix(inputs: Tensor) -> Tensor:
    """[4 x groups + 2, ...] -> [6, groups, ...]. Each group shares two inputs with the next."""
    groups = inputs.flatten(1).unfold(0, 6, 4).transpose(1, 2)
    mixed = inputs.new_empty(6, len(groups), groups.shape[2])
    matrix = _INPUT.to(inputs).expand(len(groups), 6, 6)
    torch.bmm(matrix, groups, out=mixed.transpose(0, 1))
    return mixed.view(6, len(groups), *inputs.shape[1:])


def unmix(products: Tensor, out: Tensor | None = None) -> Tensor:
    """[groups, 6, ...] -> [4 x groups, ...]"""
    groups, _, *shape = products.shape
    stacked = products.view(groups, 6, -1)
    out = stacked.new_empty(4 * groups, *shape) if out is None else out
    torch.bmm(_OUTPUT.to(stacked).expand(groups, 4, 6), stacked, out=out.view(groups, 4, -1))
    return out


def mix_tiles(picture: Tensor, top: int, out: Tensor) -> None:
    """The four rows from `top` of [height, width, channels] -> [tiles, 6 x 6 x channels]

    A tile takes in a pixel on every side, and whatever lies outside the picture counts as zero.
    """
    _, width, channels = picture.shape
    rows = picture[max(top - 1, 0) : top + 5]
    matrix = _INPUT[:, int(top == 0) :][:, : len(rows)]
    columns = picture.new_empty(4 * len(out) + 2, 6, channels)
    columns[0] = columns[width + 1 :] = 0
    torch.bmm(matrix.expand(width, -1, -1), rows.transpose(0, 1), out=columns[1 : width + 1])
    groups = columns.flatten(1).unfold(0, 6, 4).transpose(1, 2)
    torch.bmm(_INPUT.expand(len(out), 6, 6), groups, out=out.view(len(out), 6, -1))


def unmix_tiles(products: Tensor, out: Tensor) -> None:
    """[tiles, 6 x 6 x channels] -> [rows, width, channels], less what overhangs the picture."""
    height, width, channels = out.shape
    columns = unmix(products.view(len(products), 6, 6, channels))
    pixels = unmix(columns).view(-1, 4, channels)
    out.copy_(pixels[:width, :height].transpose(0, 1))
