"""Saves checkpoints in the background. Training pauses only to copy its tensors."""

import errno
import logging
import queue
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from stoker_api.protocol import BadInput, Phase
from stoker_worker.train.checkpoint.format import Checkpoints, exported_kind, shapes_of
from stoker_worker.train.checkpoint.snapshot import (
    Snapshot,
    TensorsByKind,
    size_in_bytes,
    to_be_saved,
)
from stoker_worker.train.data_changes import DataChanges
from stoker_worker.train.evaluation import Judge, ranking
from stoker_worker.train.output import RunOutput
from stoker_worker.train.setting_changes import SettingChanges
from stoker_worker.train.task import Context
from stoker_worker.train.trackers.history import History, Losses

log = logging.getLogger(__name__)

# Host memory for the snapshots that wait their turn. There is always room for one.
_SNAPSHOT_BYTES = 1.5 * 2**30
_MOST_SNAPSHOTS = 32
_FAILURES_TOLERATED = 2


class Leader(NamedTuple):
    """What only rank 0 holds."""

    output: RunOutput
    history: History
    judge: Judge
    losses: Losses
    settings: SettingChanges
    data: DataChanges

    def prune(self) -> None:
        self.output.prune(self.judge, self.losses)


class _Save(NamedTuple):
    step: int
    state: dict[str, Any]
    snapshot: Snapshot
    held: dict[int, Snapshot]
    paused: float


class Saver:
    def __init__(self, context: Context, tensors: TensorsByKind, leader: Leader | None) -> None:
        self._context, self._leader = context, leader
        self._checkpoints = Checkpoints(context.output, context.process.reporter.beat)
        self._shapes = shapes_of(tensors)
        self._tensors = to_be_saved(tensors, leader is not None)
        size = max(1, size_in_bytes(self._tensors))
        self._capacity = min(max(1, int(_SNAPSHOT_BYTES // size)), _MOST_SNAPSHOTS)
        self._spare: queue.SimpleQueue[Snapshot] = queue.SimpleQueue()
        self._writer = ThreadPoolExecutor(1, "saver", context.use_device)
        self._pending: deque[Future[None]] = deque()
        self._failures: list[OSError] = []  # since the last success
        self._held: dict[int, Snapshot] = {}  # weights alone, by step
        # Fresh memory costs several times the copy itself, so it is got ready ahead.
        self._prepared = self._writer.submit(lambda: self._spare.put(Snapshot(self._tensors)))

    @property
    def is_busy(self) -> bool:
        """A save that can wait should: the last snapshot is for one that cannot."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        return len(self._pending) >= max(1, self._capacity - 1)

    def save(self, step: int, state: dict[str, Any]) -> None:
        if not (self._leader or self._context.sharded):
            return
        reporter, started = self._context.process.reporter, time.monotonic()
        with reporter.stage("checkpoint"):
            reporter.phase(Phase.SAVE, f"Saving step {step}")
            self._prepared.result()
            while len(self._pending) >= self._capacity:
                self._pending.popleft().result()
            snapshot = Snapshot(self._tensors) if self._spare.empty() else self._spare.get()
            snapshot.take()
        save = _Save(step, state, snapshot, dict(self._held), time.monotonic() - started)
        self._pending.append(self._writer.submit(self._write, save))

    def hold_weights(self, step: int) -> None:
        """In place of a save before an evaluation, when storage is busy and nothing is sharded.

        The next save writes them, if this step is the best by then.
        """
        if not self._leader:
            return
        judge = self._leader.judge
        best = ranking(judge.before(step), judge.metric)[:1]
        self._held = {earlier: self._held[earlier] for earlier in best if earlier in self._held}
        with self._context.process.reporter.stage("checkpoint"):
            kind = exported_kind(self._tensors)
            self._held[step] = Snapshot({kind: self._tensors[kind]})
            self._held[step].take()

    def export(self, step: int) -> None:
        """Make up for an export that a kill cut short."""
        if self._leader:
            self._pending.append(self._writer.submit(self._export, self._leader, step))

    def finish(self) -> OSError | None:
        """Wait for every save. Returns the last one's error, if it failed."""
        while self._pending:
            self._pending.popleft().result()
        return self._failures[-1] if self._failures else None

    def close(self) -> None:
        self._writer.shutdown(wait=False, cancel_futures=True)

    def _write(self, save: _Save) -> None:
        step, state, snapshot, held, paused = save
        started = time.monotonic()
        try:
            files = self._write_files(step, snapshot)
            if self._leader:
                self._write_best(self._leader, step, held)
                self._commit(self._leader, {**state, "step": step, "files": files})
        except OSError as error:
            self._give_up(step, error)
            return
        self._failures.clear()
        if self._leader:
            self._context.process.reporter.checkpoint(step)
            took = time.monotonic() - started
            log.info("Saved step %d in %.1f s; training paused for %.3f s", step, took, paused)
            self._export(self._leader, step)
            with suppress(OSError):  # the next save prunes again
                self._leader.prune()

    def _write_files(self, step: int, snapshot: Snapshot) -> list[dict[str, Any]]:
        group = self._context.group
        outcome: list[dict[str, Any]] | OSError | BadInput
        try:
            if snapshot.is_finite():
                outcome = self._checkpoints.write_files(step, group.rank, snapshot)
            else:
                outcome = _not_finite(step)
        except OSError as error:
            outcome = OSError(error.errno, error.strerror or str(error))  # one that pickles
        finally:
            self._spare.put(snapshot)
        files = []
        for each in group.gather(outcome, background=True) if self._context.sharded else [outcome]:
            if isinstance(each, Exception):
                raise each
            files += each
        return files

    def _write_best(self, leader: Leader, step: int, held: dict[int, Snapshot]) -> None:
        shelf = leader.output.best_weights
        for best in ranking(leader.judge.before(step), leader.judge.metric)[:1]:
            if best in held and best not in leader.output.steps_with_weights():
                files = shelf.write_files(best, 0, held[best])
                content = {"step": best, "files": files, "shapes": self._shapes}
                shelf.commit(leader.output.ownership, content)

    def _commit(self, leader: Leader, content: dict[str, Any]) -> None:
        # This step's own evaluation comes after its save. A resumed run makes up for it.
        earlier = leader.judge.all_before(content["step"])
        evaluations = [{"step": step, "scores": scores} for step, scores in earlier.items()]
        leader.history.flush()
        content |= {"evaluations": evaluations, "shapes": self._shapes, **leader.settings.record}
        content |= leader.data.record
        self._checkpoints.commit(leader.output.ownership, content)

    def _export(self, leader: Leader, step: int) -> None:
        try:
            leader.output.export_checkpoint(step)
        except OSError as error:
            self._context.process.note("export", f"Step {step:,} is not in exports/: {error}.")

    def _give_up(self, step: int, error: OSError) -> None:
        if not self._leader:
            return
        self._failures.append(error)
        self._context.process.note("save", f"The checkpoint of step {step} was not saved: {error}.")
        with suppress(OSError):
            self._leader.output.ownership.check()
            self._checkpoints.discard_torn(step)
        if len(self._failures) > _FAILURES_TOLERATED:
            raise error


def _not_finite(step: int) -> BadInput:
    return BadInput(
        "NonFiniteLoss",
        f"Step {step} left weights that are not finite, so it was neither saved nor exported. Run "
        "the job again with a lower training.learningRate.",
    )


def explain_full_disk(error: OSError, location: str) -> BadInput | None:
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return None
    return BadInput(
        "OutputFull",
        f"The storage at {location} is full: {error.strerror}. The last whole checkpoint is kept. "
        "Make room or lower checkpoint.keep, then run the job again to resume it.",
    )
