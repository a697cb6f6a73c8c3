"""VAEs: pixels to latents and back. There is one file for each class, found by being here."""

from functools import cache

from stoker_worker.autoencoders.autoencoder import Autoencoder
from stoker_worker.runtime.discovery import classes_in
from stoker_worker.weights.network import Network


def autoencoder_of(network: Network) -> Autoencoder:
    return _by_class_name()[network.class_name](network)


@cache
def _by_class_name() -> dict[str, type[Autoencoder]]:
    return classes_in(__name__, "class_name")
