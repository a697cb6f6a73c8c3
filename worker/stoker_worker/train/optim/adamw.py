"""AdamW, with its state in fp32."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from stoker_api.train import Training
from stoker_worker.distributed.group import Group
from stoker_worker.distributed.parallel import local
from stoker_worker.train.optim.base import Optimizer, gradient_of, weight_decay


class AdamW(Optimizer):
    """Through torch's functional form, which takes the gradient's scale and the state as
    arguments. `torch.optim.AdamW` would need a pass of its own over the gradients to scale them."""

    def __init__(self, parameters: Mapping[str, Tensor], training: Training, group: Group) -> None:
        super().__init__(parameters, training, group)
        self.state = {
            f"{name}.{moment}": torch.zeros_like(parameter)
            for name, parameter in parameters.items()
            for moment in ("exp_avg", "exp_avg_sq")
        }
        self._by_decay: dict[float, dict[str, Tensor]] = {}
        for name, parameter in parameters.items():
            if local(parameter).numel():
                self._by_decay.setdefault(weight_decay(training, parameter), {})[name] = parameter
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
                [local(gradient_of(parameter)) for parameter in parameters.values()],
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
