"""The model that a job starts from: a pipeline, a denoiser alone, or only a config."""

import inspect
import re
from functools import cached_property
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights

from stoker_api.diffusion import DiffusionSpec
from stoker_api.encoder import EncoderSpec
from stoker_api.protocol import BadInput
from stoker_worker.diffusion.components import PIPELINE_FILE, with_revision
from stoker_worker.diffusion.denoiser_file import DenoiserFile
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.diffusion.objective import (
    corrected_scheduler,
    require_arguments,
    scheduler_corrections,
)
from stoker_worker.diffusion.training_set import TrainingSet
from stoker_worker.families.registry import family_of
from stoker_worker.weights import Config
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.loading import first_few, load_pretrained, load_tensors
from stoker_worker.weights.location import ModelSource

_PIPELINE_FOLDERS = {
    "vae": "vae",
    "text_encoder": "textEncoder",
    "tokenizer": "tokenizer",
    "text_encoder_2": "textEncoder2",
    "tokenizer_2": "tokenizer2",
    "image_encoder": "imageEncoder",
}
# Outside its pipeline, only its published name tells an expert from Wan2.1's denoiser.
_EXPERT_NAME = re.compile(r"wan[-_ ]?2[._]?2.*(high|low)[-_ ]?noise", re.IGNORECASE)


class StartingModel:
    """Whatever `diffusion.model` lacks comes from the models that encoded the first dataset."""

    def __init__(
        self, spec: DiffusionSpec, first: TrainingSet, hub: Hub, device: torch.device
    ) -> None:
        self._spec, self._first, self._hub = spec, first, hub
        self.name = spec.model or "diffusion.config"
        source = hub.locate(with_revision(spec.model, spec.revision)) if spec.model else None
        is_pipeline = source is not None and not source.is_file and source.has(PIPELINE_FILE)
        if source:
            _refuse_experts(source)
        self.encoder = Encoder(self._encoder_spec(source if is_pipeline else None), hub, device)
        self.family = self.encoder.family
        self.pipeline_config = self.encoder.components.pipeline_config
        self.weights = (
            source.part(self.family.denoiser_folder) if source and is_pipeline else source
        )
        self.denoiser_class = getattr(diffusers, self.family.denoiser_class)
        self._marks = self.file.scheduler_entries if self.file else {}
        self._is_scaled = bool(self.file and self.file.is_scaled)

    @cached_property
    def file(self) -> DenoiserFile | None:
        return DenoiserFile(self.weights) if self.weights and self.weights.is_file else None

    @cached_property
    def config(self) -> Config:
        """The denoiser's, with every default filled in."""
        chosen = self._spec.config or {}
        require_arguments(chosen, self.denoiser_class, "diffusion.config")
        found: Config
        if self.weights and not self.weights.is_file:
            found = self.weights.json()
        elif self.file and not chosen:
            found = self._config_of_file(self.file)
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
        """Before the user's `diffusion.scheduler`."""
        chosen = self._spec.scheduler or {}
        return corrected_scheduler(self._pipeline_scheduler, self._corrections, chosen)

    @property
    def identity(self) -> dict[str, Any]:
        """What a single file adds to a run's identity. Stoker 0.1.1 overlooked these, so a run
        that it began with them cannot resume. For every other run this is empty."""
        facts = {"objective": self._corrections, "fp8 scaling": self._is_scaled}
        return {name: fact for name, fact in facts.items() if fact}

    def input_config(self, chosen: Config) -> Config:
        channels = self.encoder.geometry.channels
        return self.family.input_config(channels, self._first.empty_caption, chosen)

    def load(self, dtype: torch.dtype) -> Any:
        """The denoiser, on the CPU."""
        if self.weights is None:
            return self._build()
        if self.file is None:
            changes = {k: v for k, v in (self._spec.config or {}).items() if k in self.config}
            return load_pretrained(self.denoiser_class, self.weights, dtype, **changes)
        with init_empty_weights():
            model = self._build()
        tensors = self.file.weights_for(model, self.config, dtype)
        unused = "|".join(f".*{key}" for key in model._keys_to_ignore_on_load_unexpected or ["^$"])
        load_tensors(model, tensors, self.name, unused=unused)
        in_fp32 = set(model._keep_in_fp32_modules or ())
        for name, parameter in model.named_parameters():
            parameter.data = parameter.to(torch.float32 if in_fp32 & {*name.split(".")} else dtype)
        if unknown := self.file.unknown:
            self._hub.note(
                "model file",
                f"{self.name} holds {len(unknown)} tensors outside its denoiser and encoders, "
                f"which are left out ({first_few(unknown)}).",
            )
        del self.file
        return model

    @cached_property
    def _pipeline_scheduler(self) -> Config:
        pipeline = self.encoder.components.pipeline
        # The family's scheduler must not stand in for one that is only missing from the cache.
        if pipeline and (pipeline.has("scheduler") or not pipeline.repository.is_whole):
            return pipeline.part("scheduler").json("scheduler_config.json")
        return self.family.scheduler

    @property
    def _corrections(self) -> Config:
        chosen = self._spec.scheduler or {}
        return scheduler_corrections(self._pipeline_scheduler, self._marks, chosen)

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

    def _config_of_file(self, file: DenoiserFile) -> Config:
        """That of the dataset's pipeline, or of the published model that diffusers recognises."""
        from diffusers.loaders.single_file_utils import fetch_diffusers_config

        pipeline, folder = self.encoder.components.pipeline, self.family.denoiser_folder
        if pipeline is None or not pipeline.has(folder):
            published = fetch_diffusers_config(file.tensors)["pretrained_model_name_or_path"]
            try:
                return self._hub.locate(published).part(folder).json()
            except BadInput as error:
                message = f"{self.name} has no config, so give it as diffusion.config. ({error})"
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
                f"{self.name} is {family.name}. Encode it again, with model.path: {self.name}.",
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


def _refuse_experts(source: ModelSource) -> None:
    """Each of Wan2.2's two denoisers serves only a part of the noise levels."""
    folder = source.parent if source.is_file else source
    pipeline = next((each for each in (folder, folder.parent) if each.has(PIPELINE_FILE)), None)
    has_two = pipeline and pipeline.json(PIPELINE_FILE).get("boundary_ratio") is not None
    if has_two and source is pipeline:
        fault = "has two denoisers"
    elif has_two or (source is not pipeline and _EXPERT_NAME.search(source.name)):
        fault = "is one of a pipeline's two denoisers"
    else:
        return
    raise BadInput(
        "ModelInvalid",
        f"{source.name} {fault}, each an expert for a part of the noise levels, as in Wan2.2 A14B. "
        "Stoker cannot train these. The same dataset can train Wan2.1.",
    )
