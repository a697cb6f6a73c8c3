"""The causal video VAEs of Wan2.1 and Wan2.2."""

from typing import Any

import torch

from stoker_worker.autoencoders.autoencoder import Autoencoder, Encode
from stoker_worker.autoencoders.latents import Normalisation
from stoker_worker.weights.network import Network


class WanAutoencoder(Autoencoder):
    class_name = "AutoencoderKLWan"
    has_time_axis = True

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        config = network.config
        self.channels = config["z_dim"]
        self.spatial = 2 ** (len(config["dim_mult"]) - 1) * (config.get("patch_size") or 1)
        self.temporal = 2 ** sum(config["temperal_downsample"])

    def normalisation(self) -> Normalisation:
        get = self.network.config.get
        mean, std = get("latents_mean"), get("latents_std")
        return Normalisation(
            list(mean or [0.0] * self.channels), list(std or [1.0] * self.channels)
        )

    def fast_encoder(self, vae: Any, dtype: torch.dtype) -> Encode:
        from stoker_worker.autoencoders.fast.wan import WanEncoder

        return WanEncoder(vae, dtype)
