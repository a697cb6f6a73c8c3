"""One network of a pipeline: its config and identity without its weights, and then the weights."""

import importlib
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from stoker_api.protocol import BadInput
from stoker_worker.weights import Config, Tensors, language_models, single_files
from stoker_worker.weights.loading import (
    load_pretrained,
    load_tensors,
    read_tensors,
    require_unquantised,
)
from stoker_worker.weights.location import ModelSource
from stoker_worker.weights.quantisation import Stored, separate_scales
from stoker_worker.weights.sketches import TOLERANCE, joined, sketch, sketches_agree, tolerance_of

# What a checkpoint may hold beside the class that we load from it.
_OTHER_HALVES = {
    "T5EncoderModel": r"decoder\.|lm_head",
    "UMT5EncoderModel": r"decoder\.|lm_head",
    "CLIPTextModel": r"vision_model\.|visual_projection|text_projection|logit_scale",
    "CLIPTextModelWithProjection": r"vision_model\.|visual_projection|logit_scale",
    "CLIPVisionModel": r"text_model\.|visual_projection|text_projection|logit_scale",
}
# For the classes of which a copy may lack a part: the part that a tensor belongs to.
_SECTIONS = {
    **dict.fromkeys(language_models.MODEL_TYPES, language_models.section_of),
    "LTX2TextConnectors": single_files.ltx2_connectors.section_of,
}
_MODEL_TYPES = {"T5": ("t5", "mt5"), "UMT5": ("umt5",), "CLIP": ("clip",)}


@dataclass(frozen=True)
class Network:
    class_name: str
    source: ModelSource
    file_settings: Config = field(default_factory=dict)  # what a single file cannot say of itself

    @cached_property
    def config(self) -> Config:
        if self.source.is_file:
            return {**self.file_settings, **self._file().config()}
        config = self.source.json()
        self._require_class(config)
        # The library's version, or where a model was saved from, does not make it another model.
        noise = r"_|transformers_version|(torch_)?dtype$"
        return {key: value for key, value in config.items() if not re.match(noise, key)}

    @cached_property
    def digest(self) -> str:
        return self.source.weights_digest()

    @property
    def identity(self) -> tuple[Any, ...]:
        """All that its outputs depend on. Stoker 0.1.1 could drop a file's scales."""
        is_scaled = self.source.is_file and self._file().stored.scales
        return (self.digest, self.config, "scaled") if is_scaled else (self.digest, self.config)

    def load(
        self,
        dtype: torch.dtype,
        device: torch.device,
        *,
        depth: int | None = None,
        sees_pictures: bool = False,
    ) -> Any:
        """Frozen, in evaluation mode.

        A decoder-only language model comes without its head, and without its vision tower unless
        it `sees_pictures`. With a `depth` it has only so many layers and no final norm, so each
        of its hidden states is what the whole model has after as many layers. The same goes
        for the layers of a CLIP text model.
        """
        in_diffusers = self.class_name.startswith(("Autoencoder", "LTX2"))
        library = importlib.import_module("diffusers" if in_diffusers else "transformers")
        model_class = getattr(library, self.class_name)
        config = self.config  # refuses another class by name, before a download
        if self._is_language_model:
            return language_models.load_language_model(
                model_class,
                config,
                self._stored_language_model(),
                self.source.name,
                dtype,
                device,
                depth=depth,
                sees_pictures=sees_pictures,
            )
        if depth is not None:
            return _cut_clip(self.load(dtype, torch.device("cpu")), depth).to(device)
        unused = _OTHER_HALVES.get(self.class_name)
        if not self.source.is_file:
            model = load_pretrained(model_class, self.source, dtype, unused=unused)
            return model.requires_grad_(False).to(device)
        from accelerate import init_empty_weights

        with init_empty_weights():
            model = (
                model_class(**config)
                if in_diffusers
                else model_class(model_class.config_class(**config))
            )
        load_tensors(model, self._file().tensors(dtype), self.source.name, unused=unused)
        if not in_diffusers:
            model.tie_weights()  # or T5's embedding would be copied to the device twice
        return torch.nn.Module.to(model.eval().requires_grad_(False), device, dtype)

    def describe(self) -> dict[str, Any]:
        """For a dataset's descriptor, and later for `matches`."""
        return {"name": self.source.name, "digest": self.digest, **self._sketches()}

    def matches(self, described: Config) -> bool:
        """Whether these are the same weights, also in another layout or precision.

        Two copies that have sections are compared in those that both have.
        """
        if self.digest == described["digest"]:
            return True  # and nothing was downloaded
        both = (self._sketches(), described)
        tolerance = max(each.get("tolerance", TOLERANCE) for each in both)
        ours, theirs = (each.get("sections", {}) for each in both)
        if common := sorted(ours.keys() & theirs.keys()):
            one, other = (joined(each[name] for name in common) for each in (ours, theirs))
        else:
            one, other = (each["sketch"] for each in both)
        return sketches_agree(one, other, tolerance)

    def tensors(self) -> Tensors:
        """Mapped, not read. Those that a file stores with a scale are right but for that factor."""
        if self.source.is_file:
            return self._file().unscaled_tensors()
        files = self.source.fetch_weight_files()
        tensors = {name: tensor for file in files for name, tensor in read_tensors(file).items()}
        return language_models.with_common_names(tensors) if self._is_language_model else tensors

    @property
    def _is_language_model(self) -> bool:
        return self.class_name in language_models.MODEL_TYPES

    def _file(self) -> single_files.NetworkFile:
        return single_files.NetworkFile(self.class_name, self.source)

    def _stored_language_model(self) -> Stored:
        if self.source.is_file:
            return self._file().stored
        require_unquantised(self.source)
        return separate_scales(self.tensors(), self.source.name)

    def _sketches(self) -> dict[str, Any]:
        unused = _OTHER_HALVES.get(self.class_name, "$")
        tensors = {k: v for k, v in self.tensors().items() if not re.match(unused, k)}
        sketches: dict[str, Any] = {"sketch": sketch(tensors)}
        if (tolerance := tolerance_of(tensors)) != TOLERANCE:
            sketches["tolerance"] = tolerance
        if section_of := _SECTIONS.get(self.class_name):
            sections: dict[str, Tensors] = {}
            for key, tensor in tensors.items():
                sections.setdefault(section_of(key), {})[key] = tensor
            sketches["sections"] = {name: sketch(each) for name, each in sections.items()}
        return sketches

    def _require_class(self, config: Config) -> None:
        found = config.get("_class_name") or config.get("model_type") or ""
        kinds = next((v for k, v in _MODEL_TYPES.items() if self.class_name.startswith(k)), ())
        own = (self.class_name, language_models.MODEL_TYPES.get(self.class_name))
        if found and found not in own and not found.startswith(kinds):
            raise BadInput(
                "ModelInvalid",
                f"{self.source.name} is a {found} model, but this family needs a "
                f"{self.class_name} there. Check model.family and the part's path.",
            )


def _cut_clip(model: Any, depth: int) -> Any:
    text = getattr(model, "text_model", model)
    text.encoder.layers, text.final_layer_norm = text.encoder.layers[:depth], torch.nn.Identity()
    return model


def held_inside(class_name: str, source: ModelSource) -> bool:
    """Whether a whole checkpoint file holds its own network of this class, such as its VAE."""
    return source.is_file and single_files.is_inside(class_name, source)
