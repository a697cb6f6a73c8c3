"""Reads the LoKr files of Stoker, peft and LyCORIS, and those under ComfyUI's names."""

from collections.abc import Iterable

import torch

from stoker_worker.families import Family
from stoker_worker.weights import Tensors

_FORMS = [
    {*small, *larger}
    for small in (["lokr_w1"], ["lokr_w1_a", "lokr_w1_b"])
    for larger in (["lokr_w2"], ["lokr_w2_a", "lokr_w2_b"])
]


def is_lokr(keys: Iterable[str]) -> bool:
    return any(".lokr_" in key for key in keys)


def lokr_layers(tensors: Tensors, layers: Iterable[str], family: Family) -> dict[str, Tensors]:
    """The matrices of those of `layers` that the file adapts, at a scale of 1. Raises ValueError
    for a tensor that has no place."""
    by_key: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        key, _, part = name.rpartition(".")
        by_key.setdefault(key, {})[part] = tensor.float()
    found = {}
    for layer in layers:
        joined = layer.replace(".", "_")
        prefixes = ("", f"{family.denoiser_folder}.", "diffusion_model.", "base_model.model.")
        keys = [*(prefix + layer for prefix in prefixes), f"lycoris_{joined}"]
        if key := next((key for key in keys if key in by_key), ""):
            found[layer] = _unscaled(key, by_key.pop(key))
        elif (key := _comfy_key(layer, family)) in by_key:
            # Where ComfyUI's layer has its halves swapped, swapping again restores them.
            restored = family.comfy_lora({layer: _unscaled(key, by_key.pop(key))})
            found[layer] = {name.rpartition(".")[2]: each for name, each in restored.items()}
    if by_key or not found:
        raise ValueError(f"the model has no layer for {next(iter(by_key), 'any of its tensors')}")
    return found


def _comfy_key(layer: str, family: Family) -> str:
    named = family.comfy_lora({layer: {"lokr_w1": torch.empty(2, 2)}})
    return next(iter(named)).rpartition(".")[0]


def _unscaled(key: str, parts: Tensors) -> Tensors:
    """As LyCORIS and ComfyUI have it, alpha counts only if one of the matrices has a rank."""
    alpha = parts.pop("alpha", None)
    if parts.keys() not in _FORMS:
        raise ValueError(f"{key} has {', '.join(sorted(parts))}")
    down = parts.get("lokr_w2_b", parts.get("lokr_w1_b"))
    scale = 1.0 if alpha is None or down is None else alpha.item() / len(down)
    if "lokr_w1" not in parts:
        parts["lokr_w1"] = parts.pop("lokr_w1_a") @ parts.pop("lokr_w1_b")
    return parts | {"lokr_w1": parts["lokr_w1"] * scale}
