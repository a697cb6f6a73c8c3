"""Latents as a transformer's tokens, and back."""

from collections.abc import Sequence
from itertools import count, takewhile

import torch
import torch.nn.functional as F

from stoker_worker.weights import Tensors


def pack(latents: torch.Tensor, patch: int) -> torch.Tensor:
    """[B, C, H, W] to [B, tokens, C × patch²], with the channel as a token's slowest axis."""
    return F.pixel_unshuffle(latents, patch).flatten(2).mT


def unpack(tokens: torch.Tensor, like: torch.Tensor, patch: int) -> torch.Tensor:
    """The first tokens, as latents of the size of `like`. Any that follow are references."""
    rows, columns = grid_of(like, patch)
    return F.pixel_shuffle(tokens[:, : rows * columns].mT.unflatten(2, (rows, columns)), patch)


def grid_of(latents: torch.Tensor, patch: int) -> tuple[int, int]:
    return latents.shape[-2] // patch, latents.shape[-1] // patch


def token_places(latents: torch.Tensor, patch: int, first: int = 0, last: int = 0) -> torch.Tensor:
    """Each token's position on four axes: `first`, its row, its column and `last`."""
    rows, columns = (torch.arange(size, device=latents.device) for size in grid_of(latents, patch))
    return torch.cartesian_prod(rows[:1] + first, rows, columns, rows[:1] + last).float()


def text_places(text: torch.Tensor) -> torch.Tensor:
    """On the same four axes, of which text [B, tokens, width] runs along the last."""
    return F.pad(torch.arange(text.shape[1], device=text.device)[:, None], (3, 0)).float()


def noise_in_patches(shape: Sequence[int], generator: torch.Generator, patch: int) -> torch.Tensor:
    """[1, C, H, W], drawn as [1, C × patch², H / patch, W / patch]."""
    channels, height, width = shape
    patched = (1, channels * patch**2, height // patch, width // patch)
    return F.pixel_shuffle(torch.randn(patched, generator=generator), patch)


def references_in(given: Tensors) -> list[torch.Tensor]:
    names = (f"reference_{number}" for number in count())
    return [given[name] for name in takewhile(given.__contains__, names)]


def clean_first_frame(timesteps: torch.Tensor, clips: torch.Tensor, patch: int) -> torch.Tensor:
    """A timestep for each token of [B, C, T, H, W], of which the first frame's are zero."""
    rows, columns = grid_of(clips, patch)
    each = timesteps[:, None].repeat(1, clips.shape[2] * rows * columns)
    each[:, : rows * columns] = 0
    return each
