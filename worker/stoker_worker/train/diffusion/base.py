"""The model that a job starts from: a pipeline, a denoiser alone, or only a config."""

import inspect
from functools import cached_property
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights

from stoker_api.diffusion import DiffusionSpec
from stoker_api.encoder import EncoderSpec
from stoker_api.protocol import BadInput
from stoker_worker.models.encoder import Encoder
from stoker_worker.models.families import family_of
from stoker_worker.models.family import Config, Tensors
from stoker_worker.models.hub import Hub
from stoker_worker.models.loading import load_pretrained, load_tensors, read_tensors
from stoker_worker.models.parts import PIPELINE_FILE, with_revision
from stoker_worker.models.source import ModelSource
from stoker_worker.train.diffusion.data import Source
from stoker_worker.train.diffusion.objective import require_arguments

_PIPELINE_FOLDERS = {
    "vae": "vae",
    "text_encoder": "textEncoder",
    "tokenizer": "tokenizer",
    "text_encoder_2": "textEncoder2",
    "tokenizer_2": "tokenizer2",
    "image_encoder": "imageEncoder",
}


class Base:
    """Whatever `diffusion.model` lacks comes from the models that encoded the first dataset."""

    def __init__(self, spec: DiffusionSpec, first: Source, hub: Hub, device: torch.device) -> None:
        self._spec, self._first, self._hub = spec, first, hub
        self.name = spec.model or "diffusion.config"
        source = hub.locate(with_revision(spec.model, spec.revision)) if spec.model else None
        is_pipeline = source is not None and not source.is_file and source.has(PIPELINE_FILE)
        self.encoder = Encoder(self._encoder_spec(source if is_pipeline else None), hub, device)
        self.family = self.encoder.family
        self.pipeline_config = self.encoder.parts.pipeline_config
        if is_pipeline and self.pipeline_config.get("boundary_ratio") is not None:
            message = f"{self.name} has two denoisers. Set diffusion.model to the folder of one."
            raise BadInput("ModelInvalid", message)
        self.weights = (
            source.part(self.family.denoiser_folder) if source and is_pipeline else source
        )
        self.denoiser_class = getattr(diffusers, self.family.denoiser_class)

    @cached_property
    def config(self) -> Config:
        """The denoiser's, with every default filled in."""
        chosen = self._spec.config or {}
        require_arguments(chosen, self.denoiser_class, "diffusion.config")
        found: Config
        if self.weights and not self.weights.is_file:
            found = self.weights.json()
        elif self.weights and not chosen:
            found = self._config_of_file(self.weights)
        else:
            found = self.input_config(chosen)
        if found.get("_class_name", self.family.denoiser_class) not in self._class_names:
            raise BadInput(
                "ModelInvalid",
                f"{self.name} is a {found['_class_name']}, but the dataset {self._first.name} was "
                f"encoded for {self.family.name}, which trains a {self.family.denoiser_class}.",
            )
        arguments = list(inspect.signature(self.denoiser_class.__init__).parameters.values())[1:]
        return {each.name: {**found, **chosen}.get(each.name, each.default) for each in arguments}

    @property
    def scheduler_config(self) -> Config:
        pipeline = self.encoder.parts.pipeline
        if pipeline and pipeline.has("scheduler"):
            return pipeline.part("scheduler").json("scheduler_config.json")
        return self.family.scheduler

    @cached_property
    def checkpoint(self) -> Tensors:
        """A single file's tensors, which may hold a VAE and text encoders too."""
        is_file = self.weights and self.weights.is_file
        return read_tensors(self.weights.fetch_weights()) if self.weights and is_file else {}

    def input_config(self, chosen: Config) -> Config:
        channels = self.encoder.geometry.channels
        return self.family.input_config(channels, self._first.empty_caption, chosen)

    def load(self, dtype: torch.dtype) -> Any:
        """The denoiser, on the CPU."""
        if self.weights is None:
            return self._build()
        if not self.weights.is_file:
            changes = {k: v for k, v in (self._spec.config or {}).items() if k in self.config}
            return load_pretrained(self.denoiser_class, self.weights, dtype, **changes)
        with init_empty_weights():
            model = self._build()
        tensors = self._converted(self.checkpoint, model)
        unused = "|".join(f".*{key}" for key in model._keys_to_ignore_on_load_unexpected or ["^$"])
        load_tensors(model, tensors, self.name, unused=unused)
        in_fp32 = set(model._keep_in_fp32_modules or ())
        for name, parameter in model.named_parameters():
            parameter.data = parameter.to(torch.float32 if in_fp32 & {*name.split(".")} else dtype)
        del self.checkpoint
        return model

    @property
    def _class_names(self) -> set[str]:
        # PixArt was published under the class that it has since been split from.
        return {
            self.family.denoiser_class,
            *["Transformer2DModel"] * (self.family.name == "pixart"),
        }

    def _build(self) -> Any:
        try:
            return self.denoiser_class(**self.config)
        except (ValueError, TypeError, NotImplementedError, ZeroDivisionError) as error:
            message = f"{self.family.denoiser_class} refuses diffusion.config: {error}"
            raise BadInput("ConfigInvalid", message) from error

    def _converted(self, tensors: Tensors, model: Any) -> Tensors:
        from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

        layout = SINGLE_FILE_LOADABLE_CLASSES.get(self.family.denoiser_class)
        if layout is None or tensors.keys() >= model.state_dict().keys():
            return tensors
        try:
            return layout["checkpoint_mapping_fn"](checkpoint=dict(tensors), config=self.config)
        except (KeyError, IndexError, RuntimeError) as error:
            raise BadInput(
                "ModelInvalid",
                f"{self.name} is not a checkpoint of {self.family.denoiser_class} ({error!r}).",
            ) from error

    def _config_of_file(self, file: ModelSource) -> Config:
        """That of the dataset's pipeline, or of the published model that diffusers recognises."""
        from diffusers.loaders.single_file_utils import fetch_diffusers_config

        pipeline, folder = self.encoder.parts.pipeline, self.family.denoiser_folder
        if pipeline is None or not pipeline.has(folder):
            published = fetch_diffusers_config(self.checkpoint)["pretrained_model_name_or_path"]
            try:
                return self._hub.locate(published).part(folder).json()
            except BadInput as error:
                message = f"{file.name} has no config, so give it as diffusion.config. ({error})"
                raise BadInput("ModelIncomplete", message) from error
        return pipeline.part(folder).json()

    def _encoder_spec(self, pipeline: ModelSource | None) -> EncoderSpec:
        described = self._first.model
        theirs = described["spec"]
        if pipeline is None:
            return EncoderSpec.model_validate(theirs)
        kind = pipeline.json(PIPELINE_FILE).get("_class_name", "")
        if (family := family_of(kind)) and family.name != described["family"]:
            raise BadInput(
                "DatasetMismatch",
                f"The dataset {self._first.name} was encoded for {described['family']}, but "
                f"{self.name} is {family.name}. Encode it again for this model.",
            )
        lacking = {
            field: theirs.get(field) or theirs.get("path")
            for folder, field in _PIPELINE_FOLDERS.items()
            if not pipeline.has(folder) and (field in theirs or folder != "image_encoder")
        }
        conditioning = described["conditioning"] if described["conditioning"] != "none" else None
        alike = {"maxTokens": described["maxTokens"], "precision": theirs["precision"]}
        fields = {"path": pipeline.name, "conditioning": conditioning, **alike, **lacking}
        return EncoderSpec.model_validate(fields)
