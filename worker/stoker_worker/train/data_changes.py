"""Whether a run may go on with data that has changed, and where its epochs stand if it does."""

import math
from typing import Any, NamedTuple

import numpy as np

from stoker_api.protocol import BadInput
from stoker_worker.train.batches import EpochStart
from stoker_worker.train.checkpoint.format import Manifest
from stoker_worker.train.identity import DATA_ENTRIES, data_digest, stored_identity
from stoker_worker.train.sample_inventory import SampleInventory
from stoker_worker.train.task import Task

_FIELD = "training.allowDataChange"
_NEW_RUN = "start a new run from this one's weights, with training.startFrom"
_SAMPLES_NAMED = 3


class Stage(NamedTuple):
    """A stretch of a run that has one state of the data. Each checkpoint lists those behind it."""

    step: int  # the last one before it
    data: str  # `data_digest`, which also names its inventory
    held_out: str | None  # `SampleInventory.held_digest`
    steps_per_epoch: int | None  # None where the run kept no record
    first_epoch: int = 0
    epochs_done: int | None = 0  # whole ones, before it
    counts: dict[str, int] | None = None  # the samples added, removed and changed at its start


class DataChanges:
    """The leader's comparison of this job's data with that of the checkpoint that it goes on from.

    An earlier checkpoint knows only earlier stages, so a run that falls back to one meets the
    change again, at that step.
    """

    def __init__(self, task: Task, manifest: Manifest) -> None:
        self._task, self._output, self._step = task, task.context.output, manifest["step"]
        self._training = task.context.spec.training
        self._now = Stage(
            step=0,
            data=data_digest(task.identity),
            held_out=task.inventory.held_digest,
            steps_per_epoch=self._steps_for(task.size),
        )
        self.stages = [Stage(**each) for each in manifest.get("stages", [])]
        if not self.stages:
            self.stages = [self._first_stage()]
        last = self.stages[-1]
        self.is_new = (last.data, last.held_out) != (self._now.data, self._now.held_out)
        if self.is_new:
            self._accept_change(last)

    @property
    def record(self) -> dict[str, Any]:
        """For a checkpoint's manifest."""
        return {"stages": [each._asdict() for each in self.stages]}

    @property
    def epoch_start(self) -> EpochStart:
        last = self.stages[-1]
        return EpochStart(last.step, last.first_epoch, last.epochs_done or 0)

    def end_of(self, epochs: int) -> int:
        """The step at which the run has done this many whole epochs."""
        if any(each.epochs_done is None for each in self.stages):
            raise BadInput(
                "OutputMismatch",
                f"The run in {self._output.url} has no record of how many samples it began with, "
                "so its epochs cannot be counted across a change of its data. Nothing was changed. "
                f"Give its length as training.steps, above {self._step}.",
            )
        stage = [each for each in self.stages if (each.epochs_done or 0) < epochs][-1]
        return stage.step + (epochs - (stage.epochs_done or 0)) * (stage.steps_per_epoch or 0)

    def keep_inventory(self) -> None:
        if not self._step or self.is_new or not SampleInventory.read(self._output, self._now.data):
            self._task.inventory.write(self._output, self._now.data, self._task.size)

    def note_change(self, has_best: bool) -> None:
        if len(self.stages) == 1:
            return
        last, earlier = self.stages[-1], len(self.stages) - 2
        counted = ", ".join(f"{n:,} {how}" for how, n in (last.counts or {}).items() if n)
        self._task.context.process.note(
            "data",
            f"The run's data changed after step {last.step:,}"
            + f" (samples: {counted})" * bool(counted)
            + f", as it did {earlier} time(s) before" * bool(earlier)
            + ". A new epoch began there"
            + ", and only later steps compete for the best score" * has_best
            + ".",
        )

    def _first_stage(self) -> Stage:
        """For a new run, and for a checkpoint that lists no stages: what run.json names."""
        data = data_digest(stored_identity(self._output) or self._task.identity)
        if data == self._now.data:
            return self._now
        if known := SampleInventory.read(self._output, data):
            return Stage(0, data, known.held_digest, self._steps_for(known.epoch_size))
        return Stage(0, data, held_out=None, steps_per_epoch=None)

    def _steps_for(self, samples: int) -> int:
        return math.ceil(samples / self._training.global_batch_size)

    def _accept_change(self, last: Stage) -> None:
        old = SampleInventory.read(self._output, last.data)
        changes = self._task.inventory.changes_since(old) if old else None
        if not self._training.allow_data_change:
            what = _described(changes) if changes else self._uncounted(last)
            raise BadInput(
                "OutputMismatch",
                f"The data is not what the run in {self._output.url} had at step {self._step:,}: "
                f"{what}. Nothing was changed. To go on with this data, set "
                f"{_FIELD}: true. Or restore the data, or choose another output.path.",
            )
        if not self._step:
            self.stages, self.is_new = [self._now], False
            return
        self._require_unseen_held_out(old)
        steps, length = self._step - last.step, last.steps_per_epoch
        is_counted = length and last.epochs_done is not None
        stage = self._now._replace(
            step=self._step,
            # Never an epoch's number again, or its order and noise would come again too.
            first_epoch=last.first_epoch + math.ceil(steps / (length or 1)),
            # The epoch that is cut short does not count, so the last one has every new sample.
            epochs_done=(last.epochs_done or 0) + steps // (length or 1) if is_counted else None,
            counts={how: len(names) for how, names in changes.items()} if changes else None,
        )
        self.stages.append(stage)

    def _uncounted(self, last: Stage) -> str:
        first, now = stored_identity(self._output) or {}, self._task.identity
        differing = [name for name in DATA_ENTRIES if first.get(name) != now.get(name)]
        what = " and ".join(differing) * (data_digest(first) == last.data) or "data"
        return f"it has no list of its earlier samples, so the change to its {what} is not counted"

    def _require_unseen_held_out(self, old: SampleInventory | None) -> None:
        now = self._task.inventory
        if not now.held.any():
            return
        earlier = [
            *(SampleInventory.read(self._output, each.data) for each in self.stages[:-1]),
            old,
        ]
        if now.fraction and not all(earlier):
            raise BadInput(
                "OutputMismatch",
                f"The run in {self._output.url} has no list of its earlier samples, so "
                "validationFraction could now hold out some that it has trained on. Nothing was "
                f"changed. Run it once with its old data, which lists them, or {_NEW_RUN}.",
            )
        is_seen = np.zeros_like(now.held)
        for each in filter(None, earlier):
            is_seen |= now.among(each, ~each.held)
        if old:  # an overlap that the data had all along is no fault of this change
            is_seen &= ~np.isin(now.origins, old.origins[old.held])
        if seen := [now.names[at] for at in np.flatnonzero(is_seen & now.held)]:
            cure = (
                "Restore validationFraction and some of the samples that it held out"
                if now.fraction
                else "Take them out of the validation data"
            )
            raise BadInput(
                "OutputMismatch",
                f"The run in {self._output.url} has trained on {len(seen):,} of the samples that "
                f"would now be held out ({_some(seen)}), so their scores would flatter it. Nothing "
                f"was changed. {cure}, or choose another output.path.",
            )


def _described(changes: dict[str, list[str]]) -> str:
    told = [f"{len(names):,} {how} ({_some(names)})" for how, names in changes.items() if names]
    if not told:
        return "the samples are the same, but their order, their use or a dataset's settings differ"
    return f"of its samples, {', '.join(told)}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:_SAMPLES_NAMED]) + ", ..." * (len(names) > _SAMPLES_NAMED)
