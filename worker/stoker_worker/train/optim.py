"""Learning rates, optimisers and the moving average, all as functions of the step's number.

Their state is plain named tensors, sharded as their parameters are, so that a checkpoint needs no
pickle and loads at any process count.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw
from torch.optim.swa_utils import get_ema_multi_avg_fn

from stoker_api.train import Schedule, Training
from stoker_worker.distributed.parallel import local, local_span


def learning_rate(training: Training, schedule: Schedule, step: int, total: int) -> float:
    """The rate of `step`, which counts from 1. These are transformers' schedules."""
    warmup = training.warmup_steps or math.ceil((training.warmup_ratio or 0) * total)
    done = step - 1
    progress = (done - warmup) / max(1, total - warmup)
    if done < warmup:
        factor = done / warmup
    elif schedule == "linear":
        factor = 1 - progress
    elif schedule == "cosine":
        factor = (1 + math.cos(math.pi * progress)) / 2
    elif schedule == "inverseSqrt":
        timescale = warmup or 10_000
        factor = math.sqrt(timescale / (done - warmup + timescale))
    else:
        factor = 1
    return training.learning_rate * factor


def _gradient(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad


def _weight_decay(training: Training, parameter: Tensor) -> float:
    return training.weight_decay if parameter.ndim > 1 else 0.0


class AdamW:
    """Through torch's functional form, which takes the gradient's scale and the state as
    arguments. `torch.optim.AdamW` would need a pass of its own over the gradients to scale them."""

    def __init__(self, parameters: Mapping[str, Tensor], training: Training) -> None:
        self._training = training
        self.state = {
            f"{name}.{moment}": torch.zeros_like(parameter)
            for name, parameter in parameters.items()
            for moment in ("exp_avg", "exp_avg_sq")
        }
        self._by_decay: dict[float, dict[str, Tensor]] = {}
        for name, parameter in parameters.items():
            if local(parameter).numel():
                self._by_decay.setdefault(_weight_decay(training, parameter), {})[name] = parameter
        self._device = next(iter(parameters.values())).device
        self._steps = torch.zeros(len(parameters), device=self._device)
        self._step_of_each = list(self._steps.unbind())

    @torch.no_grad()
    def update(self, step: int, rate: float, gradient_scale: float) -> None:
        # The fused kernel divides by this as it goes, so averaging and clipping cost nothing.
        divisor = torch.full((), 1 / gradient_scale, device=self._device)
        for decay, parameters in self._by_decay.items():
            self._steps.fill_(step - 1)
            adamw(
                [local(parameter) for parameter in parameters.values()],
                [local(_gradient(parameter)) for parameter in parameters.values()],
                [local(self.state[f"{name}.exp_avg"]) for name in parameters],
                [local(self.state[f"{name}.exp_avg_sq"]) for name in parameters],
                [],
                self._step_of_each[: len(parameters)],
                fused=True,
                grad_scale=divisor,
                lr=rate,
                beta1=self._training.beta1,
                beta2=self._training.beta2,
                eps=self._training.epsilon,
                weight_decay=decay,
                amsgrad=False,
                maximize=False,
            )


class Adafactor:
    """As transformers' Trainer runs it: a given rate, no momentum, no scaling by the weights.

    The libraries' own fail on sharded parameters. This one gathers each gradient in turn, and keeps
    its small state whole on every rank.
    """

    def __init__(self, parameters: Mapping[str, Tensor], training: Training) -> None:
        self._parameters, self._training = parameters, training
        self.state: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            shape = tuple(parameter.shape)
            factored = {"rows": shape[:-1], "columns": shape[:-2] + shape[-1:]}
            for part, size in (factored if len(shape) > 1 else {"squares": shape}).items():
                self.state[f"{name}.{part}"] = torch.zeros(size, device=parameter.device)

    @torch.no_grad()
    def update(self, step: int, rate: float, gradient_scale: float) -> None:
        for name, parameter in self._parameters.items():
            gradient = _gradient(parameter)
            whole = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
            change = self._normalise(name, whole * gradient_scale, novelty=step**-0.8)
            change /= change.square().mean().sqrt().clamp(min=1)
            mine = local(parameter)
            mine.mul_(1 - rate * _weight_decay(self._training, parameter))
            mine.sub_(change.flatten()[slice(*local_span(parameter))].view(mine.shape), alpha=rate)

    def _normalise(self, name: str, gradient: Tensor, novelty: float) -> Tensor:
        squares = gradient.square().add_(1e-30)
        if gradient.ndim < 2:
            return gradient * self.state[f"{name}.squares"].lerp_(squares, novelty).rsqrt()
        rows = self.state[f"{name}.rows"].lerp_(squares.mean(-1), novelty)
        columns = self.state[f"{name}.columns"].lerp_(squares.mean(-2), novelty)
        row_factors = (rows / rows.mean(-1, keepdim=True)).rsqrt()
        return gradient.mul_(row_factors.unsqueeze(-1)).mul_(columns.rsqrt().unsqueeze(-2))


OPTIMIZERS: dict[str, type[AdamW | Adafactor]] = {"adamw": AdamW, "adafactor": Adafactor}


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
