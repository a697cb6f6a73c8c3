"""What a VAE's config says of its latents: their shape, and their scale in training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from stoker_worker.weights import Config

_DEFAULT_SCALING = 0.18215  # diffusers' own, for configs that predate the entry


@dataclass(frozen=True)
class Geometry:
    video: bool
    channels: int
    spatial: int  # pixels to a latent position, along each side
    temporal: int  # a clip has 1 + temporal × k frames, and its latent 1 + k
    multiple_of: int  # of the width and height that the family's denoiser takes

    @classmethod
    def of(cls, is_video: bool, patch: int, vae: Config) -> "Geometry":
        if is_video:
            channels = vae["z_dim"]
            spatial = 2 ** (len(vae["dim_mult"]) - 1) * (vae.get("patch_size") or 1)
            temporal = 2 ** sum(vae["temperal_downsample"])
        else:
            channels = vae["latent_channels"]
            spatial, temporal = 2 ** (len(vae["block_out_channels"]) - 1), 1
        return cls(is_video, channels, spatial, temporal, spatial * patch)

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, ...]:
        time = [1 + (frames - 1) // self.temporal] if self.video else []
        return (self.channels, *time, height // self.spatial, width // self.spatial)

    def pixel_shape(self, latent_shape: Sequence[int]) -> tuple[int, int, int]:
        """Frames, height and width."""
        frames = 1 + (math.prod(latent_shape[1:-2]) - 1) * self.temporal
        return frames, latent_shape[-2] * self.spatial, latent_shape[-1] * self.spatial


@dataclass(frozen=True)
class Normalisation:
    """A denoiser sees (latent - mean) / std, channel by channel."""

    mean: list[float]
    std: list[float]

    @classmethod
    def of(cls, geometry: Geometry, vae: Config) -> "Normalisation":
        scaling = 1.0 if geometry.video else vae.get("scaling_factor", _DEFAULT_SCALING)
        mean = vae.get("latents_mean") or [vae.get("shift_factor") or 0.0] * geometry.channels
        std = vae.get("latents_std") or [1.0] * geometry.channels
        return cls(list(mean), [value / scaling for value in std])

    def apply(self, latent: torch.Tensor) -> torch.Tensor:
        """To one latent, channels first."""
        return (latent - _by_channel(self.mean, latent)) / _by_channel(self.std, latent)

    def undo(self, latent: torch.Tensor) -> torch.Tensor:
        return latent * _by_channel(self.std, latent) + _by_channel(self.mean, latent)


def _by_channel(values: list[float], latent: torch.Tensor) -> torch.Tensor:
    column = torch.tensor(values).view(-1, *[1] * (latent.ndim - 1))
    return column.to(latent.device, non_blocking=True)
