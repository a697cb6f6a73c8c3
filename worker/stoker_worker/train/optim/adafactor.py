"""Adafactor, whose state is a row and a column for each matrix."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from stoker_api.train import Training
from stoker_worker.distributed.group import Group
from stoker_worker.distributed.parallel import local, local_span
from stoker_worker.train.optim.base import Optimizer, gradient_of, weight_decay


class Adafactor(Optimizer):
    """As transformers' Trainer runs it: a given rate, no momentum, no scaling by the weights.

    The libraries' own fail on sharded parameters. This one gathers each gradient in turn, and keeps
    its small state whole on every rank.
    """

    def __init__(self, parameters: Mapping[str, Tensor], training: Training, group: Group) -> None:
        super().__init__(parameters, training, group)
        for name, parameter in parameters.items():
            shape = tuple(parameter.shape)
            factored = {"rows": shape[:-1], "columns": shape[:-2] + shape[-1:]}
            for part, size in (factored if len(shape) > 1 else {"squares": shape}).items():
                self.state[f"{name}.{part}"] = torch.zeros(size, device=parameter.device)

    @torch.no_grad()
    def update(self, step: int, rate: float, gradient_scale: float) -> None:
        for name, parameter in self._parameters.items():
            gradient = gradient_of(parameter)
            whole = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
            change = self._normalise(name, whole * gradient_scale, novelty=step**-0.8)
            change /= change.square().mean().sqrt().clamp(min=1)
            mine = local(parameter)
            mine.mul_(1 - rate * weight_decay(self._training, parameter))
            mine.sub_(change.flatten()[slice(*local_span(parameter))].view(mine.shape), alpha=rate)

    def _normalise(self, name: str, gradient: Tensor, novelty: float) -> Tensor:
        squares = gradient.square().add_(1e-30)
        if gradient.ndim < 2:
            return gradient * self.state[f"{name}.squares"].lerp_(squares, novelty).rsqrt()
        rows = self.state[f"{name}.rows"].lerp_(squares.mean(-1), novelty)
        columns = self.state[f"{name}.columns"].lerp_(squares.mean(-2), novelty)
        row_factors = (rows / rows.mean(-1, keepdim=True)).rsqrt()
        return gradient.mul_(row_factors.unsqueeze(-1)).mul_(columns.rsqrt().unsqueeze(-2))
