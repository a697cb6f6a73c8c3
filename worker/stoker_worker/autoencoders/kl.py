"""The image VAE of Stable Diffusion, PixArt and FLUX.1."""

from typing import Any

import torch

from stoker_worker.autoencoders.autoencoder import Autoencoder, Encode
from stoker_worker.autoencoders.latents import Normalisation
from stoker_worker.weights.network import Network

_DEFAULT_SCALING = 0.18215  # diffusers' own, for configs that predate the entry


class KlAutoencoder(Autoencoder):
    class_name = "AutoencoderKL"
    has_time_axis = False

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.channels = network.config["latent_channels"]
        self.spatial = 2 ** (len(network.config["block_out_channels"]) - 1)

    def normalisation(self) -> Normalisation:
        get = self.network.config.get
        mean = get("latents_mean") or [get("shift_factor") or 0.0] * self.channels
        std = get("latents_std") or [1.0] * self.channels
        scaling = get("scaling_factor", _DEFAULT_SCALING)
        return Normalisation(list(mean), [value / scaling for value in std])

    def fast_encoder(self, vae: Any, dtype: torch.dtype) -> Encode:
        from stoker_worker.autoencoders.fast.image import ImageEncoder

        encode_images = ImageEncoder(vae, dtype)
        return lambda pixels: encode_images(pixels[:, 0])
