"""Applies the scales of fp8 weights, as ComfyUI stores them, and refuses other quantisations.

A layer's true weight is its stored one times one number: `<layer>.weight_scale`, or in older files
`<layer>.scale_weight`.
"""

import json
from typing import NamedTuple

import torch

from stoker_api.protocol import BadInput
from stoker_worker.weights import Tensors

_SCALES = ("weight_scale", "scale_weight")
_LAYER_FORMAT = "comfy_quant"  # JSON, as bytes
# These serve only arithmetic in fp8, or mark a file's layout.
_NOT_WEIGHTS = ("input_scale", "scale_input", "scaled_fp8", _LAYER_FORMAT)
_FP8_FORMATS = ("float8_e4m3fn", "float8_e5m2")
# By the last part of a tensor's name.
_OTHER_SCHEMES = {
    "bitsandbytes__nf4": "bitsandbytes NF4",
    "bitsandbytes__fp4": "bitsandbytes FP4",
    "SCB": "bitsandbytes int8",
    "qweight": "GPTQ, AWQ or SVDQuant",
    "_data": "Quanto",
    "weight_scale_2": "NVFP4",
    "pre_quant_scale": "smoothed inputs",
    "weight_scale_inv": "fp8 in blocks",
}


class Stored(NamedTuple):
    """A network's weights as its file holds them, and the scales of those that have one."""

    weights: Tensors
    scales: Tensors

    def scaled(self, dtype: torch.dtype) -> Tensors:
        """Only the weights that have a scale are read, and made `dtype`."""
        return self.weights | {
            key: scaled(self.weights[key], scale, dtype) for key, scale in self.scales.items()
        }


def scaled(weight: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (weight.float() * scale.float().reshape(())).to(dtype)


def separate_scales(tensors: Tensors, name: str) -> Stored:
    if scheme := _other_scheme(tensors):
        raise refusal(name, scheme)
    stored = Stored({}, {})
    for key, tensor in tensors.items():
        layer, _, last = key.rpartition(".")
        if last in _SCALES and f"{layer}.weight" in tensors:
            stored.scales[f"{layer}.weight"] = tensor
        elif last not in _NOT_WEIGHTS:
            stored.weights[key] = tensor
    return stored


def refusal(name: str, scheme: str) -> BadInput:
    return BadInput(
        "ModelInvalid",
        f"{name} is quantised with {scheme}, which Stoker cannot read. Use the model's fp32, bf16 "
        "or fp16 weights, or a single file in fp8.",
    )


def _other_scheme(tensors: Tensors) -> str | None:
    """Its name, from the most telling sign."""
    by_last_part = [(key.rpartition(".")[2], key, tensor) for key, tensor in tensors.items()]
    for last, _, tensor in by_last_part:
        if last == _LAYER_FORMAT and (found := _format_in(tensor)) not in _FP8_FORMATS:
            return found
        if last in _OTHER_SCHEMES:
            return _OTHER_SCHEMES[last]
    for last, key, tensor in by_last_part:
        if last == "weight" and not tensor.is_floating_point():
            return f"{str(tensor.dtype).removeprefix('torch.')} weights ({key})"
        if last in _SCALES and tensor.numel() != 1:
            return f"several scales to a layer ({key})"
    return None


def _format_in(description: torch.Tensor) -> str:
    try:
        return str(json.loads(bytes(description.tolist()))["format"])
    except (ValueError, TypeError, KeyError):
        return f"a {_LAYER_FORMAT} format that has no name"
