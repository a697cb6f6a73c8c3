"""Qwen-Image 2.1's VAE: Wan2.2's design with 2D kernels, for pictures with an alpha channel."""

from typing import Any

import torch
import torch.nn.functional as F

from stoker_worker.autoencoders.autoencoder import Encode
from stoker_worker.autoencoders.qwen_image import QwenImageAutoencoder


class QwenImage21Autoencoder(QwenImageAutoencoder):
    class_name = "AutoencoderKLQwenImage21"

    def fast_encoder(self, vae: Any, dtype: torch.dtype) -> Encode:
        encode = super().fast_encoder(vae, dtype)
        return lambda pixels: encode(_opaque(pixels))

    def reference_input(self, pixels: torch.Tensor) -> torch.Tensor:
        return super().reference_input(_opaque(pixels))

    def decode_batch(self, vae: Any, latents: torch.Tensor) -> torch.Tensor:
        """Over white, like the transparent pictures of a source."""
        colour, alpha = super().decode_batch(vae, latents).split([3, 1], dim=1)
        return torch.lerp(torch.ones_like(colour), colour, (alpha + 1) / 2)


def _opaque(pixels: torch.Tensor) -> torch.Tensor:
    return F.pad(pixels, (0, 1), value=255)
