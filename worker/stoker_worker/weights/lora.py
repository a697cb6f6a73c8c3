"""LoRA adapters, through peft."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stoker_api.lora import Lora
from stoker_api.protocol import BadInput

LoraLayers = dict[str, tuple[torch.Tensor, torch.Tensor]]  # the down and the up matrix, by layer


def add_lora(model: nn.Module, lora: Lora, default_targets: str | Sequence[str]) -> Any:
    """Freeze the model, give it fp32 adapters in place, and return peft's config for them."""
    from peft import LoraConfig, inject_adapter_in_model

    layers = [name for name, _ in model.named_modules()]
    choices = f"The model's linear layers are: {', '.join(linear_layer_names(model))}."
    for target in lora.target_modules or []:
        # peft is content when any one matches, so a mistyped name would go unnoticed.
        if not any(f".{layer}".endswith(f".{target}") for layer in layers):
            raise BadInput(
                "LoraInvalid",
                f"lora.targetModules names {target}, but no layer's name ends so. {choices}",
            )
    targets = lora.target_modules or default_targets
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or lora.rank,
        lora_dropout=lora.dropout,
        target_modules=targets if isinstance(targets, str) else list(targets),
    )
    model.requires_grad_(False)
    try:
        inject_adapter_in_model(config, model)
    except ValueError as error:
        raise BadInput(
            "LoraInvalid",
            "lora.targetModules names something that is neither a linear layer nor a convolution "
            f"({str(error).partition('(')[0][:200]}). {choices}",
        ) from error
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return config


def linear_layer_names(model: nn.Module) -> list[str]:
    """The ends of the linear layers' names: `to_out.0`, since `0` would match whole blocks."""
    linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return sorted({re.sub(r"^.*\.(?=\D)", "", name) for name in linear})


def adapter_weights(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Trained parameters under the names that LoRA files use: `<layer>.lora_A.weight`."""
    return {name.replace(".default", ""): tensor for name, tensor in weights.items()}


def lora_tensors(prefix: str, layers: LoraLayers) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}{layer}.lora_{side}.weight": matrix
        for layer, matrices in layers.items()
        for side, matrix in zip("AB", matrices, strict=True)
    }
