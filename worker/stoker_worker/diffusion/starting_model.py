"""The model that a job starts from: a pipeline, denoisers alone, or only a config."""

from functools import cached_property
from typing import Any

import torch

from stoker_api.diffusion import DiffusionSpec
from stoker_api.encoder import EncoderSpec
from stoker_api.protocol import BadInput
from stoker_worker.diffusion.components import (
    folder_of,
    index_file,
    numbered,
    read_index,
    with_revision,
)
from stoker_worker.diffusion.denoiser_source import DenoiserSource
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.diffusion.experts import SINGLE, find_experts
from stoker_worker.diffusion.objective import corrected_scheduler, scheduler_corrections
from stoker_worker.diffusion.training_set import Encoding
from stoker_worker.families import all_families, family_of
from stoker_worker.weights import Config
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.location import ModelSource


class StartingModel:
    """Whatever `diffusion.model` lacks comes from the models that encoded the first dataset."""

    def __init__(
        self, spec: DiffusionSpec, first: Encoding, hub: Hub, device: torch.device
    ) -> None:
        self._spec, self._first = spec, first
        self.name = spec.model or "diffusion.config"
        source = hub.locate(with_revision(spec.model, spec.revision)) if spec.model else None
        pipeline = source if source and index_file(source) else None
        self.encoder = Encoder(self._encoder_spec(pipeline), hub, device)
        self.family = self.encoder.family
        experts = find_experts(source, spec.expert, self.family, hub)
        if self.family.expert_folders:
            self._settle_experts(experts.pipeline_index, SINGLE not in experts.weights, hub)
        self.trained = experts.trained
        self.denoisers = {
            name: DenoiserSource(weights, spec.config or {}, self.encoder)
            for name, weights in sorted(experts.weights.items())
        }
        self.denoiser = self.denoisers[self.trained[0]]  # experts are alike but for their weights
        file = self.denoiser.file
        self._marks = file.scheduler_entries if file else {}
        self._is_scaled = bool(file and file.is_scaled)

    @property
    def config(self) -> Config:
        return self.denoiser.config

    @property
    def scheduler_config(self) -> Config:
        """Before the user's `diffusion.scheduler`."""
        chosen = self._spec.scheduler or {}
        return corrected_scheduler(self._pipeline_scheduler, self._corrections, chosen)

    @property
    def digest(self) -> str | None:
        """Of the weights that are trained."""
        sources = (self.denoisers[name].weights for name in self.trained)
        return " ".join(each.weights_digest() for each in sources if each) or None

    @property
    def identity(self) -> dict[str, Any]:
        """What experts and single files add to a run's identity. Stoker 0.1.1 overlooked these, so
        a run that it began with them cannot resume. For every other run this is empty."""
        ranges = {name: self.noise_range(name) for name in self.trained if name}
        facts = {"objective": self._corrections, "fp8 scaling": self._is_scaled, "expert": ranges}
        return {name: fact for name, fact in facts.items() if fact}

    def noise_range(self, expert: str) -> tuple[float, float]:
        return self.family.noise_range(expert, self.config) if expert else (0.0, 1.0)

    def _settle_experts(self, index: Config | None, has_experts: bool, hub: Hub) -> None:
        """The dataset's pipeline may be of another kind than the denoisers that train on it."""
        if self.family.has_experts and not has_experts:
            hub.note(
                "expert",
                f"{self.name} is trained on all noise levels. If it is one expert of two, set "
                "diffusion.expert to high or low.",
            )
        if has_experts or self.family.has_experts:
            self.family.index = index or {}
        self.family.has_experts = has_experts

    @cached_property
    def _pipeline_scheduler(self) -> Config:
        pipeline = self.encoder.components.pipeline
        # The family's scheduler must not stand in for one that is only missing from the cache.
        names_one = pipeline and "scheduler" in read_index(pipeline)
        if pipeline and (
            pipeline.has("scheduler") or (names_one and not pipeline.repository.is_whole)
        ):
            return pipeline.part("scheduler").json("scheduler_config.json")
        return self.family.scheduler

    @property
    def _corrections(self) -> Config:
        chosen = self._spec.scheduler or {}
        return scheduler_corrections(self._pipeline_scheduler, self._marks, chosen)

    def _encoder_spec(self, pipeline: ModelSource | None) -> EncoderSpec:
        described = self._first.model
        theirs = described["spec"]
        if pipeline is None:
            return EncoderSpec.model_validate(theirs)
        family = family_of(read_index(pipeline).get("_class_name", ""))
        if family and family.name != described["family"]:
            raise BadInput(
                "DatasetMismatch",
                f"The dataset {self._first.name} was encoded for {described['family']}, but "
                f"{self.name} is {family.name}. Encode it again, with model.path: {self.name}.",
            )
        folders = {"vae": "vae"} | (
            {"imageEncoder": "image_encoder"} if "imageEncoder" in theirs else {}
        )
        for at, slot in enumerate(all_families()[described["family"]].text_slots):
            folders[numbered("textEncoder", at)] = slot.folder
            folders[numbered("tokenizer", at)] = slot.tokenizer or ""
        lacking = {
            field: theirs.get(field) or theirs.get("path")
            for field, folder in folders.items()
            if folder and not folder_of(pipeline, folder)
        }
        conditioning = described["conditioning"] if described["conditioning"] != "none" else None
        alike = {"maxTokens": described["maxTokens"], "precision": theirs["precision"]}
        fields = {"path": pipeline.name, "conditioning": conditioning, **alike, **lacking}
        return EncoderSpec.model_validate(fields)
