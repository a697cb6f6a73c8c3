"""What the leader does to the output: guards it, prunes it and exports to it."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from stoker_api.protocol import BadInput
from stoker_worker.ownership import Ownership
from stoker_worker.storage import STATE_FOLDER, writing_output
from stoker_worker.train import checkpoint
from stoker_worker.train.checkpoint import Checkpoints, Damaged, step_name
from stoker_worker.train.evaluation import Judge, ranking
from stoker_worker.train.task import Task

log = logging.getLogger(__name__)

_IDENTITY = "run.json"
_EXPORT_MARK = "stoker.json"
_SCRATCH = f"{STATE_FOLDER}/export"
_RESULTS = (checkpoint.FOLDER, "model", "exports")


class RunOutput:
    def __init__(self, task: Task, ownership: Ownership) -> None:
        self.ownership = ownership
        self._task, self._store = task, task.context.output
        beat = task.context.process.reporter.beat
        self.checkpoints = Checkpoints(self._store, beat)
        self.best_weights = Checkpoints(self._store, beat, prefix="best")

    def claim(self) -> None:
        """Refuse an output that holds the results of any other run."""
        mine, theirs = self._identity(), self._stored_identity()
        if mine == theirs:
            return
        if any(next(self._store.list(folder), None) for folder in _RESULTS):
            differing = [name for name in mine | theirs if mine.get(name) != theirs.get(name)]
            whose = f"a run with a different {', '.join(differing)}"
            raise BadInput(
                "OutputMismatch",
                f"{self._store.url} holds the results of "
                f"{whose if theirs else f'something else: it has no readable {_IDENTITY}'}. "
                "They were left as they are. Choose another output.path, or delete them.",
            )
        document = {"format": checkpoint.FORMAT, "identity": mine}
        with writing_output(self._store):
            self._store.write(_IDENTITY, json.dumps(document, indent=2).encode())

    def discard_after(self, step: int) -> None:
        """Remove what could not be resumed from, before new checkpoints take its place."""
        self.ownership.check()
        self._store.delete_tree(_SCRATCH)
        for shelf in (self.checkpoints, self.best_weights):
            for other, committed in shelf.steps().items():
                if other > step or not committed:
                    shelf.delete(other)

    def prune(self, judge: Judge) -> None:
        """Keep the newest and the best. Only the newest can still await its score."""
        shelves = self.steps_with_weights()
        kept = set(self.checkpoints.committed()[-self._task.context.spec.checkpoint.keep :])
        kept.update([step for step in ranking(judge.scored(), judge.metric) if step in shelves][:1])
        for step in shelves.keys() - kept:
            self.ownership.check()
            shelves[step].delete(step)

    def export_checkpoint(self, step: int) -> None:
        """If the task wants one of each, and this one is not there yet."""
        folder = f"exports/{step_name(step)}"
        if self._task.exports_every_checkpoint and not self._is_exported(step, folder):
            self._export(self.checkpoints, step, folder)

    def export_model(self, judge: Judge, last_step: int) -> None:
        ranked, shelves = (
            ranking(judge.before(last_step + 1), judge.metric),
            self.steps_with_weights(),
        )
        if ranked and ranked[0] not in shelves:
            log.warning("Step %d was the best, but its checkpoint is lost", ranked[0])
        for step in dict.fromkeys([*ranked, *sorted(shelves, reverse=True)]):
            if step not in shelves:
                continue
            try:
                self._export(shelves[step], step, "model")
            except Damaged as damage:
                log.warning(
                    "The checkpoint of step %d is damaged, and not exported: %s", step, damage
                )
                continue
            if judge.metric and step in ranked:
                self._task.context.process.reporter.best(step, judge.scored()[step][judge.metric])
            log.info("Exported step %d to %s", step, self._store.locate("model"))
            return
        raise OSError(f"No checkpoint in {self._store.url} is whole enough to export")

    def steps_with_weights(self) -> dict[int, Checkpoints]:
        """Where each step's weights are."""
        shelves = self.best_weights, self.checkpoints
        return {step: shelf for shelf in shelves for step in shelf.committed()}

    def _is_exported(self, step: int, folder: str) -> bool:
        key = f"{folder}/{_EXPORT_MARK}"
        return self._store.exists(key) and self._store.read(key) == _mark(self.checkpoints, step)

    def _export(self, shelf: Checkpoints, step: int, folder: str) -> None:
        weights, target = shelf.weights(step), self._store.child(folder)
        # On the volume if there is one: a pod's own disk may be too small for a model.
        if scratch := self._store.local_path(_SCRATCH):
            scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scratch) as made:
            self._task.export(weights, Path(made))
            files = {str(f.relative_to(made)): f for f in Path(made).rglob("*") if f.is_file()}
            self.ownership.check()
            target.delete(_EXPORT_MARK)
            for key, file in files.items():
                target.upload(key, file)
                self._task.context.process.reporter.beat()
        target.write(_EXPORT_MARK, _mark(shelf, step))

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

    def _stored_identity(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._store.read(_IDENTITY))["identity"])
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return {}


def _mark(shelf: Checkpoints, step: int) -> bytes:
    """Written last in an export, to say that it is whole and of which weights."""
    files = shelf.manifest(step)["files"]
    hashes = [file["xxh128"] for file in files if file["kind"] != "optimizer"]
    return json.dumps({"step": step, "weights": hashes}).encode()
