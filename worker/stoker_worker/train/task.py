"""What a task supplies to the training loop, and what the loop lends it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from stoker_api.train import Schedule, TrainJobSpec
from stoker_worker.distributed.group import Group
from stoker_worker.runtime.device import compute_dtype
from stoker_worker.runtime.process import Process
from stoker_worker.storage import Store
from stoker_worker.train.sample_inventory import SampleInventory
from stoker_worker.weights.hub import Hub

Scores = dict[str, float]


class MicroBatch(NamedTuple):
    """The samples of one forward pass."""

    ids: tuple[int, ...]
    epoch: int


@dataclass(frozen=True)
class Context:
    spec: TrainJobSpec
    process: Process
    group: Group
    output: Store
    hub: Hub

    @property
    def dtype(self) -> torch.dtype:
        """What to compute in."""
        return compute_dtype(self.process.device, self.spec.training.precision)

    @property
    def sharded(self) -> bool:
        """Whether the loop shards the model with FSDP2."""
        return self.spec.training.parallelism == "fsdp" and self.process.world_size > 1

    def use_device(self) -> None:
        """For a new thread, which would otherwise take up memory on the node's first GPU."""
        if self.process.device.type == "cuda":
            torch.cuda.set_device(self.process.device)

    def seed_new_weights(self) -> None:
        """Loading a model draws random numbers too, and ranks may not all load the same ones."""
        torch.manual_seed(self.spec.training.seed)

    def autocast(self) -> torch.autocast:
        enabled = self.dtype != torch.float32
        return torch.autocast(self.process.device.type, torch.bfloat16, enabled=enabled)


class Task(ABC):
    """Examples, a loss and an evaluation.

    Every rank builds one. Call `context.seed_new_weights` just before making any, so that they are
    equal on all. A sample is a number below `size`. Take all randomness but dropout from
    `batches.keyed_seed`.
    """

    # Placed by the task, on the CPU if `context.sharded`: the loop then shards it in place. The
    # parameters that require gradients must be fp32, and only they are checkpointed.
    model: nn.Module
    size: int
    # What makes this run itself, such as {"model": digest, "dataset": digest}, as JSON. An output
    # with another identity is refused, with the names of the entries that differ.
    identity: Mapping[str, Any]
    inventory: SampleInventory  # of the data that `identity.DATA_ENTRIES` stand for

    evaluates = False  # there is something to evaluate
    has_prompts = False  # each evaluation, and the run's end, is followed by `sample`
    least_default_steps = 1  # without steps or epochs, one epoch or this many, whichever is more
    default_metric: str | None = None  # without a metric, the last step is the one exported
    default_schedule: Schedule = "constant"
    exports_every_checkpoint = False  # to exports/step-N/, which pruning leaves alone
    initial_budget = 2**40  # in units of `cost`; it shrinks whenever memory runs out

    def __init__(self, context: Context) -> None:
        self.context = context

    def shape(self, sample: int, epoch: int) -> tuple[int, ...]:
        """Samples are sorted by this before they are shared among ranks and micro-batches."""
        return ()

    def cost(self, sample: int, epoch: int) -> int:
        """A sample's share of time and memory, in any unit."""
        return 1

    def count(self, sample: int) -> int:
        """How many terms it adds to `loss`. A step's loss is the mean of all its terms."""
        return 1

    def name(self, sample: int) -> str:
        """For messages."""
        return f"sample {sample}"

    def split(self, samples: Sequence[int], epoch: int, budget: int, rows: int) -> list[list[int]]:
        """Cut sorted samples into micro-batches of at most `rows` samples and `budget` cost.

        A single sample may exceed the budget. By default a micro-batch has one shape.
        """
        batches: list[list[int]] = []
        for _, group in groupby(samples, lambda sample: self.shape(sample, epoch)):
            alike = list(group)
            most = max(1, min(rows, budget // max(self.cost(each, epoch) for each in alike)))
            batches += [alike[start : start + most] for start in range(0, len(alike), most)]
        return batches

    @abstractmethod
    def load(self, batch: MicroBatch) -> Any:
        """A micro-batch's inputs, on the CPU. Several threads call this, ahead of the device."""

    @abstractmethod
    def loss(self, inputs: Any) -> torch.Tensor:
        """The sum of the terms, from one call of `model`. It runs under autocast."""

    def backward(self, inputs: Any, weight: float) -> torch.Tensor:
        """Add the gradient of `weight * loss` to the parameters, and return that product."""
        with self.context.autocast():
            loss = self.loss(inputs).float() * weight
        loss.backward()
        return loss.detach()

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The modules that FSDP2 gathers one at a time."""

    def evaluate(self, step: int, budget: int) -> Scores | Future[Scores]:
        """Runs on every rank, in evaluation mode, without gradients or autocast, on the averaged
        weights if there are any. Only the leader's result counts. See `group.Group.rounds`.

        Running out of memory makes the loop call it again with a smaller budget.
        """
        return {}

    def sample(self, step: int) -> int:
        """Runs as `evaluate` does. Makes the step's missing samples, and says how many it made."""
        return 0

    @abstractmethod
    def export(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        """Write what users load into an empty folder, given the trained parameters by name.

        The leader calls this from a background thread, so it must leave `model`'s tensors alone.
        """

    def read_export(self, folder: Store) -> dict[str, torch.Tensor]:
        """The inverse of `export`, for a task that exports every checkpoint."""
        return {}

    def release_memory(self) -> bool:
        """Memory ran out. Drop any cache on the device, and say whether there was one."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release what the task holds."""
