"""Qwen-Image's VAE: Wan2.1's network, of which only the first frame is ever used."""

from stoker_worker.autoencoders.wan import WanAutoencoder
from stoker_worker.weights.network import Network


class QwenImageAutoencoder(WanAutoencoder):
    class_name = "AutoencoderKLQwenImage"

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.temporal = 1
