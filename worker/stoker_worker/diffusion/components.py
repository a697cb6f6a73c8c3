"""Finds the parts that an EncodeJob's `model` names, in a pipeline or apart. It loads none."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from stoker_api.encoder import EncoderSpec
from stoker_api.protocol import BadInput
from stoker_worker.families import Family, TextEncoder, TextSlot, all_families, family_of
from stoker_worker.weights import Config
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.loading import load_tokenizer, require_unquantised
from stoker_worker.weights.location import ModelSource
from stoker_worker.weights.network import Network

INDEX_FILES = ("model_index.json", "modular_model_index.json")
_PICTURE_SETTINGS = "preprocessor_config.json"
_USUAL_TOKENS = 512  # a family whose pipeline cuts captions sooner can still take this many
_PART_FIELDS = (
    "vae",
    "text_encoder",
    "tokenizer",
    "text_encoder_2",
    "tokenizer_2",
    "image_encoder",
)


class TextModel(NamedTuple):
    """What fills one of a family's text slots."""

    slot: TextSlot
    network: Network
    tokenizer: ModelSource | None
    picture_settings: Config

    @property
    def config(self) -> Config:
        """A model that also sees pictures nests its text model's."""
        return self.network.config.get("text_config", self.network.config)

    @property
    def depth(self) -> int | None:
        """The slot's, counted from the first layer."""
        depth = self.slot.depth
        return depth if depth is None or depth > 0 else depth + self.config["num_hidden_layers"]

    def token_limit(self, max_tokens: int) -> int:
        is_clip = self.slot.class_name.startswith("CLIP")
        return self.config.get("max_position_embeddings", 77) if is_clip else max_tokens

    def load(self, max_tokens: int, dtype: torch.dtype, device: torch.device) -> TextEncoder:
        tokenizer: Any = self.tokenizer and load_tokenizer(self.tokenizer)
        model = self.network.load(
            dtype, device, depth=self.depth, sees_pictures=self.slot.processor is not None
        )
        limit = self.token_limit(max_tokens)
        if self.tokenizer:
            known = model.config.get_text_config().vocab_size
            if max(tokenizer.get_vocab().values()) >= known:
                raise BadInput(
                    "ModelInvalid",
                    f"The tokenizer {self.tokenizer.name} has {len(tokenizer)} tokens, but "
                    f"{self.network.source.name} knows {known}. Use its own tokenizer.",
                )
            if self.slot.class_name.startswith("CLIP"):
                limit = min(limit, tokenizer.model_max_length)
        return TextEncoder(model, tokenizer, limit, self.picture_settings)


@dataclass(frozen=True)
class Components:
    family: Family
    pipeline: ModelSource | None
    vae: Network
    text: list[TextModel]
    max_tokens: int
    conditioning: str
    image_encoder: Network | None
    image_processor: Config | None

    @property
    def by_field(self) -> dict[str, Network]:
        """The parts that every model has, under the manifest's names."""
        texts = {numbered("textEncoder", at): each.network for at, each in enumerate(self.text)}
        return {"vae": self.vae, **texts}

    def load_text(self, dtype: torch.dtype, device: torch.device) -> list[TextEncoder]:
        return [each.load(self.max_tokens, dtype, device) for each in self.text]


def locate_components(spec: EncoderSpec, hub: Hub) -> Components:
    finder = _Finder(spec, hub)
    pipeline = finder.pipeline
    index = read_index(pipeline) if pipeline else {}
    kind = _family(spec, index)
    vae = Network(kind.vae_class, finder.require("vae", "vae"), kind.vae_settings)
    family = kind(index, vae.config)
    text = [finder.text_model(at, slot, family) for at, slot in enumerate(family.text_slots)]
    if len(text) < 2 and spec.text_encoder_2:
        message = f"{family.name} has one text encoder, so remove model.textEncoder2."
        raise BadInput("ModelInvalid", message)
    for each in text:
        if not each.network.source.is_file:
            require_unquantised(each.network.source)
    most = max(_USUAL_TOKENS, family.max_tokens)
    if (spec.max_tokens or 0) > most:
        message = f"model.maxTokens is {spec.max_tokens}, but {family.name} takes at most {most}."
        raise BadInput("ModelInvalid", message)
    conditioning = _conditioning(spec, family, pipeline)
    takes_channels = conditioning != "none" and not family.keeps_first_frame
    vision = finder.find("imageEncoder", "image_encoder") if takes_channels else None
    processor = finder.find(None, "image_processor") if vision else None
    return Components(
        family=family,
        pipeline=pipeline,
        vae=vae,
        text=text,
        max_tokens=spec.max_tokens or family.max_tokens,
        conditioning=conditioning,
        image_encoder=Network(_vision_class(vision), vision) if vision else None,
        image_processor=processor.json(_PICTURE_SETTINGS) if processor else None,
    )


def index_file(source: ModelSource) -> str | None:
    """Its name, if this is a pipeline."""
    return None if source.is_file else next(filter(source.has, INDEX_FILES), None)


def read_index(pipeline: ModelSource) -> Config:
    return pipeline.json(index_file(pipeline) or INDEX_FILES[0])


def folder_of(source: ModelSource, component: str) -> str | None:
    """Where a folder keeps a component, if it does. A modular pipeline's index may say that it is
    in another's folder, as a tokenizer is beside its text encoder."""
    if source.is_file:
        return None
    if source.has(component):
        return component
    match read_index(source).get(component) if index_file(source) else None:
        case [_, _, {"subfolder": str(folder)}] if folder and source.has(folder):
            return folder
    return None


def numbered(field: str, at: int) -> str:
    """textEncoder, textEncoder2 and so on."""
    return f"{field}{at + 1}" if at else field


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


class _Finder:
    """A part is where its field says, or else in the pipeline."""

    def __init__(self, spec: EncoderSpec, hub: Hub) -> None:
        self._named, self._hub = spec.to_dict(), hub
        self.pipeline = hub.locate(with_revision(spec.path, spec.revision)) if spec.path else None
        if self.pipeline and not index_file(self.pipeline):
            raise self.pipeline.repository.lacks(
                f"{spec.path} is not a diffusers pipeline: it has no {INDEX_FILES[0]}. To name "
                "parts, set model.family, model.vae and model.textEncoder in place of model.path.",
            )

    def find(self, field: str | None, folder: str) -> ModelSource | None:
        name = self._named.get(field or "")
        source = self._hub.locate(name) if name else self.pipeline
        if source and (inside := folder_of(source, folder)):
            return source.part(inside)
        return source if name else None

    def require(self, field: str, folder: str) -> ModelSource:
        if source := self.find(field, folder):
            return source
        message = f"The model has no {folder}: set model.{field}."
        if self.pipeline:
            raise self.pipeline.repository.lacks(message)
        raise BadInput("ModelIncomplete", message)

    def text_model(self, at: int, slot: TextSlot, family: Family) -> TextModel:
        field, tokenizer_field = numbered("textEncoder", at), numbered("tokenizer", at)
        network = Network(slot.class_name, self.require(field, slot.folder))
        tokenizer = None
        if slot.tokenizer:
            own = self.find(field, slot.tokenizer) if tokenizer_field not in self._named else None
            has_own = own is not None and _holds_tokenizer(own)
            tokenizer = own if has_own else self.require(tokenizer_field, slot.tokenizer)
        settings: Config = {}
        if slot.processor:
            places = [self.find(each, slot.processor) for each in (tokenizer_field, field, None)]
            holding = (p for p in places if p and not p.is_file and p.has(_PICTURE_SETTINGS))
            settings = next(
                (place.json(_PICTURE_SETTINGS) for place in holding), family.processor_settings
            )
        return TextModel(slot, network, tokenizer, settings)


def _family(spec: EncoderSpec, index: Config) -> type[Family]:
    families, name = all_families(), index.get("_class_name", "")
    known = f"Stoker's families are {', '.join(families)}."
    if spec.family and spec.family not in families:
        raise BadInput("ModelInvalid", f"model.family is {spec.family}. {known}")
    found = family_of(name)
    if found and spec.family and found.name != spec.family:
        message = f"{spec.path} is of the family {found.name}, but model.family says {spec.family}."
        raise BadInput("ModelInvalid", message)
    if family := found or families.get(spec.family or ""):
        return family
    raise BadInput("ModelInvalid", f"{spec.path} is a {name}, which no family covers. {known}")


def _conditioning(spec: EncoderSpec, family: Family, pipeline: ModelSource | None) -> str:
    takes = ["none", "firstFrame", "firstAndLastFrame"]
    if not family.is_video or family.keeps_first_frame:
        takes = takes[: 1 + family.is_video]
    if spec.conditioning and spec.conditioning not in takes:
        raise BadInput(
            "ModelInvalid",
            f"model.conditioning is {spec.conditioning}, but this {family.name} model takes only "
            f"{' or '.join(takes)}.",
        )
    if spec.conditioning or not pipeline or not family.is_video:
        return spec.conditioning or "none"
    if family.keeps_first_frame:  # one denoiser serves with and without, so only the class tells
        return "firstFrame" if "ImageToVideo" in family.index["_class_name"] else "none"
    folders = [family.denoiser_folder, *(each[0] for each in family.expert_folders.values())]
    found = next((each for each in folders if pipeline.has(f"{each}/config.json")), None)
    return family.conditioning_of(pipeline.part(found).json()) if found else "none"


def _holds_tokenizer(source: ModelSource) -> bool:
    files = ("tokenizer.json", "tokenizer_config.json", "spiece.model", "vocab.json")
    return not source.is_file and any(map(source.has, files))


def _vision_class(source: ModelSource) -> str:
    return "CLIPVisionModelWithProjection" if source.is_file else "CLIPVisionModel"
