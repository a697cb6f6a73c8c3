"""One network of a pipeline: its config and identity without its weights, and then the weights."""

import importlib
import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from stoker_api.protocol import BadInput
from stoker_worker.weights import Config, Tensors, single_files
from stoker_worker.weights.loading import load_pretrained, load_tensors, read_tensors
from stoker_worker.weights.location import ModelSource

# What a checkpoint may hold beside the class that we load from it.
_OTHER_HALVES = {
    "T5EncoderModel": r"decoder\.|lm_head",
    "UMT5EncoderModel": r"decoder\.|lm_head",
    "CLIPTextModel": r"vision_model\.|visual_projection|text_projection|logit_scale",
    "CLIPTextModelWithProjection": r"vision_model\.|visual_projection|logit_scale",
    "CLIPVisionModel": r"text_model\.|visual_projection|text_projection|logit_scale",
}
_MODEL_TYPES = {"T5": ("t5", "mt5"), "UMT5": ("umt5",), "CLIP": ("clip",)}
# Weights that have no effect on what is encoded: a VAE with a tuned decoder is the same encoder.
_NOT_ENCODING = r"decoder\.|post_quant_conv|lm_head|loss\.|(visual|text)_projection"
_SKETCH_SIZE = 32
_SKETCH_TOLERANCE = 5e-3  # rounding the weights to bf16 moves a sketch by about 2e-3


@dataclass(frozen=True)
class Network:
    class_name: str
    source: ModelSource
    file_settings: Config = field(default_factory=dict)  # what a single file cannot say of itself

    @cached_property
    def config(self) -> Config:
        if self.source.is_file:
            return {**self.file_settings, **single_files.file_config(self.class_name, self.source)}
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
        is_scaled = self.source.is_file and single_files.is_scaled(self.class_name, self.source)
        return (self.digest, self.config, "scaled") if is_scaled else (self.digest, self.config)

    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        is_vae = self.class_name.startswith("Autoencoder")
        library = importlib.import_module("diffusers" if is_vae else "transformers")
        model_class = getattr(library, self.class_name)
        unused = _OTHER_HALVES.get(self.class_name)
        config = self.config  # refuses another class by name, before a download
        if not self.source.is_file:
            model = load_pretrained(model_class, self.source, dtype, unused=unused)
            return model.requires_grad_(False).to(device)
        from accelerate import init_empty_weights

        with init_empty_weights():
            model = (
                model_class(**config) if is_vae else model_class(model_class.config_class(**config))
            )
        tensors = single_files.file_tensors(self.class_name, self.source, dtype)
        load_tensors(model, tensors, self.source.name, unused=unused)
        if not is_vae:
            model.tie_weights()  # or T5's embedding would be copied to the device twice
        return torch.nn.Module.to(model.eval().requires_grad_(False), device, dtype)

    def describe(self) -> dict[str, Any]:
        """For a dataset's descriptor, and later for `matches`."""
        return {"name": self.source.name, "digest": self.digest, "sketch": self._sketch()}

    def matches(self, described: Config) -> bool:
        """Whether these are the same weights, also in another layout or precision."""
        if self.digest == described["digest"]:
            return True  # and nothing was downloaded
        return sketches_agree(self._sketch(), described["sketch"])

    def tensors(self) -> Tensors:
        """Mapped, not read. Those that a file stores with a scale are right but for that factor."""
        if self.source.is_file:
            return single_files.unscaled_file_tensors(self.class_name, self.source)
        files = self.source.fetch_weight_files()
        return {name: tensor for file in files for name, tensor in read_tensors(file).items()}

    def _sketch(self) -> list[float]:
        unused = _OTHER_HALVES.get(self.class_name, "$")
        return sketch({k: v for k, v in self.tensors().items() if not re.match(unused, k)})

    def _require_class(self, config: Config) -> None:
        found = config.get("_class_name") or config.get("model_type") or ""
        kinds = next((v for k, v in _MODEL_TYPES.items() if self.class_name.startswith(k)), ())
        if found and found != self.class_name and not found.startswith(kinds):
            raise BadInput(
                "ModelInvalid",
                f"{self.source.name} is a {found} model, but this family needs a "
                f"{self.class_name} there. Check model.family and the part's path.",
            )


def sketch(tensors: Tensors) -> list[float]:
    """The sum of every matrix's first values: no tensor's name, place or scale has a say in it."""
    heads = {
        tuple(tensor.flatten()[:_SKETCH_SIZE].tolist())  # a set, as tied weights may repeat
        for name, tensor in tensors.items()
        if tensor.ndim > 1 and tensor.is_floating_point() and not re.match(_NOT_ENCODING, name)
    }
    rows = [[*head, *[0.0] * (_SKETCH_SIZE - len(head))] for head in sorted(heads)]
    total = F.normalize(torch.tensor(rows).nan_to_num(0, 0, 0)).sum(dim=0)
    return [round(value, 5) for value in total.tolist()]


def sketches_agree(one: list[float], other: list[float]) -> bool:
    return math.dist(one, other) <= _SKETCH_TOLERANCE * math.hypot(*other)
