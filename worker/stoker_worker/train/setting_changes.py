"""The settings that a run may change on its way. Each checkpoint records those that made it."""

import math
from typing import Any, NamedTuple

from stoker_api.protocol import BadInput
from stoker_worker.train.checkpoint.format import Manifest
from stoker_worker.train.optim import learning_rate
from stoker_worker.train.task import Task
from stoker_worker.train.trackers.history import Losses

_LENGTH = "training.steps"
_RATE = "training.learningRate"
# These leave the result alone, or stand in the record in another way.
_UNRECORDED = {
    "steps",
    "epochs",
    "micro_batch_size",
    "parallelism",
    "gradient_checkpointing",
    "start_from",
    "allow_data_change",
}
# These say only when something happens, so a run that is over has no use for them.
_TIMING = ("evaluation.everySteps", "evaluation.everyEpochs", "evaluation.verdictDelaySteps")
_CHANGES_IN_A_NOTE = 6


class Change(NamedTuple):
    step: int  # the first that it applies to
    field: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.field} is {_shown(self.new)} (it was {_shown(self.old)})"


class SettingChanges:
    """The leader's comparison of this job with the checkpoint that it goes on from."""

    def __init__(self, task: Task, total: int) -> None:
        self._task, self._total = task, total
        self.losses = Losses(task.context.output)
        self._process = task.context.process
        self._current = _settings_of(task, total)
        self._earlier: list[Change] = []
        self._new: list[Change] = []
        self._step, self._new_data = 0, False

    @property
    def record(self) -> dict[str, Any]:
        """For a checkpoint's manifest."""
        return {"settings": self._current, "changes": self._earlier + self._new}

    def objection_to(self, manifest: Manifest) -> str:
        """A job that is given a new rate after a run diverged must not go on from the ruin."""
        mended = {_RATE, "training.weightDecay"} & {each.field for each in self._changes(manifest)}
        rise = self.losses.ruin(manifest["step"])
        return f"its loss had {rise}" if rise and mended else ""

    def go_on_from(self, manifest: Manifest, total: int, is_restart: bool, new_data: bool) -> None:
        """A length in epochs may have another `total` by now, if the checkpoint had other data."""
        self._step, self._total = manifest["step"], total
        self._current[_LENGTH], self._new_data = total, new_data
        self.losses.forget_after(self._step)
        self._earlier = [Change(*each) for each in manifest.get("changes", [])]
        self._new = self._changes(manifest) if self._step else []
        if self._step > self._total:
            passed = (
                f"{self._length_field} asks for {self._total:,} steps, but the run is at step "
                f"{self._step:,}"
            )
            if not is_restart:
                raise BadInput(
                    "SettingTooLate",
                    f"{passed}. Nothing was changed. Set training.steps to {self._step} or more, "
                    "or choose another output.path.",
                )
            # The job was shortened as it ran, and had passed its new end by the time that it saved.
            self._process.note("length", f"{passed}, and ends there.")
        if self._step >= self._total:
            self.refuse_changes(
                f"has taken its {self._step:,} steps", f"Raise {self._length_field}"
            )

    def refuse_changes(self, why: str, cure: str) -> None:
        """For a run that will take no further step."""
        shortens = [each for each in self._new if each.field == _LENGTH and each.new < each.old]
        idle = [each for each in self._new if each.field in _TIMING]
        late = [str(each) for each in self._new if each not in shortens + idle]
        if late := late + ["the data has changed"] * self._new_data:
            raise BadInput(
                "SettingTooLate",
                f"The run in {self._task.context.output.url} {why}, so this cannot take effect: "
                f"{'; '.join(late)}. Nothing was changed. {cure}, or choose another "
                "output.path.",
            )
        if idle:
            fields = ", ".join(each.field for each in idle)
            self._process.note("idle", f"The change to {fields} has no effect: the run {why}.")
        self._new = []

    @property
    def _length_field(self) -> str:
        return "training.epochs" if self._task.context.spec.training.epochs else _LENGTH

    def note_changes(self) -> None:
        changes = (self._earlier + self._new)[-_CHANGES_IN_A_NOTE:]
        if changes:
            told = "; ".join(f"from step {each.step:,}, {each}" for each in changes)
            self._process.note("settings", f"The run's settings changed: {told}.")

    def _changes(self, manifest: Manifest) -> list[Change]:
        step = manifest["step"]
        if "settings" not in manifest:
            return self._change_of_rate(step)
        return [
            Change(step + 1, field, old, self._current[field])
            for field, old in manifest["settings"].items()
            if self._current.get(field, old) != old
        ]

    def _change_of_rate(self, step: int) -> list[Change]:
        """A checkpoint of Stoker 0.1 records no settings, but its history has each step's rate."""
        training, schedule = self._task.context.spec.training, self._current["training.schedule"]
        old = self.losses.rates.get(step)
        # A finished run's length was its last step, whatever this job's is.
        rates = [learning_rate(training, schedule, step, max(step, n)) for n in (self._total, step)]
        if old is None or any(math.isclose(old, rate) for rate in rates):
            return []
        return [Change(step + 1, _RATE, f"{old:.3g} at step {step}", training.learning_rate)]


def _settings_of(task: Task, total: int) -> dict[str, Any]:
    """By their names in a manifest, with defaults filled in: spelling one out is no change."""
    spec = task.context.spec
    sections = {
        "training": spec.training.model_dump(exclude=_UNRECORDED),
        "evaluation": spec.evaluation.model_dump(exclude={"prompts"}),
    }
    if spec.seq2seq:
        sections["seq2seq"] = spec.seq2seq.model_dump(include={"dropout", "label_smoothing"})
    if spec.diffusion:
        base = spec.diffusion.base
        sections["diffusion.base"] = {"precision": base.precision if base else "auto"}
    return {f"{s}.{name}": v for s, fields in sections.items() for name, v in fields.items()} | {
        _LENGTH: total,
        "training.schedule": spec.training.schedule or task.default_schedule,
        "training.warmupSteps": spec.training.warmup_steps or 0,
        "evaluation.metric": spec.evaluation.metric or task.default_metric,
    }


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
