"""The steps between convolutions, in plain torch. `fused` does each in one pass on a GPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker_worker.autoencoders.fast import winograd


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
    """The norm of `x + bias`. With a bias, it overwrites `x`."""
    shifted = x if bias is None else x.add_(bias)
    result = norm(shifted.float().permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    return (F.silu(result, inplace=True) if silu else result).to(x.dtype)
