"""Whether a TrainJob's model can train on its data, found before anything is encoded or loaded."""

from collections.abc import Mapping
from typing import Any

import torch

from stoker_api import diffusion as api
from stoker_api.encode import EncodeJobSpec
from stoker_api.encoder import EncoderSpec
from stoker_api.protocol import BadInput
from stoker_api.train import TrainJobSpec
from stoker_worker.dataset.descriptor import read_descriptor
from stoker_worker.diffusion.adapters import check_lokr
from stoker_worker.diffusion.compatibility import require_compatible
from stoker_worker.diffusion.components import index_file, with_revision
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.diffusion.objective import Objective
from stoker_worker.diffusion.starting_model import StartingModel
from stoker_worker.diffusion.training_set import Encoding
from stoker_worker.generate.prompts import require_sampleable
from stoker_worker.sources.files import is_same_place
from stoker_worker.storage import open_store
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.lora import add_lora


def preflight(spec: TrainJobSpec, encode_jobs: Mapping[str, EncodeJobSpec]) -> dict[str, Any]:
    """`encode_jobs` are those that would run first, by name."""
    facts: dict[str, Any] = {"model": None, "unchecked": [], "refusal": None}
    try:
        if spec.diffusion:
            facts["model"] = _check_diffusion(spec, encode_jobs, facts["unchecked"])
        elif spec.seq2seq:
            from stoker_worker.train.tasks.seq2seq.model import Pretrained

            facts["model"] = Pretrained(spec.seq2seq, Hub().locate(spec.seq2seq.model)).check()
        else:
            facts["unchecked"].append("It runs your own command.")
    except BadInput as error:
        facts["refusal"] = error.message
    return facts


def _check_diffusion(
    job: TrainJobSpec, encode_jobs: Mapping[str, EncodeJobSpec], unchecked: list[str]
) -> str | None:
    """Returns what would be trained."""
    spec, hub = job.diffusion, Hub()
    assert spec
    found = [(each, _encoding(each, encode_jobs, hub)) for each in spec.datasets]
    unchecked += [
        f"The dataset {each.encode_job or each.path} is absent, and no job here makes it."
        for each, encoding in found
        if encoding is None
    ]
    encodings = [encoding for _, encoding in found if encoding]
    if not encodings:
        name = spec.model and with_revision(spec.model, spec.revision)
        if not (name and index_file(hub.locate(name))):
            unchecked.append("The model is no pipeline, so only its dataset can say what it is.")
            return None
        encodings = [_planned(spec.datasets[0], name, EncoderSpec(path=name), hub)]
    base = StartingModel(spec, encodings[0], hub, torch.device("cpu"))
    require_compatible(base, encodings)
    objective = Objective(spec, base.family, base.scheduler_config)
    for expert in base.trained:
        objective.levels_within(base.noise_range(expert), expert)
    require_sampleable(job.evaluation.prompts or [], base, encodings[0])
    model = base.denoiser.build_empty(base.config)
    size = sum(each.numel() for each in model.parameters())
    is_lokr = spec.lora is not None and spec.lora.kind == "lokr"
    if spec.lora and is_lokr:
        for expert in base.trained:
            check_lokr(base.denoiser.build_empty(base.config), expert, spec.lora, base.family, hub)
    elif spec.lora and not spec.lora.start_from:
        with torch.device("meta"):
            add_lora(model, spec.lora, base.family.lora_targets)
    for location in filter(None, [spec.lora and spec.lora.start_from, spec.helper_lora]):
        hub.locate(str(location))
    experts = f", for {' and for '.join(base.trained)} noise" if base.family.has_experts else ""
    trained = "a LoKr of" if is_lokr else "a LoRA of" if spec.lora else "all of"
    return f"{trained} a {base.family.name} denoiser of {size:,} parameters{experts}"


def _encoding(
    dataset: api.DatasetEntry, encode_jobs: Mapping[str, EncodeJobSpec], hub: Hub
) -> Encoding | None:
    name = str(dataset.encode_job or dataset.path)
    for job, spec in encode_jobs.items():
        is_its_output = dataset.path and is_same_place(dataset.path, spec.output.path)
        if job == dataset.encode_job or is_its_output:
            return _planned(dataset, name, spec.model, hub)
    descriptor = read_descriptor(open_store(dataset.path)) if dataset.path else None
    return Encoding(dataset, name, descriptor.model) if descriptor else None


def _planned(dataset: api.DatasetEntry, name: str, models: EncoderSpec, hub: Hub) -> Encoding:
    encoder = Encoder(models, hub)
    return Encoding(
        dataset, name, encoder.describe(without_weights=True), encoder.components.by_field
    )
