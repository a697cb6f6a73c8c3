"""The moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from stoker_worker.distributed.parallel import local


class MovingAverage:
    """An exponential moving average of the weights. Without a decay it holds and does nothing."""

    def __init__(self, parameters: Mapping[str, Tensor], decay: float | None) -> None:
        self._parameters, self._decay = parameters, decay
        self.state = {name: p.detach().clone() for name, p in parameters.items() if decay}

    @torch.no_grad()
    def update(self, step: int) -> None:
        if self._decay:
            decay = min(self._decay, (1 + step) / (10 + step))  # forget the first weights quickly
            averages = [local(average) for average in self.state.values()]
            weights = [local(parameter) for parameter in self._parameters.values()]
            get_ema_multi_avg_fn(decay)(averages, weights, step)

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, average in self.state.items():
            weight = local(self._parameters[name])
            held = weight.clone()
            weight.copy_(local(average))
            local(average).copy_(held)
