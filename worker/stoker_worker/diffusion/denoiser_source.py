"""One denoiser before it is loaded: a folder, a single file, or only a config."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights

from stoker_api.protocol import BadInput
from stoker_worker.diffusion.denoiser_file import DenoiserFile
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.diffusion.objective import require_arguments
from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.loading import (
    first_few,
    load_pretrained,
    load_tensors,
    read_tensors,
    require_unquantised,
)
from stoker_worker.weights.location import ModelSource


class DenoiserSource:
    def __init__(self, weights: ModelSource | None, chosen: Config, encoder: Encoder) -> None:
        """`chosen` is the user's `diffusion.config`."""
        self.weights, self._chosen, self._encoder = weights, chosen, encoder
        self._family = encoder.family
        self.name = weights.name if weights else "diffusion.config"
        self.model_class = getattr(diffusers, self._family.denoiser_class)

    @cached_property
    def file(self) -> DenoiserFile | None:
        """For weights that may not have diffusers' names."""
        if self.weights is None:
            return None
        is_original = self._stated.get("_class_name") in self._family.original_classes
        if self.weights.is_file or is_original:
            return DenoiserFile(self.weights, self._family.file_names, self._family.fused_layers)
        return None

    @cached_property
    def config(self) -> Config:
        """With every default filled in."""
        require_arguments(self._chosen, self.model_class, "diffusion.config")
        if self.file:
            return self._config_of(self.file)
        if self.weights is None:
            return self._completed(self._encoder.input_config(self._chosen))
        require_unquantised(self.weights)
        family, found = self._family, self._stated.get("_class_name")
        if found and found not in (family.denoiser_class, *family.former_classes):
            raise BadInput(
                "ModelInvalid",
                f"{self.name} is a {found}, but its dataset is for {family.name}, which trains a "
                f"{family.denoiser_class}.",
            )
        return self._completed(self._stated)

    def require_fit(self) -> None:
        """What `load` would refuse, as far as shapes show it."""
        model = self.build_empty(self.config)
        if self.file:
            self._fill(model, self.file.shapes_for(model, self.config))

    def build_empty(self, config: Config) -> Any:
        with init_empty_weights():
            return self._build(config)

    def load(self, dtype: torch.dtype, hub: Hub) -> Any:
        """On the CPU."""
        if self.weights is None:
            return self._build(self.config)
        if self.file is None:
            changes = {k: v for k, v in self._chosen.items() if k in self.config}
            unused = self._family.unused_tensors
            return load_pretrained(self.model_class, self.weights, dtype, unused=unused, **changes)
        model = self.build_empty(self.config)
        self._fill(model, self.file.weights_for(model, self.config, dtype))
        in_fp32 = set(model._keep_in_fp32_modules or ())
        for name, parameter in model.named_parameters():
            parameter.data = parameter.to(torch.float32 if in_fp32 & {*name.split(".")} else dtype)
        if unknown := self.file.unknown:
            hub.note(
                "model file",
                f"{self.name} holds {len(unknown)} tensors outside its denoiser and encoders, "
                f"which are left out ({first_few(unknown)}).",
            )
        del self.file
        return model

    def idle_weights(self, model: Any) -> Tensors:
        """Those of an empty `model` that are never trained, so that no checkpoint holds them.

        They are in fp32, as the trained ones are. A new model gets zeros, which have no effect.
        """
        idle = {k: v for k, v in model.named_parameters() if re.match(self._family.idle_weights, k)}
        if not idle or self.weights is None:
            return {name: torch.zeros(each.shape) for name, each in idle.items()}
        if self.file:
            stored = self.file.weights_for(model, self.config, torch.float32)
        else:
            files = map(read_tensors, self.weights.fetch_weight_files())
            stored = {name: tensor for file in files for name, tensor in file.items()}
        return {name: stored[name].float() for name in idle}

    @cached_property
    def _stated(self) -> Config:
        return self.weights.json() if self.weights and not self.weights.is_file else {}

    def _fill(self, model: Any, tensors: Tensors) -> None:
        load_tensors(model, tensors, self.name, unused=self._family.unused_tensors)

    def _completed(self, found: Config) -> Config:
        arguments = list(inspect.signature(self.model_class.__init__).parameters.values())[1:]
        entries = {**found, **self._chosen}
        return {each.name: entries.get(each.name, each.default) for each in arguments}

    def _build(self, config: Config) -> Any:
        try:
            return self.model_class(**config)
        except (ValueError, TypeError, NotImplementedError, ZeroDivisionError) as error:
            message = f"{self._family.denoiser_class} refuses diffusion.config: {error}"
            raise BadInput("ConfigInvalid", message) from error

    def _config_of(self, file: DenoiserFile) -> Config:
        """The first candidate that the file's tensors fit, name for name and shape for shape."""
        known = list(self._known_configs())
        guesses = self._family.is_known_by_shapes and not self._chosen
        for like in [*known, *(self._family.published.values() if guesses else ())]:
            try:
                model = self.build_empty(config := self._completed(like))
                shapes = file.shapes_for(model, config)
                config = self._completed(
                    self._family.config_from(shapes, {**config, **self._stated})
                )
                self._fill(self.build_empty(config), shapes)
            except (BadInput, KeyError):
                continue
            return config
        if known:  # loading names the tensors that do not fit
            return self._completed(known[0])
        raise BadInput(
            "ModelIncomplete",
            f"{self.name} has no config, and its shapes do not show it to be one of the published "
            f"{self._family.name} models. If it is of this family, give it as diffusion.config.",
        )

    def _known_configs(self) -> Iterator[Config]:
        pipeline, folder = self._encoder.components.pipeline, self._family.denoiser_folder
        if self._chosen:
            yield self._encoder.input_config(self._chosen)
        elif pipeline and pipeline.has(f"{folder}/config.json"):
            yield pipeline.part(folder).json()
