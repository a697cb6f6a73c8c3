"""A denoiser's LoRA or LoKr: new or continued, beside any frozen helper, and exported for
diffusers and for ComfyUI."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from pathlib import Path
from typing import Any

import diffusers.loaders
from peft import LoKrConfig, LoraConfig
from peft.helpers import disable_input_dtype_casting
from peft.tuners.lokr import LoKrLayer
from peft.tuners.lora import LoraLayer
from safetensors.torch import load, save_file

from stoker_api.diffusion import DiffusionLora, DiffusionSpec
from stoker_api.protocol import BadInput
from stoker_worker.diffusion.denoisers import weights_of
from stoker_worker.diffusion.lokr import ADAPTER, adaptable_layers, add_lokr, add_trained_lokr
from stoker_worker.diffusion.lokr_file import is_lokr, lokr_layers
from stoker_worker.families import Family
from stoker_worker.storage import Store
from stoker_worker.weights import Tensors
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.loading import read_tensors
from stoker_worker.weights.location import ModelSource
from stoker_worker.weights.lora import LoraLayers, Matrices, adapter_weights, add_lora, lora_tensors

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
COMFYUI_FILE = "comfyui/lora.safetensors"  # apart, or diffusers would not know which file to load
_HELPER = "helper"
_TRAINED_NAME = re.compile(rf"\.lo(ra|kr)_\w+\.{ADAPTER}\b")
_TEXT_ENCODER_KEY = re.compile(
    r"lora_te|text_encoder|text_embedding_projection|connectors\.|te\d?[._]"
)
_PLAIN_KEY = re.compile(r"[._](A|B|up|down)(\.default(_\d+)?)?\.weight$|\.alpha$|\.lokr_")


class Adapters:
    def __init__(
        self, model: Any, expert: str, spec: DiffusionSpec, family: Family, hub: Hub
    ) -> None:
        assert spec.lora
        self._family, self._expert, self._hub = family, expert, hub
        self._needs_peft_files = not isinstance(model, diffusers.loaders.PeftAdapterMixin)
        self.start_digest = self.helper_digest = None
        start = self._file(spec.lora.start_from) if spec.lora.start_from else None
        wants_lokr = spec.lora.kind == "lokr" or bool(start and _holds_lokr(start))
        if start and not wants_lokr:
            _add_from_file(model, start, family, ADAPTER)
        elif not wants_lokr:
            add_lora(model, spec.lora, family.lora_targets)
        if spec.helper_lora:
            helper = self._file(spec.helper_lora)
            _add_from_file(model, helper, family, _HELPER)
            self.helper_digest = self._record(helper, _HELPER)
        # Last, since it wraps the helper's layers.
        self._lokr = _add_lokr(model, spec.lora, start, family) if wants_lokr else None
        if start:
            self.start_digest = self._record(start, ADAPTER)
        layers = {
            name: each
            for name, each in model.named_modules()
            if isinstance(each, LoraLayer | LoKrLayer)
        }
        self._scales = {k: v.scaling[ADAPTER] for k, v in layers.items() if ADAPTER in v.scaling}
        self._helped = [layer for layer in layers.values() if _HELPER in layer.scaling]
        for layer in layers.values():
            layer.set_adapter([name for name in (ADAPTER, _HELPER) if name in layer.scaling])
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(bool(_TRAINED_NAME.search(name)))
        self._idle = {
            name: parameter.detach().clone()
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and re.match(family.idle_weights, name)
        }
        if all(re.match(family.idle_weights, layer) for layer in self._scales):
            raise BadInput(
                "LoraInvalid",
                f"The LoRA has only layers that {family.name} does not train, such as "
                f"{next(iter(self._scales))}. Change lora.targetModules or lora.startFrom.",
            )
        if not spec.lora.start_from:  # a new LoRA would add nothing to these layers
            self._idle = {}
            self._scales = {
                k: v for k, v in self._scales.items() if not re.match(family.idle_weights, k)
            }
        # Never closed: peft would copy each input to fp32, and autocast would copy it back.
        self._uncast = ExitStack()
        self._uncast.enter_context(disable_input_dtype_casting(model))

    @contextmanager
    def without_helper(self) -> Iterator[None]:
        scales = [layer.scaling[_HELPER] for layer in self._helped]
        try:
            for layer in self._helped:
                layer.scaling[_HELPER] = 0.0
            yield
        finally:
            for layer, scale in zip(self._helped, scales, strict=True):
                layer.scaling[_HELPER] = scale

    def export(self, trained: Tensors, folder: Path) -> None:
        """With alpha / rank folded in, so that no reader can get the strength wrong."""
        weights = adapter_weights(self._idle | weights_of(self._expert, trained))
        folder = folder / self._expert
        layers = {layer: self._matrices(layer, weights) for layer in self._scales}
        plain = lora_tensors("", layers)
        _save(plain, folder / DIFFUSERS_FILE, f"{self._family.denoiser_folder}.")
        _save(self._family.comfy_lora(layers), folder / COMFYUI_FILE)
        # PixArt's pipelines have no load_lora_weights, and most pipelines' refuses a LoKr.
        if self._needs_peft_files or self._lokr:
            config = copy(self._lokr) if self._lokr else _lora_config(layers)
            config.target_modules = list(layers)  # a set would be saved in another order each time
            config.save_pretrained(str(folder / "peft"))
            _save(plain, folder / "peft/adapter_model.safetensors", "base_model.model.")

    def read_export(self, folder: Store) -> Tensors:
        """What `export` was given: under a checkpoint's names, with the scale taken out again."""
        key = posixpath.join(self._expert, DIFFUSERS_FILE)
        weights = {}
        for stored, tensor in (load(folder.read(key)) if folder.exists(key) else {}).items():
            name = stored.removeprefix(f"{self._family.denoiser_folder}.")
            if re.match(self._family.idle_weights, name):
                continue
            layer, _, matrix = name.removesuffix(".weight").rpartition(".")
            scale = self._scales.get(layer, 1) if matrix in ("lora_B", "lokr_w1") else 1
            own = name.replace(f".{matrix}", f".{matrix}.{ADAPTER}")
            weights[f"{self._expert}.{own}".removeprefix(".")] = tensor / scale
        return weights

    def _matrices(self, layer: str, weights: Tensors) -> Matrices:
        scale = self._scales[layer]
        if not self._lokr:
            return weights[f"{layer}.lora_A.weight"], weights[f"{layer}.lora_B.weight"] * scale
        keys = {part: f"{layer}.{part}" for part in LoKrLayer.adapter_layer_names}
        matrices = {part: weights[key] for part, key in keys.items() if key in weights}
        return matrices | {"lokr_w1": matrices["lokr_w1"] * scale}

    def _file(self, location: str) -> ModelSource:
        return _lora_file(self._hub.locate(location), self._expert)

    def _record(self, file: ModelSource, adapter: str) -> str:
        """Tell the user what of the file is not used, and return its digest."""
        if left_out := _left_out(file):
            self._hub.note(f"{adapter} lora", f"Of the LoRA {file.name}, {' and '.join(left_out)}.")
        return file.weights_digest()


def check_lokr(model: Any, expert: str, lora: DiffusionLora, family: Family, hub: Hub) -> None:
    """Refuse a LoKr that does not fit `model`, which needs no weights and is changed."""
    start = _lora_file(hub.locate(lora.start_from), expert) if lora.start_from else None
    _add_lokr(model, lora, start, family)


def _add_lokr(
    model: Any, lora: DiffusionLora, start: ModelSource | None, family: Family
) -> LoKrConfig:
    if not start:
        return add_lokr(model, lora, family)
    tensors = read_tensors(start.fetch_weights())
    if not is_lokr(tensors):
        message = f"lora.kind is lokr, but {start.name} is no LoKr. Remove lora.kind or startFrom."
        raise BadInput("LoraInvalid", message)
    tensors = {key: each for key, each in tensors.items() if not _TEXT_ENCODER_KEY.match(key)}
    try:
        return add_trained_lokr(model, lokr_layers(tensors, adaptable_layers(model), family))
    except (ValueError, RuntimeError) as error:
        raise BadInput(
            "LoraInvalid",
            f"{start.name} is not a plain LoKr of this {family.name} model: {error}. Choose "
            "another lora.startFrom, or remove it to start a new one.",
        ) from error


def _holds_lokr(source: ModelSource) -> bool:
    return is_lokr(read_tensors(source.fetch_weights()))


def _lora_config(layers: LoraLayers) -> LoraConfig:
    ranks = {layer: len(down) for layer, (down, _) in layers.items()}
    return LoraConfig(rank_pattern=ranks, alpha_pattern=ranks)


def _save(tensors: Tensors, file: Path, prefix: str = "") -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    named = {prefix + name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(named, file, metadata={"format": "pt"})


def _lora_file(source: ModelSource, expert: str) -> ModelSource:
    if source.is_file:
        return source
    if expert and source.has(expert):
        source = source.part(expert)
    names = [each for each in source.repository.files_in(source.path) if each.endswith("tensors")]
    return source.part(names[0] if len(names) == 1 else DIFFUSERS_FILE)


def _add_from_file(model: Any, source: ModelSource, family: Family, adapter: str) -> None:
    file, prefix = source.fetch_weights(), family.denoiser_folder
    # This also names damage and pickled code better than diffusers does.
    if is_lokr(read_tensors(file)):
        raise _not_a_lora(source, family, "it is a LoKr, which only lora.startFrom takes")
    if not isinstance(model, diffusers.loaders.PeftAdapterMixin):
        mixed = type(model), diffusers.loaders.PeftAdapterMixin
        model.__class__ = type(type(model).__name__, mixed, {})
    model.requires_grad_(False)
    options = {"return_alphas": True, "return_lora_metadata": True, "unet_config": model.config}
    try:
        loader = getattr(diffusers.loaders, family.lora_loader)
        tensors, *alphas, metadata = loader.lora_state_dict(str(file), **options)
        model.load_lora_adapter(
            tensors,
            prefix=prefix,
            network_alphas=alphas[0] if alphas else None,
            metadata=metadata,
            adapter_name=adapter,
        )
    except (ValueError, KeyError, RuntimeError) as error:
        raise _not_a_lora(source, family, " ".join(str(error).split())[:300]) from error
    loaded = [each for name, each in model.named_parameters() if f".{adapter}." in name]
    given = [name for name in tensors if name.startswith(f"{prefix}.")]
    layers = sum(
        isinstance(each, LoraLayer) and adapter in each.scaling for each in model.modules()
    )
    if not given or not len(given) == len(loaded) == 2 * layers:
        cause = f"{2 * layers} of its {len(given) or len(tensors)} tensors fit"
        raise _not_a_lora(source, family, cause)
    for parameter in loaded:
        parameter.data = parameter.data.float()


def _left_out(source: ModelSource) -> list[str]:
    """By the file's own names, since diffusers' readers drop what they do not know."""
    keys = list(read_tensors(source.fetch_weights()))
    of_denoiser = [key for key in keys if not _TEXT_ENCODER_KEY.match(key)]
    parts = []
    if len(of_denoiser) < len(keys):
        parts.append("the text encoder's part is left out, since captions are cached")
    if others := [key for key in of_denoiser if not _PLAIN_KEY.search(key)]:
        parts.append(f"{len(others)} tensors that no plain LoRA has are left out ({others[0]})")
    return parts


def _not_a_lora(source: ModelSource, family: Family, cause: str) -> BadInput:
    message = f"{source.name} is not a plain LoRA of this {family.name} model: {cause}."
    return BadInput("LoraInvalid", message)
