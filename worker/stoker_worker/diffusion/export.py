"""Trained denoisers, saved with their encoders as a pipeline that plain diffusers loads."""

import inspect
import json
import re
import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch

from stoker_worker.diffusion.components import INDEX_FILES, TextModel, index_file
from stoker_worker.diffusion.denoisers import weights_of
from stoker_worker.diffusion.given_frames import image_processor
from stoker_worker.diffusion.starting_model import StartingModel
from stoker_worker.weights import Config, Tensors, language_models
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.loading import load_tensors, load_tokenizer
from stoker_worker.weights.location import ModelSource
from stoker_worker.weights.network import Network

_CPU = torch.device("cpu")
_LEFT_OUT = ("safety_checker", "feature_extractor")
_FINAL_NORM = "language_model.norm.weight"
_PLAIN_WEIGHTS = re.compile(r"(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors")
_SETTINGS = re.compile(r"[^.]+\.(json|model|txt|spm|jinja|safetensors\.index\.json)")


class PipelineExport:
    """Writes each component into a folder of its own, and then the index that names them."""

    def __init__(self, base: StartingModel, hub: Hub, dtype: torch.dtype, folder: Path) -> None:
        """`dtype` is for frozen parts that cannot be copied as they are."""
        self._base, self._hub, self._dtype, self._folder = base, hub, dtype, folder
        self._components = base.encoder.components
        self._written: dict[str, Any] = {}

    def write(self, weights: Tensors, scheduler: Any, conditioning: str) -> None:
        self._save("scheduler", scheduler)
        self._write_denoisers(weights)
        self._write_encoders()
        entries = self._base.family.pipeline_entries(self._base.config, conditioning)
        stock = getattr(diffusers, entries["_class_name"])
        head = {"_class_name": stock.__name__, "_diffusers_version": diffusers.__version__}
        if issubclass(stock, diffusers.ModularPipeline):
            self._write_json(INDEX_FILES[1], {**head, **self._modular_index(stock, entries)})
        else:
            self._write_json(INDEX_FILES[0], {**head, **self._index(stock, entries)})

    def _write_denoisers(self, weights: Tensors) -> None:
        base = self._base
        for name, source in base.denoisers.items():
            folder = base.family.expert_folders[name][0] if name else base.family.denoiser_folder
            if name in base.trained:
                model = source.build_empty(source.config)
                buffers = {
                    key: each for key, each in model.state_dict().items() if not each.is_meta
                }
                fixed = buffers | source.idle_weights(model)
                load_tensors(model, fixed | weights_of(name, weights), base.name)
                self._save(folder, model)
            elif source.weights and (source.file or not self._copy(folder, source.weights)):
                self._save(folder, source.load(self._dtype, self._hub))

    def _write_encoders(self) -> None:
        components = self._components
        self._write_network("vae", components.vae, torch.float32)
        for text in components.text:
            if text.slot.class_name not in language_models.MODEL_TYPES:
                self._write_network(text.slot.folder, text.network, self._dtype)
            elif not self._copy(text.slot.folder, text.network.source):
                self._save(text.slot.folder, self._language_model(text))
            self._write_tokenizer(text)
        if vision := components.image_encoder:
            self._write_network("image_encoder", vision, self._dtype)
            self._save("image_processor", image_processor(vision, components.image_processor))

    def _write_tokenizer(self, text: TextModel) -> None:
        """Also inside a processor, for a pipeline that has one."""
        slot, pipeline = text.slot, self._components.pipeline
        if not (slot.tokenizer and text.tokenizer):
            return
        settings = {**self._base.family.processor_settings, **text.picture_settings}
        processor = slot.processor or slot.tokenizer
        for folder in dict.fromkeys([slot.tokenizer, processor]):
            is_own = pipeline and folder != slot.tokenizer and pipeline.has(folder)
            if self._copy(folder, pipeline.part(folder) if pipeline and is_own else text.tokenizer):
                continue
            self._save(folder, load_tokenizer(text.tokenizer))
            if settings and folder == processor:
                self._write_json(f"{folder}/preprocessor_config.json", settings)
                self._written[folder] = ["transformers", settings["processor_class"]]

    def _language_model(self, text: TextModel) -> Any:
        """A file may end at the deepest layer that is read. transformers puts its last hidden state
        through the final norm, so such a model needs a further layer to give the same numbers."""
        tensors, layers = text.network.tensors(), text.config["num_hidden_layers"]
        is_whole = language_models.layers_in(tensors) >= layers and _FINAL_NORM in tensors
        depth = None if is_whole else text.depth
        sees = "vision_config" in text.network.config
        sees &= "vision" in map(language_models.section_of, tensors)
        model = text.network.load(self._dtype, _CPU, depth=depth, sees_pictures=sees)
        if depth is not None:
            if depth == text.slot.depth:  # or else the pipeline counts back from the last layer
                layers = depth + 1
            self._hub.note(
                "text encoder",
                f"{text.network.source.name} lacks its last layers. The export's copy encodes "
                "prompts as in training, but cannot write text, as prompt upsampling needs.",
            )
        return language_models.filled_out(model, layers)

    def _index(self, stock: Any, entries: Config) -> Config:
        family, pipeline = self._base.family, self._components.pipeline
        index = {**self._source_index, **entries, "requires_safety_checker": False}
        taken = inspect.signature(stock).parameters
        denoisers = [each[0] for each in family.expert_folders.values()]
        for name in taken.keys() - {*self._written, *denoisers, *_LEFT_OUT}:
            if pipeline and _is_component(index.get(name)) and pipeline.has(name):
                self._copy(name, pipeline.part(name), as_it_is=True)  # such as a vocoder
        kept = {k: v for k, v in index.items() if k in taken and not _is_component(v)}
        absent = {
            name: [None, None]
            for name, each in taken.items()
            if each.default is each.empty or _is_component(index.get(name))
        }
        return absent | kept | self._written

    def _modular_index(self, stock: Any, entries: Config) -> Config:
        """Each entry says which repository its component comes from. Ours name none: diffusers
        then reads the folder that the index is in, and has no original to fall back on.

        A component that the pipeline takes from elsewhere, such as a prompt upsampler, stays there.
        """
        pipeline, index = self._components.pipeline, self._source_index
        for name in sorted(index.keys() - self._written.keys()):
            if pipeline and _is_component(index[name]) and pipeline.has(name):
                self._copy(name, pipeline.part(name), as_it_is=True)
        nowhere = {"pretrained_model_name_or_path": None, "revision": None, "variant": None}
        own = {
            name: [*kind, {**nowhere, "subfolder": name, "type_hint": kind}]
            for name, kind in self._written.items()
        }
        kept = {name: each for name, each in index.items() if not name.startswith("_")}
        return {**kept, **entries, **own, "_blocks_class_name": stock.default_blocks_name}

    def _write_json(self, name: str, document: Config) -> None:
        (self._folder / name).write_text(json.dumps(document, indent=2, sort_keys=True) + "\n")

    @property
    def _source_index(self) -> Config:
        pipeline = self._components.pipeline
        return pipeline.json(name) if pipeline and (name := index_file(pipeline)) else {}

    def _write_network(self, folder: str, network: Network, dtype: torch.dtype) -> None:
        if not self._copy(folder, network.source):
            self._save(folder, network.load(dtype, _CPU))

    def _save(self, folder: str, component: Any) -> None:
        component.save_pretrained(self._folder / folder)
        kind = type(component)
        self._written[folder] = [kind.__module__.partition(".")[0], kind.__name__]

    def _copy(self, folder: str, source: ModelSource, as_it_is: bool = False) -> bool:
        """False unless it is the pipeline's own, with any weights as plain safetensors."""
        pipeline, entry = self._components.pipeline, self._source_index.get(folder)
        kind = entry and _class_in(entry)
        if not (pipeline and kind and kind[0] and pipeline.has(folder)):
            return False
        if source.location != pipeline.part(folder).location:
            return False
        weights = source.fetch_weight_files() if source.has("config.json") else []
        if not as_it_is and not all(_PLAIN_WEIGHTS.fullmatch(file.name) for file in weights):
            return False
        local = source.fetch_weights() if weights else source.fetch_settings()
        settings = [file for file in local.iterdir() if _SETTINGS.fullmatch(file.name)]
        (self._folder / folder).mkdir()
        for file in [*settings, *weights]:
            shutil.copyfile(file, self._folder / folder / file.name)
        self._written[folder] = kind
        return True


def _is_component(entry: Any) -> bool:
    """An index lists a component as its library and class. Other lists are options."""
    return isinstance(entry, list) and bool(entry) and isinstance(entry[0], str | None)


def _class_in(entry: list[Any]) -> list[Any]:
    """Its library and name. A modular index has them first only if the component was loaded."""
    return entry[:2] if entry[0] or len(entry) < 3 else entry[2].get("type_hint")
