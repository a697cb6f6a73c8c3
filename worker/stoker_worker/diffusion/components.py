"""Finds the parts that an EncodeJob's `model` names, in a pipeline or apart. It loads none."""

from dataclasses import dataclass

import torch

from stoker_api.encoder import EncoderSpec
from stoker_api.protocol import BadInput
from stoker_worker.families import pixart, wan
from stoker_worker.families.family import Family
from stoker_worker.families.registry import FAMILIES, family_of
from stoker_worker.families.text_encoder import TextEncoder
from stoker_worker.weights import Config
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.loading import load_tokenizer
from stoker_worker.weights.location import ModelSource
from stoker_worker.weights.network import Network

PIPELINE_FILE = "model_index.json"
_PART_FIELDS = (
    "vae",
    "text_encoder",
    "tokenizer",
    "text_encoder_2",
    "tokenizer_2",
    "image_encoder",
)
# A VAE's scaling is in its config. These are the families' own, for a VAE that comes as one file.
_SCALING: dict[str, Config] = {
    "sdxl": {"scaling_factor": 0.13025},
    "flux": {"scaling_factor": 0.3611, "shift_factor": 0.1159},
}


@dataclass(frozen=True)
class Components:
    family: Family
    pipeline: ModelSource | None
    pipeline_config: Config
    vae: Network
    text_encoders: list[Network]
    tokenizers: list[ModelSource]
    max_tokens: int
    conditioning: str
    image_encoder: Network | None
    image_processor: Config | None

    @property
    def by_field(self) -> dict[str, Network]:
        """The parts that every model has, under the manifest's names."""
        texts = zip(["textEncoder", "textEncoder2"], self.text_encoders, strict=False)
        return {"vae": self.vae, **dict(texts)}

    def load_text(self, dtype: torch.dtype, device: torch.device) -> list[TextEncoder]:
        encoders = []
        for part, source in zip(self.text_encoders, self.tokenizers, strict=True):
            tokenizer, model = load_tokenizer(source), part.load(dtype, device)
            if max(tokenizer.get_vocab().values()) >= model.config.vocab_size:
                raise BadInput(
                    "ModelInvalid",
                    f"The tokenizer {source.name} has {len(tokenizer)} tokens, but "
                    f"{part.source.name} knows {model.config.vocab_size}. Use its own tokenizer.",
                )
            limit = self.max_tokens
            if part.class_name.startswith("CLIP"):
                limit = min(model.config.max_position_embeddings, tokenizer.model_max_length)
            encoders.append(TextEncoder(model, tokenizer, limit))
        return encoders


def locate_components(spec: EncoderSpec, hub: Hub) -> Components:
    pipeline = _locate_pipeline(spec, hub)
    index = pipeline.json(PIPELINE_FILE) if pipeline else {}
    family = _family(spec, index)

    def find(name: str | None, folder: str) -> ModelSource | None:
        source = hub.locate(name) if name else pipeline
        if source and not source.is_file and source.has(folder):
            return source.part(folder)
        return source if name else None

    def require(name: str | None, folder: str, field: str) -> ModelSource:
        if source := find(name, folder):
            return source
        message = f"The model has no {folder}: set model.{field}."
        if pipeline:
            raise pipeline.repository.lacks(message)
        raise BadInput("ModelIncomplete", message)

    names = [(spec.text_encoder, spec.tokenizer, ""), (spec.text_encoder_2, spec.tokenizer_2, "2")]
    text_encoders, tokenizers = [], []
    for class_name, (name, tokenizer, number) in zip(family.text_classes, names, strict=False):
        suffix = number and f"_{number}"
        source = require(name, f"text_encoder{suffix}", f"textEncoder{number}")
        text_encoders.append(Network(class_name, source))
        own = name and find(name, f"tokenizer{suffix}")
        tokenizer = tokenizer or (name if own and _holds_tokenizer(own) else None)
        tokenizers.append(require(tokenizer, f"tokenizer{suffix}", f"tokenizer{number}"))

    conditioning = _conditioning(spec, family, pipeline)
    vision = find(spec.image_encoder, "image_encoder") if conditioning != "none" else None
    processor = find(None, "image_processor") if vision else None
    is_alpha = index.get("_class_name") == pixart.ALPHA_PIPELINE
    return Components(
        family=family,
        pipeline=pipeline,
        pipeline_config=index,
        vae=Network(
            family.vae_class, require(spec.vae, "vae", "vae"), _SCALING.get(family.name, {})
        ),
        text_encoders=text_encoders,
        tokenizers=tokenizers,
        max_tokens=spec.max_tokens or (pixart.ALPHA_MAX_TOKENS if is_alpha else family.max_tokens),
        conditioning=conditioning,
        image_encoder=Network(_vision_class(vision), vision) if vision else None,
        image_processor=processor.json("preprocessor_config.json") if processor else None,
    )


def pinned(spec: EncoderSpec, hub: Hub) -> EncoderSpec:
    """The same models, with each hub id at its present revision."""
    names = {field: getattr(spec, field) for field in _PART_FIELDS}
    names["path"] = spec.path and with_revision(spec.path, spec.revision)
    for field, name in names.items():
        if name and (revision := hub.locate(name).revision):
            names[field] = with_revision(name.partition("@")[0], revision)
    return spec.model_copy(update={**names, "revision": None})


def with_revision(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name


def _locate_pipeline(spec: EncoderSpec, hub: Hub) -> ModelSource | None:
    if not spec.path:
        return None
    source = hub.locate(with_revision(spec.path, spec.revision))
    if source.is_file or not source.has(PIPELINE_FILE):
        raise source.repository.lacks(
            f"{spec.path} is not a diffusers pipeline: it has no {PIPELINE_FILE}. To name parts, "
            "set model.family, model.vae and model.textEncoder in place of model.path.",
        )
    return source


def _family(spec: EncoderSpec, index: Config) -> Family:
    name = index.get("_class_name", "")
    found = family_of(name)
    if found and spec.family and found.name != spec.family:
        message = f"{spec.path} is of the family {found.name}, but model.family says {spec.family}."
        raise BadInput("ModelInvalid", message)
    if family := found or FAMILIES.get(spec.family or ""):
        return family
    known = ", ".join(FAMILIES)
    raise BadInput("ModelInvalid", f"{spec.path} is a {name}. Stoker's families are {known}.")


def _conditioning(spec: EncoderSpec, family: Family, pipeline: ModelSource | None) -> str:
    if not family.is_video:
        if spec.conditioning not in (None, "none"):
            message = f"model.conditioning is only for wan, and {spec.path} is {family.name}."
            raise BadInput("ModelInvalid", message)
        return "none"
    if spec.conditioning is None and pipeline and pipeline.has("transformer/config.json"):
        return wan.conditioning_of(pipeline.part("transformer").json())
    return spec.conditioning or "none"


def _holds_tokenizer(source: ModelSource) -> bool:
    files = ("tokenizer.json", "tokenizer_config.json", "spiece.model", "vocab.json")
    return not source.is_file and any(map(source.has, files))


def _vision_class(source: ModelSource) -> str:
    return "CLIPVisionModelWithProjection" if source.is_file else "CLIPVisionModel"
