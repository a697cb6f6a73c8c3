"""The steps between convolutions, in plain torch. `fused` does each in one pass on a GPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker_worker.autoencoders.fast import winograd

_PART_ELEMENTS = 2**17  # a part of a picture that stays in a CPU's cache


def add(x: Tensor, bias: Tensor, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Overwrites `x`."""
    x = x.add_(bias)
    return (x if residual is None else x.add_(residual)).to(dtype)


def unit_norm(x: Tensor, gain: Tensor, dtype: torch.dtype, silu: bool = True) -> Tensor:
    """Wan's norm: each pixel's channels are scaled to unit length, then by `gain`."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    x = (x / length.clamp_min_(1e-12)).mul_(gain)
    return (F.silu(x, inplace=True) if silu else x).to(dtype)


def norm_and_mix(past: Tensor, x: Tensor, gain: Tensor, dtype: torch.dtype) -> Tensor:
    return winograd.mix(unit_norm(torch.cat([past, x]), gain, dtype))


def unmix_and_add(
    products: Sequence[Tensor], bias: Tensor, residual: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return add(winograd.unmix(torch.stack(list(products), 1)), bias, residual, dtype)


def group_norm(x: Tensor, norm: torch.nn.GroupNorm, bias: Tensor | None, silu: bool) -> Tensor:
    """The norm of `x + bias`.

    With channels last, torch's own adds up a whole picture in one float32. On SDXL's weights that
    puts a latent of 256 x 256 pixels off by 7e-4.
    """
    out, channels = torch.empty_like(x), x.shape[-1]
    step = max(1, _PART_ELEMENTS // channels) if x.is_cpu else x[0].numel()
    for picture, target in zip(x.flatten(1, 2), out.flatten(1, 2), strict=True):
        parts = picture.split(step)
        scale, offset = _group_affine(parts, norm, bias)
        for part, place in zip(parts, target.split(step), strict=True):
            result = torch.addcmul(offset, part, scale)
            place.copy_(F.silu(result, inplace=True) if silu else result)
    return out


def _group_affine(
    parts: Sequence[Tensor], norm: torch.nn.GroupNorm, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each channel's scale and offset. In float64, since the variance is a small difference."""

    def over_group(values: Tensor) -> Tensor:
        groups = values.view(norm.num_groups, -1)
        return groups.mean(1, keepdim=True).expand_as(groups).flatten()

    sums = [torch.stack([part.sum(0), part.square().sum(0)]) for part in map(Tensor.float, parts)]
    means, squares = torch.stack(sums).double().sum(0) / sum(map(len, parts))
    shift = torch.zeros_like(means) if bias is None else bias.double()
    shift = shift - over_group(means + shift)
    variance = over_group(squares + 2 * means * shift + shift.square()).clamp_min(0)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return scale.float(), (norm.bias + shift * scale).float()
