"""A job's denoisers once they are loaded, with their adapters, as one module."""

from typing import Any

import torch
from torch import nn

from stoker_worker.diffusion.experts import SINGLE
from stoker_worker.families import Family
from stoker_worker.weights import Tensors


class Denoisers:
    def __init__(self, family: Family, by_name: dict[str, Any]) -> None:
        self._family, self.by_name = family, by_name
        # A checkpoint knows a lone denoiser's parameters by their own names.
        self.model: nn.Module = by_name[SINGLE] if SINGLE in by_name else _Experts(family, by_name)

    def blocks(self) -> list[nn.Module]:
        return blocks_of(self.model, self._family)

    def predict(
        self, expert: str, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        if "first_frame" in given:
            noisy = torch.cat([given["first_frame"], noisy[:, :, 1:]], dim=2)
        if expert == SINGLE:
            return self._family.predict(self.model, noisy, timesteps, given)
        return self.model(expert, noisy, timesteps, given)


class _Experts(nn.ModuleDict):
    """FSDP2 gathers the weights outside the blocks when the module that it sharded is called."""

    def __init__(self, family: Family, by_name: dict[str, Any]) -> None:
        super().__init__(by_name)
        self._family = family

    def forward(self, expert: str, *inputs: Any) -> torch.Tensor:
        return self._family.predict(self[expert], *inputs)


def blocks_of(model: nn.Module, family: Family) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in family.blocks]


def weights_of(expert: str, trained: Tensors) -> Tensors:
    """One denoiser's share of a checkpoint, under its own names."""
    prefix = expert and f"{expert}."
    return {k.removeprefix(prefix): v for k, v in trained.items() if k.startswith(prefix)}
