"""The shape of a model's latents, and their scale in training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Geometry:
    video: bool
    channels: int
    spatial: int  # pixels to a latent position, along each side
    temporal: int  # a clip has 1 + temporal × k frames, and its latent 1 + k
    multiple_of: int  # of the width and height that the family's denoiser takes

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
    patch: int = 1  # each place in a square of this side has statistics of its own

    def apply(self, latent: torch.Tensor) -> torch.Tensor:
        """To one latent, channels first."""
        return (latent - self._spread(self.mean, latent)) / self._spread(self.std, latent)

    def undo(self, latent: torch.Tensor) -> torch.Tensor:
        return latent * self._spread(self.std, latent) + self._spread(self.mean, latent)

    def _spread(self, values: list[float], latent: torch.Tensor) -> torch.Tensor:
        spread = torch.tensor(values).view(-1, *[1] * (latent.ndim - 1))
        if self.patch > 1:
            squares = [side // self.patch for side in latent.shape[1:]]
            spread = F.pixel_shuffle(spread, self.patch).repeat(1, *squares)
        return spread.to(latent.device, non_blocking=True)
