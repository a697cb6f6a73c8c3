"""One training step: the passes, one reduction, and the update."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from stoker_api.protocol import BadInput
from stoker_worker.distributed.parallel import Parameters, shard
from stoker_worker.runtime.device import is_out_of_memory
from stoker_worker.train import memory
from stoker_worker.train.batches import EpochStart, Feeder, SampleOrder, StepPlan, keyed_seed
from stoker_worker.train.optim import OPTIMIZERS, MovingAverage, learning_rate
from stoker_worker.train.task import MicroBatch, Task


class Votes(NamedTuple):
    """What the ranks must agree on. Each holds if it does on any rank."""

    stop: bool
    checkpoint_is_old: bool
    writer_is_busy: bool


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    learning_rate: float
    votes: Votes


def total_steps(task: Task, end_of: Callable[[int], int]) -> int:
    """The run's length, given the step at which a number of epochs is done."""
    training = task.context.spec.training
    if training.steps:
        return training.steps
    return end_of(training.epochs) if training.epochs else max(end_of(1), task.least_default_steps)


class Stepper:
    def __init__(self, task: Task) -> None:
        self._task, self._context = task, task.context
        self._training = training = task.context.spec.training
        self.order = SampleOrder(task.size, training.global_batch_size, training.seed)
        self.total = total_steps(task, lambda epochs: epochs * self.order.steps_per_epoch)
        context, device = task.context, task.context.process.device
        if context.sharded:
            shard(task.model, task.blocks(), context.group, device, context.dtype)
        self.parameters = Parameters(task.model, context.group, device)
        self.average = MovingAverage(self.parameters.named, training.ema_decay)
        self.budget = task.initial_budget
        self._optimizer = OPTIMIZERS[training.optimizer](
            self.parameters.named, training, context.group
        )
        self._feeder = Feeder(task, self.order, self.total)

    @property
    def tensors(self) -> dict[str, dict[str, Tensor]]:
        """All that a checkpoint holds, by kind."""
        model: dict[str, Tensor] = dict(self.parameters.named)
        return {"model": model, "ema": self.average.state, "optimizer": self._optimizer.state}

    def count_from(self, start: EpochStart, total: int) -> None:
        """Before the first step: only a checkpoint can say where a run's data changed."""
        size, training = self._task.size, self._training
        self.order = SampleOrder(size, training.global_batch_size, training.seed, start)
        self.total = total
        self._feeder.close()
        self._feeder = Feeder(self._task, self.order, total)

    def run(self, step: int, vote: Callable[[], Votes]) -> StepResult:
        budget = self.budget
        plan, loss, squared_norm = self._gradients(step)
        # The votes travel with the loss, so a step waits for the device and its peers only once.
        flags = torch.tensor([*vote(), self.budget < budget], dtype=torch.float64)
        figures = [torch.stack([loss.double(), squared_norm]), flags.to(loss.device)]
        loss_sum, squares, *tallies, shrunk = self._context.group.sum(torch.cat(figures)).tolist()
        if shrunk:
            self.budget = min(self._context.group.gather(self.budget))

        count = sum(map(self._task.count, plan.samples))
        scale = self.parameters.gradient_factor / count
        mean_loss, norm = loss_sum / count, math.sqrt(squares) * scale
        if not (math.isfinite(mean_loss) and math.isfinite(norm)):
            raise self._not_finite(plan, mean_loss, norm)
        if self._training.max_grad_norm:
            scale *= min(1, self._training.max_grad_norm / (norm + 1e-6))
        schedule = self._training.schedule or self._task.default_schedule
        rate = learning_rate(self._training, schedule, step, self.total)
        rate_in_effect = self._optimizer.rate_in_effect(rate)
        self._optimizer.update(step, rate, scale)
        self.average.update(step)
        return StepResult(mean_loss, norm, rate_in_effect, Votes(*map(bool, tallies)))

    def close(self) -> None:
        self._feeder.close()

    def _gradients(self, step: int) -> tuple[StepPlan, Tensor, Tensor]:
        reporter = self._context.process.reporter
        started = time.monotonic()
        while True:
            plan = self._feeder.take(step, self.budget)
            outcome = self._passes(plan)
            if not isinstance(outcome, MicroBatch):
                break
            self._shrink_below(outcome)
        loss, waited = outcome
        passes_end = torch.cuda.current_stream().record_event() if loss.is_cuda else None
        self._feeder.look_ahead(step, self.budget)
        ended = time.monotonic()
        squared_norm = self.parameters.reduce_gradients()
        if passes_end is not None:
            passes_end.synchronize()
            ended = time.monotonic()
        # Without the wait for its peers, so that a slow rank stands out.
        reporter.add_stage("compute", ended - started - waited)
        reporter.add_stage("data", waited)
        reporter.worked(sum(len(work.batch.ids) for work in plan.work if work.weight))
        return plan, loss, squared_norm

    def _passes(self, plan: StepPlan) -> tuple[Tensor, float] | MicroBatch:
        """The summed loss and the wait for data, or the micro-batch that ran out of memory."""
        process = self._context.process
        seed = keyed_seed(self._training.seed, "dropout", plan.step, process.rank)
        torch.default_generator.manual_seed(seed)
        if process.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        self.parameters.clear_gradients()
        loss, waited = torch.zeros((), device=process.device), 0.0
        for work in plan.work:
            asked = time.monotonic()
            inputs = work.inputs.result()
            waited += time.monotonic() - asked
            try:
                loss += self._task.backward(inputs, work.weight)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                return work.batch
            process.reporter.beat()
        return loss, waited

    def _shrink_below(self, batch: MicroBatch) -> None:
        if not self._context.sharded and self._task.release_memory():
            return
        if len(batch.ids) == 1:
            raise memory.does_not_fit(f"Training on {self._task.name(batch.ids[0])} alone")
        cost = sum(self._task.cost(sample, batch.epoch) for sample in batch.ids)
        self.budget = memory.shrink(self._context, min(cost, self.budget) // 2)

    def _not_finite(self, plan: StepPlan, loss: float, norm: float) -> BadInput:
        names = ", ".join(map(self._task.name, plan.samples[:8]))
        return BadInput(
            "NonFiniteLoss",
            f"Step {plan.step} gave a loss of {loss:.4g} and a gradient norm of {norm:.4g}, and "
            "was not applied. Run the job again with a lower training.learningRate, or check the "
            f"step's samples: {names}{', ...' if len(plan.samples) > 8 else ''}.",
        )
