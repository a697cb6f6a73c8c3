"""FLUX.2's VAE. It keeps its latents' statistics among its weights, for each 2 × 2 patch."""

from stoker_worker.autoencoders.kl import KlAutoencoder
from stoker_worker.autoencoders.latents import Normalisation


class Flux2Autoencoder(KlAutoencoder):
    class_name = "AutoencoderKLFlux2"

    def normalisation(self) -> Normalisation:
        tensors, epsilon = self.network.tensors(), self.network.config.get("batch_norm_eps", 1e-4)
        std = (tensors["bn.running_var"].float() + epsilon).sqrt()
        return Normalisation(tensors["bn.running_mean"].float().tolist(), std.tolist(), patch=2)
