"""Prodigy (Mishchenko and Defazio, arXiv:2306.06101): Adam that finds its own step size.

The step size is an estimate of the distance from the first weights to good ones. It starts tiny,
and grows for as long as the gradients point away from the first weights.

This gives the numbers of the authors' `prodigyopt`, which cannot serve here: it waits for the
device twice for each parameter, and sums over shards only on CUDA.
"""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from stoker_api.train import Training
from stoker_worker.distributed.group import Group
from stoker_worker.distributed.parallel import local
from stoker_worker.train.optim.base import Optimizer, gradient_of, in_batches, weight_decay

_FIRST_DISTANCE = 1e-6


class Prodigy(Optimizer):
    def __init__(self, parameters: Mapping[str, Tensor], training: Training, group: Group) -> None:
        super().__init__(parameters, training, group)
        self.state = {
            f"{name}.{part}": torch.zeros_like(parameter)
            for name, parameter in parameters.items()
            for part in ("exp_avg", "exp_avg_sq", "gradient_sum", "start")
        }
        self.state["distance"] = torch.tensor([_FIRST_DISTANCE], dtype=torch.float64)
        self.state["progress"] = torch.zeros(1, dtype=torch.float64)
        # Not the step's number: a step at a rate of 0 is no update.
        self.state["updates"] = torch.zeros(1, dtype=torch.float64)
        self._batches = list(in_batches(parameters))
        self._sum_decay = math.sqrt(training.beta2)

    def rate_in_effect(self, rate: float) -> float:
        return rate * self.state["distance"].item()

    @torch.no_grad()
    def update(self, step: int, rate: float, gradient_scale: float) -> None:
        if step == 1:  # only now are the first weights certain to be loaded
            for name, parameter in self._parameters.items():
                local(self.state[f"{name}.start"]).copy_(local(parameter))
        if not rate:
            return
        # Adam's bias correction. Without it the early steps, and so the estimate, are too large.
        update = self.state["updates"].item() + 1
        rate *= math.sqrt(1 - self._training.beta2**update) / (1 - self._training.beta1**update)
        step_size = self.rate_in_effect(rate)
        sums = torch.stack([self._observe(each, rate, gradient_scale) for each in self._batches])
        progress, gradient_sum = self._over_all_ranks(sums.sum(dim=0))
        if not gradient_sum:
            return
        self.state["updates"].add_(1)
        self.state["progress"].mul_(self._sum_decay).add_(progress)
        self.state["distance"].clamp_(min=self.state["progress"] / gradient_sum)
        epsilon = self._training.epsilon * self.state["distance"].item()
        for batch in self._batches:
            weights = [local(parameter) for parameter in batch.values()]
            if decayed := [each for each in weights if weight_decay(self._training, each)]:
                torch._foreach_add_(
                    decayed, decayed, alpha=-step_size * self._training.weight_decay
                )
            divisors = torch._foreach_sqrt(self._parts(batch, "exp_avg_sq"))
            torch._foreach_add_(divisors, epsilon)
            torch._foreach_addcdiv_(weights, self._parts(batch, "exp_avg"), divisors, -step_size)

    def _observe(self, batch: Mapping[str, Tensor], rate: float, gradient_scale: float) -> Tensor:
        """Take the gradients in. Returns this batch's share of the estimate's two sums: how far
        the weights have come along the gradient, and the size of the gradients so far."""
        training, distance = self._training, self.state["distance"].item()
        gradients = [local(gradient_of(parameter)) for parameter in batch.values()]
        means, squares, sums, starts = (
            self._parts(batch, part) for part in ("exp_avg", "exp_avg_sq", "gradient_sum", "start")
        )
        scale = distance * gradient_scale
        torch._foreach_mul_(means, training.beta1)
        torch._foreach_add_(means, gradients, alpha=scale * (1 - training.beta1))
        torch._foreach_mul_(squares, training.beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, scale**2 * (1 - training.beta2))

        weight = scale * distance / _FIRST_DISTANCE
        # A warm-up's low rates would keep this sum small, and so inflate the estimate.
        has_warmup = training.warmup_steps or training.warmup_ratio
        torch._foreach_mul_(sums, self._sum_decay)
        torch._foreach_add_(sums, gradients, alpha=weight if has_warmup else weight * rate)
        moves = torch._foreach_sub(starts, [local(parameter) for parameter in batch.values()])
        torch._foreach_mul_(moves, gradients)
        progress = _joined(moves).sum().double() * (weight * rate)
        return torch.stack([progress, _joined(sums).abs_().sum().double()])

    def _over_all_ranks(self, sums: Tensor) -> list[float]:
        """Copies of a whole model all take the leader's sums, so that they cannot drift apart."""
        is_sharded = isinstance(next(iter(self._parameters.values())), DTensor)
        counts = is_sharded or self._group.rank == 0
        return self._group.sum(sums if counts else torch.zeros_like(sums)).tolist()

    def _parts(self, batch: Mapping[str, Tensor], part: str) -> list[Tensor]:
        return [local(self.state[f"{name}.{part}"]) for name in batch]


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
