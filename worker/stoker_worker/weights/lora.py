"""LoRA adapters, through peft, and the matrices that the file of a LoRA or a LoKr holds."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stoker_api.lora import Lora
from stoker_api.protocol import BadInput
from stoker_worker.weights import Tensors

# A LoRA's down and up matrix, or a LoKr's matrices by their names in a file.
Matrices = tuple[torch.Tensor, torch.Tensor] | Tensors
LoraLayers = Mapping[str, Matrices]  # by layer


def add_lora(model: nn.Module, lora: Lora, default_targets: str | Sequence[str]) -> Any:
    """Freeze the model, give it fp32 adapters in place, and return peft's config for them."""
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or lora.rank,
        lora_dropout=lora.dropout,
        target_modules=targets_of(model, lora, default_targets),
    )
    model.requires_grad_(False)
    try:
        inject_adapter_in_model(config, model)
    except ValueError as error:
        raise not_adaptable(model, str(error).partition("(")[0][:200]) from error
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return config


def targets_of(model: nn.Module, lora: Lora, default: str | Sequence[str]) -> str | list[str]:
    """As peft takes them: a pattern, or the ends of names."""
    layers = [name for name, _ in model.named_modules()]
    for target in lora.target_modules or []:
        # peft is content when any one matches, so a mistyped name would go unnoticed.
        if not any(f".{layer}".endswith(f".{target}") for layer in layers):
            raise _bad_target(model, f"{target}, but no layer's name ends so")
    targets = lora.target_modules or default
    return targets if isinstance(targets, str) else list(targets)


def not_adaptable(model: nn.Module, detail: str) -> BadInput:
    return _bad_target(
        model, f"something that is neither a linear layer nor a convolution ({detail})"
    )


def _bad_target(model: nn.Module, what: str) -> BadInput:
    choices = ", ".join(linear_layer_names(model))
    message = f"lora.targetModules names {what}. The model's linear layers are: {choices}."
    return BadInput("LoraInvalid", message)


def linear_layer_names(model: nn.Module) -> list[str]:
    """The ends of the linear layers' names: `to_out.0`, since `0` would match whole blocks."""
    linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return sorted({re.sub(r"^.*\.(?=\D)", "", name) for name in linear})


def adapter_weights(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Trained parameters under the names that LoRA files use: `<layer>.lora_A.weight`."""
    return {name.replace(".default", ""): tensor for name, tensor in weights.items()}


def lora_tensors(prefix: str, layers: LoraLayers) -> Tensors:
    tensors: Tensors = {}
    for layer, matrices in layers.items():
        if isinstance(matrices, tuple):
            matrices = dict(zip(["lora_A.weight", "lora_B.weight"], matrices, strict=True))
        tensors |= {f"{prefix}{layer}.{name}": matrix for name, matrix in matrices.items()}
    return tensors


def with_halves_swapped(matrices: Matrices) -> Matrices:
    """For a layer whose two halves of outputs come in the other order."""
    if isinstance(matrices, tuple):
        down, up = matrices
        return down, up.roll(len(up) // 2, dims=0)
    small = matrices["lokr_w1"]
    if len(small) % 2 == 0:
        return matrices | {"lokr_w1": small.roll(len(small) // 2, dims=0)}
    # The middle falls inside a copy of the larger matrix, so only the whole change can be turned.
    whole = torch.kron(small, larger_matrix(matrices))
    return {"lokr_w1": small.new_ones(1, 1), "lokr_w2": whole.roll(len(whole) // 2, dims=0)}


def larger_matrix(lokr: Tensors) -> torch.Tensor:
    return lokr["lokr_w2"] if "lokr_w2" in lokr else lokr["lokr_w2_a"] @ lokr["lokr_w2_b"]
