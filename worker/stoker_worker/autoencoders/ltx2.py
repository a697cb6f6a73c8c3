"""LTX-2's video VAE. It keeps its latents' statistics among its weights."""

from typing import Any

import torch

from stoker_worker.autoencoders.autoencoder import Autoencoder
from stoker_worker.autoencoders.latents import Normalisation
from stoker_worker.weights.network import Network


class Ltx2Autoencoder(Autoencoder):
    class_name = "AutoencoderKLLTX2Video"
    has_time_axis = True

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        config = network.config
        self.channels = config["latent_channels"]
        # A config need not state its compression ratios, so they are counted from its blocks.
        kinds, scaling = config["downsample_type"], config["spatio_temporal_scaling"]
        if isinstance(scaling, bool):
            scaling = [scaling] * len(kinds)
        halvings = [kind for kind, scales in zip(kinds, scaling, strict=False) if scales]
        self.spatial = config["patch_size"] * 2 ** sum(kind != "temporal" for kind in halvings)
        self.temporal = 2 ** sum(kind != "spatial" for kind in halvings)

    def normalisation(self) -> Normalisation:
        tensors, scaling = self.network.tensors(), self.network.config.get("scaling_factor", 1.0)
        std = tensors["latents_std"].float() / scaling
        return Normalisation(tensors["latents_mean"].float().tolist(), std.tolist())

    def fast_encoder(self, vae: Any, dtype: torch.dtype) -> None:
        return None

    def decode_batch(self, vae: Any, latents: torch.Tensor) -> torch.Tensor:
        # Some decoders can also remove noise, and must be told that there is none.
        level = latents.new_zeros(len(latents)) if vae.config.timestep_conditioning else None
        return vae.decode(latents, level).sample
