"""What every optimiser offers, and the helpers that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from torch import Tensor

from stoker_api.train import Training
from stoker_worker.distributed.group import Group

_BATCH_ELEMENTS = 2**24


class Optimizer(ABC):
    def __init__(self, parameters: Mapping[str, Tensor], training: Training, group: Group) -> None:
        self._parameters, self._training, self._group = parameters, training, group
        self.state: dict[str, Tensor] = {}  # all that it remembers; a resume fills these in place

    def rate_in_effect(self, rate: float) -> float:
        """What the next update makes of the schedule's rate."""
        return rate

    @abstractmethod
    def update(self, step: int, rate: float, gradient_scale: float) -> None:
        """All ranks call it. The gradients are still to be multiplied by `gradient_scale`."""


def gradient_of(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad


def weight_decay(training: Training, parameter: Tensor) -> float:
    return training.weight_decay if parameter.ndim > 1 else 0.0


def in_batches(parameters: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Parameters to update together: enough to need few kernels, and few enough that the
    temporary copies stay small. Every rank gets the same batches."""
    batch: dict[str, Tensor] = {}
    size = 0
    for name, parameter in parameters.items():
        if batch and size + parameter.numel() > _BATCH_ELEMENTS:
            yield batch
            batch, size = {}, 0
        batch[name] = parameter
        size += parameter.numel()
    if batch:
        yield batch
