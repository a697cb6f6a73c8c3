"""Runs evaluations, and judges them: the best step, and when to stop early."""

import logging
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch

from stoker_worker.distributed.group import PeerOutOfMemory
from stoker_worker.runtime.device import is_out_of_memory
from stoker_worker.train import memory
from stoker_worker.train.step import Stepper
from stoker_worker.train.task import Scores, Task
from stoker_worker.train.trackers.history import History

log = logging.getLogger(__name__)


def ranking(evaluations: Mapping[int, Scores], metric: str | None) -> list[int]:
    """The steps that have this score, best first. Of equals, the earlier is better."""
    sign = 1 if metric == "loss" else -1
    values = {step: sign * s[metric] for step, s in evaluations.items() if metric and metric in s}
    return sorted(values, key=lambda step: (values[step], step))


def evaluations_since_best(evaluations: Mapping[int, Scores], metric: str | None) -> int:
    best = next(iter(ranking(evaluations, metric)), 0)
    return sum(step > best for step in evaluations)


class Judge:
    """The leader's record of every evaluation. All verdicts derive from it, so it is all the
    early-stopping state that a checkpoint needs. Scores may arrive late, from any thread.

    Scores from before a change of the data stay on record, but are not compared with later ones.
    """

    def __init__(self, task: Task, history: History, stage_starts: Sequence[int]) -> None:
        self._stage_starts = stage_starts
        self.metric = task.context.spec.evaluation.metric or task.default_metric
        self._patience = task.context.spec.evaluation.patience
        self._process, self._history = task.context.process, history
        self._reporter = self._process.reporter
        self._scores: dict[int, Scores] = {}
        self._awaited: dict[int, Future[Scores]] = {}
        self._lock = threading.Lock()

    def add(self, step: int, scores: Scores | Future[Scores]) -> None:
        if isinstance(scores, Future):
            with self._lock:
                self._awaited[step] = scores
            scores.add_done_callback(partial(self._arrived, step))
            return
        with self._lock:
            self._awaited.pop(step, None)
            if step not in self._scores:
                self._scores[step] = self._finite(step, scores)
                self._publish(step)

    def restore(self, evaluations: Mapping[int, Scores]) -> None:
        self._scores = dict(evaluations)
        for step, scores in evaluations.items():
            self._history.add_evaluation(step, scores)
        if evaluations:
            self._report(max(evaluations))

    def before(self, step: int) -> dict[int, Scores]:
        """The evaluations of earlier steps, on the present data. It waits for their scores."""
        with self._lock:
            awaited = dict(self._awaited)
        for earlier, future in awaited.items():
            if earlier < step:
                self.add(earlier, future.result())
        return {earlier: s for earlier, s in sorted(self.scored().items()) if earlier < step}

    def all_before(self, step: int) -> dict[int, Scores]:
        """As `before`, on any data."""
        present = self.before(step)
        return {k: v for past in self.by_stage()[:-1] for k, v in sorted(past.items())} | present

    def scored(self) -> dict[int, Scores]:
        """On the present data."""
        return self.by_stage()[-1]

    def by_stage(self) -> list[dict[int, Scores]]:
        with self._lock:
            return self._by_stage()

    def is_out_of_patience(self, evaluated: int) -> bool:
        """After the evaluation of this step. It waits for that score only if it could matter."""
        patience = self._patience or 0
        if (
            not patience
            or evaluations_since_best(self.before(evaluated), self.metric) + 1 < patience
        ):
            return False
        return evaluations_since_best(self.before(evaluated + 1), self.metric) >= patience

    def _by_stage(self) -> list[dict[int, Scores]]:
        return [
            {step: scores for step, scores in self._scores.items() if start < step <= end}
            for start, end in pairwise([*self._stage_starts, math.inf])
        ]

    def _arrived(self, step: int, future: Future[Scores]) -> None:
        if not future.cancelled() and not future.exception():  # `before` raises the error
            self.add(step, future.result())

    def _finite(self, step: int, scores: Scores) -> Scores:
        """JSON, and so the history, has no NaN."""
        if broken := [name for name, value in scores.items() if not math.isfinite(value)]:
            text = f"The {', '.join(broken)} of step {step:,}'s evaluation is not finite."
            self._process.note("scores", text)
        return {name: float(value) for name, value in scores.items() if name not in broken}

    def _publish(self, step: int) -> None:
        self._history.add_evaluation(step, self._scores[step])
        figures = ", ".join(f"{name} {value:.4g}" for name, value in self._scores[step].items())
        log.info("Evaluated step %d%s", step, figures and f": {figures}")
        self._report(step)

    def _report(self, step: int) -> None:
        self._reporter.evaluation(self._scores[step])
        if self.metric and (ranked := ranking(self._by_stage()[-1], self.metric)):
            self._reporter.best(ranked[0], self._scores[ranked[0]][self.metric])


def evaluate(task: Task, stepper: Stepper, step: int) -> Scores | Future[Scores]:
    """On every rank. It leaves the weights and the training budget as they were."""
    budget = stepper.budget
    with _in_evaluation(task, stepper):
        while (scores := _attempt(task, step, budget)) is None:
            first = stepper.order.samples(stepper.order.start.step + 1)
            costs = [task.cost(sample, 0) for sample in first]
            task.release_memory()
            if budget < min(costs):
                raise memory.does_not_fit("Evaluating one sample")
            budget = memory.shrink(task.context, min(budget, 8 * sum(costs)) // 2)
    return scores


def sample(task: Task, stepper: Stepper, step: int) -> int:
    """On every rank. Returns how many samples were made."""
    if not task.has_prompts:
        return 0
    with _in_evaluation(task, stepper), task.context.process.reporter.stage("evaluate"):
        return task.sample(step)


@contextmanager
def _in_evaluation(task: Task, stepper: Stepper) -> Iterator[None]:
    task.model.eval()
    try:
        with torch.no_grad(), stepper.average.in_the_model():
            yield
            stepper.parameters.reshard()
    finally:
        task.model.train()


def _attempt(task: Task, step: int, budget: int) -> Scores | Future[Scores] | None:
    try:
        try:
            return task.evaluate(step, budget)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        if not task.context.sharded:
            task.context.group.require_all_running(out_of_memory=True)
    except PeerOutOfMemory:
        pass
    return None
