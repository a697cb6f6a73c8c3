"""Which samples each step trains on, and how they are shared among ranks and micro-batches."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import xxhash

from stoker_worker.train.task import MicroBatch, Task

_LOADER_THREADS = 4
_SAMPLES_AHEAD = 32


def keyed_seed(*key: int | str) -> int:
    """A seed that depends on the key alone, such as (seed, "noise", epoch, sample)."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, key)).encode(errors="replace")) >> 1


def shuffled(size: int, *key: int | str) -> np.ndarray:
    # NumPy promises a stable stream only from its bit generators, not from `permutation`.
    return np.random.PCG64(keyed_seed(*key)).random_raw(size).argsort(kind="stable")


class EpochStart(NamedTuple):
    """Where the first epoch of the present data begins: at 0, unless the run's data has changed."""

    step: int = 0  # the last one before it
    epoch: int = 0  # its number
    epochs_done: int = 0  # fewer than that, if a change cut one short


class SampleOrder:
    """Step k's samples, from the seed alone. Steps count from 1, and epochs from 0."""

    def __init__(
        self, size: int, batch_size: int, seed: int, start: EpochStart | None = None
    ) -> None:
        self.start = start or EpochStart()
        self.steps_per_epoch = math.ceil(size / batch_size)
        self._size, self._batch_size, self._seed = size, batch_size, seed
        self._epochs: dict[int, np.ndarray] = {}

    def epoch(self, step: int) -> int:
        return self.start.epoch + (step - self.start.step - 1) // self.steps_per_epoch

    def ends_epochs(self, step: int, every: int) -> bool:
        """Whether this step brings the count of whole epochs to a multiple of `every`."""
        epochs, beyond = divmod(step - self.start.step, self.steps_per_epoch)
        return not beyond and (self.start.epochs_done + epochs) % every == 0

    def samples(self, step: int) -> list[int]:
        epoch, position = self.epoch(step), (step - self.start.step - 1) % self.steps_per_epoch
        if epoch not in self._epochs:
            self._epochs = {epoch: shuffled(self._size, self._seed, "order", epoch)}
        start = position * self._batch_size
        return self._epochs[epoch][start : start + self._batch_size].tolist()


def deal(samples: Sequence[int], costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Cut the samples into one run for each rank, the dearest run as cheap as can be."""

    def runs(limit: int) -> list[list[int]]:
        found: list[list[int]] = []
        spent = limit + 1
        for sample, cost in zip(samples, costs, strict=True):
            if spent + cost > limit:
                found.append([])
                spent = 0
            found[-1].append(sample)
            spent += cost
        return found

    if ranks == 1:
        return [list(samples)]
    limits = range(max(costs), sum(costs) + 1)
    best = runs(limits[bisect_left(limits, True, key=lambda limit: len(runs(limit)) <= ranks)])
    return best + [[] for _ in range(ranks - len(best))]


class Work(NamedTuple):
    """One forward and backward pass."""

    batch: MicroBatch
    weight: float  # 0 for a pass that only keeps FSDP2's ranks together
    inputs: Future[Any]


class StepPlan(NamedTuple):
    step: int
    budget: int
    samples: list[int]  # of all ranks
    work: list[Work]  # of this rank


class Feeder:
    """Plans this rank's coming steps, and loads their inputs ahead of the device."""

    def __init__(self, task: Task, order: SampleOrder, last_step: int) -> None:
        self._task, self._order, self._last_step = task, order, last_step
        self._pool = ThreadPoolExecutor(_LOADER_THREADS, "loader", task.context.use_device)
        self._ahead: deque[StepPlan] = deque()

    def take(self, step: int, budget: int) -> StepPlan:
        if self._ahead and (self._ahead[0].step, self._ahead[0].budget) == (step, budget):
            return self._ahead.popleft()
        while self._ahead:
            for work in self._ahead.pop().work:
                work.inputs.cancel()
        return self._plan(step, budget)

    def look_ahead(self, step: int, budget: int) -> None:
        """Start loading what follows `step`. Call it while the device is busy."""
        spec = self._task.context.spec
        share = spec.training.global_batch_size / self._task.context.group.size
        depth = min(8, max(2, int(_SAMPLES_AHEAD / share)))
        for later in range(step + len(self._ahead) + 1, min(step + depth, self._last_step) + 1):
            self._ahead.append(self._plan(later, budget))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _plan(self, step: int, budget: int) -> StepPlan:
        task, context = self._task, self._task.context
        epoch, drawn = self._order.epoch(step), self._order.samples(step)
        samples = sorted(drawn, key=lambda sample: task.shape(sample, epoch))
        shares = deal(samples, [task.cost(sample, epoch) for sample in samples], context.group.size)
        rows = context.spec.training.micro_batch_size or len(samples)

        def split(share: list[int]) -> list[list[int]]:
            return task.split(share, epoch, budget, rows) if share else []

        passes = [(ids, 1.0) for ids in split(shares[context.group.rank])]
        if context.sharded:
            most = max(len(split(share)) for share in shares)
            passes += [(samples[:1], 0.0)] * (most - len(passes))
        batches = [(MicroBatch(tuple(ids), epoch), weight) for ids, weight in passes]
        work = [Work(each, weight, self._pool.submit(task.load, each)) for each, weight in batches]
        return StepPlan(step, budget, drawn, work)
