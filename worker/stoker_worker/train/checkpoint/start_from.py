"""Gives a new run the weights of a step that another run has kept. That run is only read."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from stoker_api.protocol import BadInput, Phase
from stoker_api.train import StartFrom, TrainJobSpec
from stoker_worker.sources.files import is_same_place
from stoker_worker.storage import open_store
from stoker_worker.train.checkpoint.format import (
    Checkpoints,
    Damaged,
    Manifest,
    Piece,
    exported_kind,
    restore,
    shapes_of,
    step_name,
)
from stoker_worker.train.checkpoint.snapshot import TensorsByKind
from stoker_worker.train.exports import EXPORTS_FOLDER, Export
from stoker_worker.train.identity import IDENTITY_FILE, stored_identity
from stoker_worker.train.task import Task

_FIELD = "training.startFrom"
_STEPS_NAMED = 40


def require_other_output(spec: TrainJobSpec) -> None:
    """Before the job writes anything."""
    start = spec.training.start_from
    if start and spec.output and is_same_place(start.path, spec.output.path):
        raise _refusal(
            f"{_FIELD}.path is this job's own output. Choose another output.path for the new run, "
            f"or remove {_FIELD} to go on with that one."
        )


def begin_run(task: Task, tensors: TensorsByKind, resumed: Manifest | None) -> dict[str, Any]:
    """On every rank. Returns what the run's checkpoints record of where it started.

    A run that has a checkpoint of its own never looks at the other again, which may be gone.
    """
    start, record = task.context.spec.training.start_from, {}
    if resumed:
        record = resumed.get("startedFrom", {})
        if start:
            _require_same(start, record, task.context.output.url)
    elif start:
        record = {"path": start.path, "step": _OtherRun(task, start.path).load(start.step, tensors)}
    if not record:
        return {}
    text = f"The run started from the weights of step {record['step']:,} of {record['path']}."
    task.context.process.note("start", text)
    return {"startedFrom": record}


class _OtherRun:
    def __init__(self, task: Task, path: str) -> None:
        self._task, self._store = task, open_store(path)
        self._process, self._group = task.context.process, task.context.group
        self._beat = self._process.reporter.beat
        self._shelves = [Checkpoints(self._store, self._beat, name) for name in ("step", "best")]
        identity = stored_identity(self._store)
        if identity is None:
            raise _refusal(
                f"{self._store.url} has no {IDENTITY_FILE} of Stoker's. Set {_FIELD}.path to the "
                "output.path of a TrainJob."
            )
        self._identity = identity

    def load(self, asked: int | None, tensors: TensorsByKind) -> int:
        """Into the model and its moving average. Returns the step."""
        # The leader's listing, since the other run may be saving as the ranks look.
        listing = self._kept() if self._process.is_leader else ([], [])
        saved, exported = self._group.meet(listing, "the other ranks to load")[0]
        step = asked or max(saved or exported, default=0)
        if step not in saved + exported:
            raise self._not_kept(asked, sorted({*saved, *exported}))
        self._require_same_lora()
        self._process.reporter.phase(Phase.LOAD, f"Loading step {step} of {self._store.url}")
        damage = ""
        for read, steps in ((self._from_checkpoint, saved), (self._from_export, exported)):
            if step not in steps:
                continue
            try:
                pieces, damage = read(step, tensors), ""
            except Damaged as error:
                pieces, damage = [], str(error)
            if not (damage := max(self._group.meet(damage, "the other ranks to load"))):
                averages = [("ema", *piece[1:]) for piece in pieces if tensors["ema"]]
                restore(pieces + averages, tensors)
                self._note_other_base()
                return step
        raise _refusal(
            f"Step {step:,} of {self._store.url} is damaged: {damage}. Restore its files, or set "
            f"{_FIELD}.step to another of {_listed(sorted({*saved, *exported}))}."
        )

    def _kept(self) -> tuple[list[int], list[int]]:
        """The steps that have a checkpoint, and those that have an export."""
        keys = (entry.key for entry in self._store.list(EXPORTS_FOLDER))
        named = (re.match(rf"{EXPORTS_FOLDER}/step-(\d{{8,}})/", key) for key in keys)
        exported = {int(match[1]) for match in named if match}
        return [step for shelf in self._shelves for step in shelf.committed()], sorted(exported)

    def _from_checkpoint(self, step: int, tensors: TensorsByKind) -> list[Piece]:
        shelf = next((each for each in self._shelves if step in each.committed()), self._shelves[0])
        manifest = shelf.manifest(step)
        kind = exported_kind(manifest["shapes"])
        self._require_fit(step, manifest["shapes"][kind], tensors)
        return [("model", *piece[1:]) for piece in shelf.read(manifest, {kind: tensors["model"]})]

    def _from_export(self, step: int, tensors: TensorsByKind) -> list[Piece]:
        folder = f"{EXPORTS_FOLDER}/{step_name(step)}"
        export = Export(self._store, folder, self._beat)
        if export.step != step or not export.is_whole:
            raise Damaged(f"{folder} is incomplete")
        if changed := export.changed_files():
            raise Damaged(f"{folder}/{changed[0]} has changed since it was exported")
        weights = self._task.read_export(self._store.child(folder))
        self._require_fit(step, shapes_of({"model": weights})["model"], tensors)
        return [("model", name, 0, values) for name, values in weights.items()]

    def _require_fit(
        self, step: int, theirs: Mapping[str, Sequence[int]], tensors: TensorsByKind
    ) -> None:
        mine = shapes_of(tensors)["model"]
        if unfit := [name for name in {**mine, **theirs} if mine.get(name) != theirs.get(name)]:
            there, here = (shapes.get(unfit[0], "absent") for shapes in (theirs, mine))
            raise _refusal(
                f"Step {step:,} of {self._store.url} does not fit what this job trains: "
                f"{len(unfit):,} tensors differ, such as {unfit[0]}, which is {there} there and "
                f"{here} here. Give this job the model and the lora section of that run."
            )

    def _require_same_lora(self) -> None:
        """Shapes cannot show that an alpha differs, which would change the adapters' strength."""
        theirs, mine = (_lora_of(each) for each in (self._identity, self._task.identity))
        if theirs != mine:
            raise _refusal(
                f"The run in {self._store.url} trained {theirs}, and this job trains {mine}. Give "
                "this job the model and the lora section of that run."
            )

    def _note_other_base(self) -> None:
        """It may be meant: a LoRA often works on a fine-tune of its model."""
        mine = self._task.identity
        if mine.get("lora") and mine["model"] != self._identity.get("model"):
            text = f"The LoRA in {self._store.url} was trained on other weights than this model's."
            self._process.note("start model", text)

    def _not_kept(self, asked: int | None, kept: list[int]) -> BadInput:
        if not kept:
            return _refusal(
                f"The run in {self._store.url} has kept no step yet. Wait for its first "
                f"checkpoint, or remove {_FIELD}."
            )
        return _refusal(
            f"The run in {self._store.url} has not kept step {asked}. Set {_FIELD}.step to one "
            f"that it has: {_listed(kept)}."
        )


def _require_same(start: StartFrom, record: Mapping[str, Any], output: str) -> None:
    is_same_run = record and is_same_place(start.path, record["path"])
    if is_same_run and start.step in (None, record["step"]):
        return
    began = f"step {record['step']:,} of {record['path']}" if record else "its model's own weights"
    raise BadInput(
        "OutputMismatch",
        f"{output} holds a run that started from {began}, so {_FIELD} cannot take effect. Nothing "
        f"was changed. Choose another output.path, or remove {_FIELD} to go on with that run.",
    )


def _lora_of(identity: Mapping[str, Any]) -> str:
    lora = identity.get("lora")
    if not lora:
        return "a whole model"
    if isinstance(lora, str):  # the digest of the file that gave it its ranks and scales
        return f"a LoRA from lora.startFrom (digest {lora})"
    return f"a LoRA of rank {lora['rank']} and alpha {lora.get('alpha') or lora['rank']:g}"


def _listed(steps: list[int]) -> str:
    if len(steps) <= _STEPS_NAMED:
        return ", ".join(map(str, steps))
    return f"{steps[0]}, ..., {_listed(steps[-_STEPS_NAMED:])} ({len(steps):,} in all)"


def _refusal(message: str) -> BadInput:
    return BadInput("StartInvalid", message)
