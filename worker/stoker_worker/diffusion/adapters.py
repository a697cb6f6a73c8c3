"""A denoiser's LoRA: new or continued, beside any frozen helper, and exported for diffusers and
for ComfyUI."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import diffusers.loaders
from peft import LoraConfig
from peft.helpers import disable_input_dtype_casting
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file

from stoker_api.diffusion import DiffusionSpec
from stoker_api.protocol import BadInput
from stoker_worker.diffusion.denoisers import weights_of
from stoker_worker.families import Family
from stoker_worker.weights import Tensors
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.loading import read_tensors
from stoker_worker.weights.location import ModelSource
from stoker_worker.weights.lora import adapter_weights, add_lora, lora_tensors

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
COMFYUI_FILE = "comfyui/lora.safetensors"  # apart, or diffusers would not know which file to load
_ADAPTER, _HELPER = "default", "helper"
_TEXT_ENCODER_KEY = re.compile(
    r"lora_te|text_encoder|text_embedding_projection|connectors\.|te\d?[._]"
)
_PLAIN_KEY = re.compile(r"[._](A|B|up|down)(\.default(_\d+)?)?\.weight$|\.alpha$")


class Adapters:
    def __init__(
        self, model: Any, expert: str, spec: DiffusionSpec, family: Family, hub: Hub
    ) -> None:
        assert spec.lora
        self._family, self._expert, self._hub = family, expert, hub
        self._needs_peft_files = not isinstance(model, diffusers.loaders.PeftAdapterMixin)
        self.start_digest = self.helper_digest = None
        if spec.lora.start_from:
            self.start_digest = self._load(model, spec.lora.start_from, _ADAPTER)
        else:
            add_lora(model, spec.lora, family.lora_targets)
        if spec.helper_lora:
            self.helper_digest = self._load(model, spec.helper_lora, _HELPER)
        layers = {name: each for name, each in model.named_modules() if isinstance(each, LoraLayer)}
        self._scales = {k: v.scaling[_ADAPTER] for k, v in layers.items() if _ADAPTER in v.scaling}
        self._helped = [layer for layer in layers.values() if _HELPER in layer.scaling]
        for layer in layers.values():
            layer.set_adapter([name for name in (_ADAPTER, _HELPER) if name in layer.scaling])
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(".lora_" in name and f".{_ADAPTER}." in name)
        self._idle = {
            name: parameter.detach().clone()
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and re.match(family.idle_weights, name)
        }
        if len(self._idle) == 2 * len(self._scales):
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
        layers = {
            layer: (weights[f"{layer}.lora_A.weight"], weights[f"{layer}.lora_B.weight"] * scale)
            for layer, scale in self._scales.items()
        }
        plain = lora_tensors("", layers)
        _save(plain, folder / DIFFUSERS_FILE, f"{self._family.denoiser_folder}.")
        _save(self._family.comfy_lora(layers), folder / COMFYUI_FILE)
        if self._needs_peft_files:  # PixArt's pipelines have no load_lora_weights
            ranks = {layer: len(plain[f"{layer}.lora_A.weight"]) for layer in self._scales}
            config = LoraConfig(target_modules=list(ranks), rank_pattern=ranks, alpha_pattern=ranks)
            config.target_modules = list(ranks)  # a set would be saved in another order each time
            config.save_pretrained(str(folder / "peft"))
            _save(plain, folder / "peft/adapter_model.safetensors", "base_model.model.")

    def _load(self, model: Any, location: str, adapter: str) -> str:
        """Returns the file's digest."""
        file = _lora_file(self._hub.locate(location), self._expert)
        _add_from_file(model, file, self._family, adapter)
        if left_out := _left_out(file):
            self._hub.note(f"{adapter} lora", f"Of the LoRA {file.name}, {' and '.join(left_out)}.")
        return file.weights_digest()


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
    read_tensors(file)  # names damage and pickled code better than diffusers does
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
