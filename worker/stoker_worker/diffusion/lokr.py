"""LoKr adapters, which change a weight by the Kronecker product of two matrices.

The small one is `lokr_w1`. The larger one is `lokr_w2`, or `lokr_w2_a @ lokr_w2_b` if the rank is
below half its size. The shapes and the first values are peft's.
"""

from collections.abc import Mapping
from typing import Any

from peft import LoKrConfig
from peft.tuners.lokr import layer as peft_lokr
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from torch import Tensor, nn
from torch.nn import functional

from stoker_api.diffusion import DiffusionLora
from stoker_worker.families import Family
from stoker_worker.weights import Tensors
from stoker_worker.weights.lora import larger_matrix, not_adaptable, targets_of

ADAPTER = "default"
_AS_SQUARE_AS_POSSIBLE = -1  # as a factor


class _Lokr(peft_lokr.LoKrLayer):
    input_dropout = 0.0

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = self.base_layer(x, *args, **kwargs)
        x = functional.dropout(x, self.input_dropout, self.training)
        return result + self._get_delta_activations(ADAPTER, x).to(result.dtype)


class _Linear(_Lokr, peft_lokr.Linear):
    def _get_delta_activations(
        self, adapter_name: str, input: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        """peft builds the whole product, which costs as much time and memory as training the layer
        itself. Folding the input into a matrix, and multiplying it from both sides, is equal."""
        small = self.lokr_w1[adapter_name] * self.scaling[adapter_name]
        is_whole = adapter_name in self.lokr_w2
        folded = input.unflatten(-1, (small.shape[1], -1))
        folded = functional.linear(
            folded, (self.lokr_w2 if is_whole else self.lokr_w2_b)[adapter_name]
        )
        folded = functional.linear(folded.mT, small).mT
        if not is_whole:
            folded = functional.linear(folded, self.lokr_w2_a[adapter_name])
        return folded.flatten(-2)


class _Conv2d(_Lokr, peft_lokr.Conv2d):
    pass


def add_lokr(model: nn.Module, lora: DiffusionLora, family: Family) -> LoKrConfig:
    """A new one, which changes nothing yet. Returns the config that reads its exports."""
    chosen = LoKrConfig(target_modules=targets_of(model, lora, family.lora_targets))
    names = [name for name in _own_modules(model) if check_target_module_exists(chosen, name)]
    if others := sorted(set(names) - adaptable_layers(model).keys()):
        raise not_adaptable(model, others[0])
    config = _config(dict.fromkeys(names, lora.rank), lora.factor or _AS_SQUARE_AS_POSSIBLE)
    for name in names:
        _wrap(model, name, config, (lora.alpha or lora.rank) / lora.rank, lora.dropout)
    return config


def add_trained_lokr(model: nn.Module, layers: Mapping[str, Tensors]) -> LoKrConfig:
    """As `add_lokr`, from each layer's matrices. Raises ValueError if they do not fit."""
    ranks = {
        name: len(each["lokr_w2_b"]) if "lokr_w2_b" in each else max(each["lokr_w2"].shape)
        for name, each in layers.items()
    }
    config = _config(ranks, _factor_of(model, layers))
    for name, matrices in layers.items():
        for part, parameter in _parameters_of(_wrap(model, name, config, 1.0, 0.0)).items():
            given = larger_matrix(matrices) if part == "lokr_w2" else matrices[part]
            if given.shape[0] != parameter.shape[0] or given.numel() != parameter.numel():
                raise ValueError(f"{name}.{part} has the shape {list(given.shape)}")
            parameter.data.copy_(given.reshape(parameter.shape))
    return config


def adaptable_layers(model: nn.Module) -> dict[str, nn.Module]:
    modules = _own_modules(model).items()
    return {name: each for name, each in modules if isinstance(each, nn.Linear | nn.Conv2d)}


def _own_modules(model: nn.Module) -> dict[str, nn.Module]:
    """As they were before any helper LoRA was added."""
    modules, inner = {}, set()
    for name, module in model.named_modules():
        if module in inner:
            continue
        if isinstance(module, BaseTunerLayer):
            inner |= set(module.modules())
            module = module.get_base_layer()
        modules[name] = module
    return modules


def _config(ranks: dict[str, int], factor: int) -> LoKrConfig:
    """At a scale of 1."""
    usual = max(sorted(set(ranks.values())), key=list(ranks.values()).count)
    others = {f"^{name}": rank for name, rank in ranks.items() if rank != usual}
    return LoKrConfig(
        r=usual,
        alpha=usual,
        rank_pattern=others,
        alpha_pattern=others,
        decompose_factor=factor,
        init_weights="lycoris",
    )


def _wrap(model: nn.Module, name: str, config: LoKrConfig, scale: float, dropout: float) -> _Lokr:
    """peft's own way of adding adapters keeps to one kind in a model, and a helper is a LoRA."""
    layer: Any = model.get_submodule(name)
    own = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer
    rank = (config.rank_pattern or {}).get(f"^{name}", config.r)
    kind = _Linear if isinstance(own, nn.Linear) else _Conv2d
    wrapped = kind(layer, ADAPTER, config, r=rank, alpha=rank * scale)
    wrapped.input_dropout = dropout
    for parameter in _parameters_of(wrapped).values():
        parameter.data = parameter.data.float()
    model.set_submodule(name, wrapped)
    return wrapped


def _parameters_of(layer: _Lokr) -> dict[str, nn.Parameter]:
    parts = {part: getattr(layer, part) for part in layer.adapter_layer_names}
    return {part: each[ADAPTER] for part, each in parts.items() if ADAPTER in each}


def _factor_of(model: nn.Module, layers: Mapping[str, Tensors]) -> int:
    """The one that gives every small matrix its shape. A file does not record it."""
    own: dict[str, Any] = adaptable_layers(model)
    sizes = {
        pair
        for name, matrices in layers.items()
        for pair in zip(own[name].weight.shape, matrices["lokr_w1"].shape, strict=False)
    }
    for factor in [_AS_SQUARE_AS_POSSIBLE, *sorted({small for _, small in sizes})]:
        if all(peft_lokr.factorization(whole, factor)[0] == small for whole, small in sizes):
            return factor
    raise ValueError("no one factor gives the shapes of its matrices")
