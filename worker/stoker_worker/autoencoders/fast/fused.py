"""The functions of `portable` as Triton kernels. On a GPU their cost is their memory traffic."""

# Triton takes a kernel's annotations as instructions, so only its constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048  # elements for each program
_TILES_PER_SUM = 16


def add(x: Tensor, bias: Tensor, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(x, dtype=dtype)
    _add[(triton.cdiv(x.numel(), _TILE),)](x, bias, residual, out, x.numel(), len(bias), _TILE)
    return out


def unit_norm(x: Tensor, gain: Tensor, dtype: torch.dtype, silu: bool = True) -> Tensor:
    out, pixels = torch.empty_like(x, dtype=dtype), x.numel() // len(gain)
    rows, columns = _tile_shape(len(gain))
    _unit_norm[(triton.cdiv(pixels, rows),)](x, gain, out, pixels, len(gain), rows, columns, silu)
    return out


def norm_and_mix(past: Tensor, x: Tensor, gain: Tensor, dtype: torch.dtype) -> Tensor:
    groups, pixels = len(x) // 4, x.shape[1] * x.shape[2]
    out = x.new_empty(6, groups, *x.shape[1:], dtype=dtype)
    rows, columns = _tile_shape(len(gain), _TILE // 2)
    grid = (triton.cdiv(pixels, rows),)
    _norm_and_mix[grid](past, x, gain, out, groups, pixels, len(gain), rows, columns)
    return out


def unmix_and_add(
    products: Sequence[Tensor], bias: Tensor, residual: Tensor | None, dtype: torch.dtype
) -> Tensor:
    groups, *shape = products[0].shape
    out, size = products[0].new_empty(4 * groups, *shape, dtype=dtype), products[0][0].numel()
    grid = (triton.cdiv(size, _TILE // 2), groups)
    _unmix_and_add[grid](*products, bias, residual, out, size, len(bias), _TILE // 2)
    return out


def group_norm(x: Tensor, norm: torch.nn.GroupNorm, bias: Tensor | None, silu: bool) -> Tensor:
    images, height, width, channels = x.shape
    pixels, (rows, columns) = height * width, _tile_shape(channels, 2 * _TILE)
    parts = triton.cdiv(pixels, rows * _TILES_PER_SUM)
    sums = x.new_empty(images, parts, 2, channels, dtype=torch.float32)
    _sum_channels[(parts, images)](x, bias, sums, pixels, channels, rows, columns, _TILES_PER_SUM)

    affine = x.new_empty(images, 2, channels, dtype=torch.float32)
    members = channels // norm.num_groups
    _group_affine[(norm.num_groups, images)](
        *(sums, bias, norm.weight, norm.bias, affine, parts, pixels, norm.eps),
        *(channels, members, triton.next_power_of_2(members)),
    )
    out, size = torch.empty_like(x), pixels * channels
    _apply_affine[(triton.cdiv(size, _TILE), images)](x, affine, out, size, channels, _TILE, silu)
    return out


def _tile_shape(channels: int, elements: int = _TILE) -> tuple[int, int]:
    columns = triton.next_power_of_2(channels)
    return max(1, elements // columns), columns


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _silu(x):
    return tl.fdiv(x, 1.0 + tl.exp(-x))


@triton.jit
def _run(SIZE: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def _tile(tile, pixels, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    pixel = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, COLUMNS)[None, :]
    return pixel * C + channel, (pixel < pixels) & (channel < C), channel


@triton.jit
def _normalised(pointers, mask, gain, SILU: tl.constexpr):
    x = _load(pointers, mask)
    x = x * tl.rsqrt(tl.maximum(tl.sum(x * x, 1), 1e-24))[:, None] * gain
    if SILU:
        x = _silu(x)
    return x


@triton.jit
def _store_sum(out, residual, at, mask, value):
    if residual is not None:
        value += _load(residual + at, mask)
    tl.store(out + at, value, mask)


@triton.jit
def _add(x, bias, residual, out, size, C: tl.constexpr, SIZE: tl.constexpr):
    at = _run(SIZE)
    _store_sum(out, residual, at, at < size, _load(x + at, at < size) + tl.load(bias + at % C))


@triton.jit
def _unit_norm(
    x, gain, out, pixels,
    C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    at, mask, channel = _tile(tl.program_id(0), pixels, C, ROWS, COLUMNS)
    tl.store(out + at, _normalised(x + at, mask, _load(gain + channel, channel < C), SILU), mask)


@triton.jit(do_not_specialize=["groups", "pixels"])
def _norm_and_mix(
    past, x, gain, out, groups, pixels, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    at, mask, channel = _tile(tl.program_id(0), pixels, C, ROWS, COLUMNS)
    gains = _load(gain + channel, channel < C)
    frame = pixels.to(tl.int64) * C
    point = groups * frame
    a = _normalised(past + at, mask, gains, True)
    b = _normalised(past + frame + at, mask, gains, True)
    for group in range(groups):
        source, target = x + 4 * group * frame + at, out + group * frame + at
        c = _normalised(source, mask, gains, True)
        d = _normalised(source + frame, mask, gains, True)
        e = _normalised(source + 2 * frame, mask, gains, True)
        f = _normalised(source + 3 * frame, mask, gains, True)
        tl.store(target, 4 * a - 5 * c + e, mask)
        tl.store(target + point, d + e - 4 * (b + c), mask)
        tl.store(target + 2 * point, e - d + 4 * (b - c), mask)
        tl.store(target + 3 * point, e - c + 2 * (d - b), mask)
        tl.store(target + 4 * point, e - c - 2 * (d - b), mask)
        tl.store(target + 5 * point, 4 * b - 5 * d + f, mask)
        a, b = e, f


@triton.jit
def _unmix_and_add(
    p0, p1, p2, p3, p4, p5, bias, residual, out, size, C: tl.constexpr, SIZE: tl.constexpr
):
    at = _run(SIZE)
    mask, start = at < size, tl.program_id(1).to(tl.int64) * size
    a, b = _load(p0 + start + at, mask), _load(p1 + start + at, mask) + tl.load(bias + at % C)
    c, d = _load(p2 + start + at, mask), _load(p3 + start + at, mask)
    e, f = _load(p4 + start + at, mask), _load(p5 + start + at, mask)
    at += 4 * start
    _store_sum(out, residual, at, mask, a + (b + c) + (d + e))
    _store_sum(out, residual, at + size, mask, (b - c) + 2 * (d - e))
    _store_sum(out, residual, at + size + size, mask, (b + c) + 4 * (d + e))
    _store_sum(out, residual, at + size + size + size, mask, (b - c) + 8 * (d - e) + f)


@triton.jit(do_not_specialize=["pixels"])
def _sum_channels(
    x, bias, sums, pixels,
    C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    part, image = tl.program_id(0), tl.program_id(1).to(tl.int64)
    total, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(TILES):
        at, mask, channel = _tile(part * TILES + tile, pixels, C, ROWS, COLUMNS)
        value = _load(x + image * pixels * C + at, mask)
        if bias is not None:
            value = tl.where(mask, value + _load(bias + channel, channel < C), 0.0)
        total += value
        squares += value * value
    column = tl.arange(0, COLUMNS)
    target = sums + (image * tl.num_programs(0) + part) * 2 * C + column
    tl.store(target, tl.sum(total, 0), column < C)
    tl.store(target + C, tl.sum(squares, 0), column < C)


@triton.jit(do_not_specialize=["parts", "pixels"])
def _group_affine(
    sums, bias, weight, shift, affine, parts, pixels, eps,
    C: tl.constexpr, MEMBERS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each channel's scale and offset. In float64, since the variance is a small difference."""
    image, member = tl.program_id(1), tl.arange(0, COLUMNS)
    channel, inside = tl.program_id(0) * MEMBERS + member, member < MEMBERS
    total, squares = tl.zeros((128, COLUMNS), tl.float64), tl.zeros((128, COLUMNS), tl.float64)
    for first in range(0, parts, 128):
        part = first + tl.arange(0, 128)[:, None]
        source = sums + (image * parts + part) * 2 * C + channel[None, :]
        total += _load(source, (part < parts) & inside[None, :])
        squares += _load(source + C, (part < parts) & inside[None, :])
    mean = tl.sum(total) / pixels / MEMBERS
    variance = tl.maximum(tl.sum(squares) / pixels / MEMBERS - mean * mean, 0.0)
    scale = _load(weight + channel, inside) * tl.rsqrt(variance.to(tl.float32) + eps)
    offset = _load(shift + channel, inside) - mean.to(tl.float32) * scale
    if bias is not None:
        offset += _load(bias + channel, inside) * scale
    tl.store(affine + image * 2 * C + channel, scale, inside)
    tl.store(affine + image * 2 * C + C + channel, offset, inside)


@triton.jit
def _apply_affine(x, affine, out, size, C: tl.constexpr, SIZE: tl.constexpr, SILU: tl.constexpr):
    at, image = _run(SIZE), tl.program_id(1).to(tl.int64)
    scale = affine + image * 2 * C + at % C
    value = _load(x + image * size + at, at < size) * tl.load(scale) + tl.load(scale + C)
    if SILU:
        value = _silu(value)
    tl.store(out + image * size + at, value, at < size)
