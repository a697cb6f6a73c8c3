"""What the leader does to the output: guards it, prunes it and exports to it."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from stoker_api.protocol import BadInput
from stoker_worker.runtime.ownership import Ownership
from stoker_worker.storage import STATE_FOLDER, writing_output
from stoker_worker.train.checkpoint import format as checkpoint
from stoker_worker.train.checkpoint.format import Checkpoints, Damaged, step_name
from stoker_worker.train.evaluation import Judge, ranking
from stoker_worker.train.exports import EXPORTS_FOLDER, Export, not_stokers
from stoker_worker.train.identity import DATA_ENTRIES, IDENTITY_FILE, stored_identity
from stoker_worker.train.samples import forget_samples_after
from stoker_worker.train.task import Task
from stoker_worker.train.trackers import history
from stoker_worker.train.trackers.history import Losses

log = logging.getLogger(__name__)

_MODEL = "model"
_SCRATCH = f"{STATE_FOLDER}/export"
_RESULTS = (checkpoint.FOLDER, _MODEL, EXPORTS_FOLDER)


class RunOutput:
    def __init__(self, task: Task, ownership: Ownership) -> None:
        self.ownership = ownership
        self._task, self._store = task, task.context.output
        self._process = task.context.process
        beat = self._process.reporter.beat
        self.checkpoints = Checkpoints(self._store, beat)
        self.best_weights = Checkpoints(self._store, beat, prefix="best")
        self._model = Export(self._store, _MODEL, beat)
        self._begun = f"{STATE_FOLDER}/jobs/{self._process.job_uid}"

    @property
    def is_restart(self) -> bool:
        """Whether an earlier attempt of this job got as far as `begin_at`."""
        return self._process.attempt > 1 and self._store.exists(self._begun)

    def claim(self) -> None:
        """Refuse an output that holds any other run's results, or files of the same names.

        Data that alone differs is left to `DataChanges`, which goes by the checkpoint.
        """
        mine, theirs = self._identity(), stored_identity(self._store)
        result = next((entry for name in _RESULTS for entry in self._store.list(name)), None)
        if theirs is None:
            names = [name for name in (IDENTITY_FILE, history.FILE) if self._store.exists(name)]
            if taken := names + ([result.key] if result else []):
                raise BadInput(
                    "OutputNotEmpty",
                    f"{self._store.url} holds {taken[0]}, but no {IDENTITY_FILE} of Stoker's, so "
                    "it belongs to something else. Nothing was changed. Choose another "
                    "output.path.",
                )
        elif result:
            differing = [name for name in mine | theirs if mine.get(name) != theirs.get(name)]
            if set(differing) - set(DATA_ENTRIES):
                raise BadInput(
                    "OutputMismatch",
                    f"{self._store.url} holds the results of a run with a different "
                    f"{', '.join(differing)}. They were left as they are. Choose another "
                    "output.path, or delete that folder.",
                )
        if not history.is_stokers(self._store):
            raise not_stokers(self._store.locate(history.FILE))
        if mine != theirs and not result:
            document = {"format": checkpoint.FORMAT, "identity": mine}
            with writing_output(self._store):
                self._store.write(IDENTITY_FILE, json.dumps(document, indent=2).encode())

    def require_no_loss(self, step: int, total: int) -> None:
        """Refuse to train from `step` to `total` if that would cost weights that are here."""
        trained = self._model.step or 0
        if trained > step and (not step or trained > total):
            start = f"go back to step {step:,} and end at {total:,}" if step else "start afresh"
            raise self._would_lose(f"{_MODEL}/ of step {trained:,}", start)
        if not self.checkpoints.steps() and next(self._store.list(EXPORTS_FOLDER), None):
            raise self._would_lose(f"{EXPORTS_FOLDER}/", "start afresh")
        if step < total:
            self._model.require_own()

    def begin_at(self, step: int) -> None:
        """Clear away torn saves, and set later checkpoints aside without deleting them."""
        self.ownership.check()
        self._store.write(self._begun, b"")
        self._store.delete_tree(_SCRATCH)
        forget_samples_after(self._store, step)
        for shelf in (self.checkpoints, self.best_weights):
            shelf.begin_at(step)

    def prune(self, judge: Judge, losses: Losses) -> None:
        """Keep the newest, the best for each state of the data, and the last from before any
        divergence. Only the newest can still await its score."""
        shelves, steps = self.steps_with_weights(), self.checkpoints.committed()
        kept = set(steps[-self._task.context.spec.checkpoint.keep :])
        for scores in judge.by_stage():
            kept.update([step for step in ranking(scores, judge.metric) if step in shelves][:1])
        kept.update([step for step in steps if not losses.ruin(step)][-1:])
        for step in shelves.keys() - kept:
            self.ownership.check()
            shelves[step].delete(step)

    def export_checkpoint(self, step: int) -> None:
        """If the task wants one of each."""
        if self._task.exports_every_checkpoint:
            folder = f"{EXPORTS_FOLDER}/{step_name(step)}"
            self._export(
                self.checkpoints, step, Export(self._store, folder, self._process.reporter.beat)
            )

    def export_model(self, judge: Judge, last_step: int) -> None:
        """The best step, or else the latest, of those whose weights can still be had."""
        ranked = ranking(judge.before(last_step + 1), judge.metric)
        shelves, present = self.steps_with_weights(), self._model.step
        if present and present > last_step:
            self._process.note("model", f"{_MODEL}/ keeps step {present:,}, which is more trained.")
            return
        wanted = list(dict.fromkeys([*ranked, last_step, *sorted(shelves, reverse=True)]))
        step = next((step for step in wanted if self._make_model(step, shelves.get(step))), None)
        if step is None:
            raise OSError(f"No checkpoint in {self._store.url} is whole enough to export")
        if step != wanted[0]:
            lost = f"the checkpoint of step {wanted[0]:,}, which was due, is lost or damaged"
            self._process.note("model", f"{_MODEL}/ holds step {step:,}, since {lost}.")
        if judge.metric and step in ranked:
            self._process.reporter.best(step, judge.scored()[step][judge.metric])
        if step == present and (changed := self._model.changed_files()):
            self._process.note(
                "edited",
                f"{_MODEL}/{changed[0]} has changed since it was exported, and was left as it is. "
                "To restore it, delete it and run the job again.",
            )
        log.info("Exported step %d to %s", step, self._store.locate(_MODEL))

    def steps_with_weights(self) -> dict[int, Checkpoints]:
        """Where each step's weights are."""
        shelves = self.best_weights, self.checkpoints
        return {step: shelf for shelf in shelves for step in shelf.committed()}

    def _make_model(self, step: int, shelf: Checkpoints | None) -> bool:
        """False if neither a checkpoint nor the model that is there has this step's weights."""
        if shelf:
            try:
                self._export(shelf, step, self._model)
            except Damaged as damage:
                log.warning(
                    "The checkpoint of step %d is damaged, and not exported: %s", step, damage
                )
            else:
                return True
        return step == self._model.step and self._model.is_whole

    def _export(self, shelf: Checkpoints, step: int, export: Export) -> None:
        manifest = shelf.manifest(step)
        if export.holds(manifest):
            return
        weights = shelf.weights(step)
        # On the volume if there is one: a pod's own disk may be too small for a model.
        if scratch := self._store.local_path(_SCRATCH):
            scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scratch) as made:
            self._task.export(weights, Path(made))
            self.ownership.check()
            export.write(Path(made), manifest)

    def _would_lose(self, what: str, start: str) -> BadInput:
        return BadInput(
            "OutputNotEmpty",
            f"{self._store.url} holds {what}, but no checkpoint that it can go on from there. This "
            f"job would {start}, and replace it. Nothing was changed. Restore "
            f"{checkpoint.FOLDER}/, or choose another output.path.",
        )

    def _identity(self) -> dict[str, Any]:
        training = self._task.context.spec.training
        identity = {
            **self._task.identity,
            # Together these give each step's samples, and the kinds of state.
            "seed": training.seed,
            "globalBatchSize": training.global_batch_size,
            "optimizer": training.optimizer,
            "ema": training.ema_decay is not None,
        }
        return json.loads(json.dumps(identity))
