"""Networks published as one file with no config, alone or inside a whole checkpoint.

Each kind of network has a module here, whose layouts take the config from the tensors' shapes and
give the tensors the library's names.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stoker_api.protocol import BadInput
from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.conversion import converted
from stoker_worker.weights.loading import read_tensors
from stoker_worker.weights.location import ModelSource
from stoker_worker.weights.quantisation import separate_scales
from stoker_worker.weights.single_files import (
    clip_text,
    clip_vision,
    image_vae,
    language_model,
    ltx2_connectors,
    ltx2_vae,
    t5,
    wan_vae,
)
from stoker_worker.weights.single_files.layout import OtherNetwork

_LAYOUTS = {
    class_name: layout
    for kind in (
        clip_text,
        clip_vision,
        image_vae,
        language_model,
        ltx2_connectors,
        ltx2_vae,
        t5,
        wan_vae,
    )
    for class_name, layout in kind.LAYOUTS.items()
}


class NetworkFile:
    """The network of one class in a file. Its tensors are mapped, not read."""

    def __init__(self, class_name: str, source: ModelSource) -> None:
        if class_name not in _LAYOUTS:
            raise BadInput(
                "ModelIncomplete",
                f"{source.name} is one file, but a {class_name} needs its folder and config.json.",
            )
        self._class_name, self._name, self._layout = class_name, source.name, _LAYOUTS[class_name]
        own = self._layout.own_tensors(read_tensors(source.fetch_weights()))
        self.stored = separate_scales(own, source.name)

    def config(self) -> Config:
        with self._refusing_another_network():
            return self._layout.config(self.stored.weights)

    def tensors(self, dtype: torch.dtype) -> Tensors:
        """Weights that have scales come scaled, in `dtype`."""
        with self._refusing_another_network():
            return converted(self.stored.scaled(dtype), self._layout.convert)

    def unscaled_tensors(self) -> Tensors:
        """Each right but for a factor. It reads no weight, where scaling reads them all."""
        self.config()  # refuses another network
        with self._refusing_another_network():
            return self._layout.convert(self.stored.weights)

    @contextmanager
    def _refusing_another_network(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, OtherNetwork) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise BadInput(
                "ModelInvalid",
                f"{self._name} is not a checkpoint of {self._class_name}: {cause}. Check that it "
                "is this family's file.",
            ) from error


def is_inside(class_name: str, source: ModelSource) -> bool:
    layout = _LAYOUTS.get(class_name)
    return bool(layout and layout.tensors_inside(read_tensors(source.fetch_weights())))
