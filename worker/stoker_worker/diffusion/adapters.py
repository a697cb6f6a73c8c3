"""A denoiser's LoRA: new or continued, and exported for diffusers and for ComfyUI."""

import re
from pathlib import Path
from typing import Any

import diffusers.loaders
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file

from stoker_api.diffusion import DiffusionLora
from stoker_api.protocol import BadInput
from stoker_worker.families.family import Family
from stoker_worker.weights import Tensors
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.loading import read_tensors
from stoker_worker.weights.location import ModelSource
from stoker_worker.weights.lora import adapter_weights, add_lora

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
COMFYUI_FILE = "comfyui/lora.safetensors"  # apart, or diffusers would not know which file to load
_ADAPTER = "default"
_TEXT_ENCODER_KEY = re.compile(r"lora_te|text_encoder|te\d?[._]")
_PLAIN_KEY = re.compile(r"[._](A|B|up|down)(\.default(_\d+)?)?\.weight$|\.alpha$")


class Adapters:
    def __init__(self, model: Any, lora: DiffusionLora, family: Family, hub: Hub) -> None:
        self._family = family
        self._needs_peft_files = not isinstance(model, diffusers.loaders.PeftAdapterMixin)
        self.start_digest = None
        if lora.start_from:
            file = _lora_file(hub.locate(lora.start_from))
            self.start_digest = file.weights_digest()
            _continue(model, file, family)
            if left_out := _left_out(file):
                hub.note("startFrom", f"Of the LoRA {file.name}, {' and '.join(left_out)}.")
        else:
            add_lora(model, lora, family.lora_targets)
        layers = {name: each for name, each in model.named_modules() if isinstance(each, LoraLayer)}
        self._scales = {name: layer.scaling[_ADAPTER] for name, layer in layers.items()}
        for layer in layers.values():
            layer.cast_input_dtype_enabled = False  # it would copy to fp32, and autocast copy back

    def export(self, trained: Tensors, folder: Path) -> None:
        """With alpha / rank folded in, so that no reader can get the strength wrong."""
        weights = adapter_weights(trained)
        plain: Tensors = {}
        comfy: Tensors = {}
        for layer, scale in self._scales.items():
            down, up = weights[f"{layer}.lora_A.weight"], weights[f"{layer}.lora_B.weight"] * scale
            plain |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
            comfy |= self._family.comfy_lora(layer, down, up)
        _save(plain, folder / DIFFUSERS_FILE, f"{self._family.denoiser_folder}.")
        _save(comfy, folder / COMFYUI_FILE)
        if self._needs_peft_files:  # PixArt's pipelines have no load_lora_weights
            ranks = {layer: len(plain[f"{layer}.lora_A.weight"]) for layer in self._scales}
            config = LoraConfig(target_modules=list(ranks), rank_pattern=ranks, alpha_pattern=ranks)
            config.target_modules = list(ranks)  # a set would be saved in another order each time
            config.save_pretrained(str(folder / "peft"))
            _save(plain, folder / "peft/adapter_model.safetensors", "base_model.model.")


def _save(tensors: Tensors, file: Path, prefix: str = "") -> None:
    file.parent.mkdir(exist_ok=True)
    named = {prefix + name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(named, file, metadata={"format": "pt"})


def _lora_file(source: ModelSource) -> ModelSource:
    if source.is_file:
        return source
    names = [each for each in source.repository.files_in(source.path) if each.endswith("tensors")]
    return source.part(names[0] if len(names) == 1 else DIFFUSERS_FILE)


def _continue(model: Any, source: ModelSource, family: Family) -> None:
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
            adapter_name=_ADAPTER,
        )
    except (ValueError, KeyError, RuntimeError) as error:
        raise _not_a_lora(source, family, " ".join(str(error).split())[:300]) from error
    loaded = [each for name, each in model.named_parameters() if ".lora_" in name]
    given = [name for name in tensors if name.startswith(f"{prefix}.")]
    layers = sum(isinstance(module, LoraLayer) for module in model.modules())
    if not given or not len(given) == len(loaded) == 2 * layers:
        cause = f"{2 * layers} of its {len(given) or len(tensors)} tensors fit"
        raise _not_a_lora(source, family, cause)
    for parameter in loaded:
        parameter.data = parameter.data.float()
        parameter.requires_grad_(True)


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
