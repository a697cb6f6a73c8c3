"""Finds the newest checkpoint that every rank can read, and loads it."""

import logging
from collections.abc import Callable

from stoker_api.protocol import BadInput, Phase
from stoker_worker.train.checkpoint.format import FOLDER, Checkpoints, Damaged, Manifest, restore
from stoker_worker.train.checkpoint.snapshot import TensorsByKind
from stoker_worker.train.task import Context

log = logging.getLogger(__name__)


def resume(
    context: Context, tensors: TensorsByKind, objection: Callable[[Manifest], str] | None
) -> Manifest | None:
    """Nothing is changed until all ranks have verified their parts.

    `objection` is the leader's: it says why a whole checkpoint is not to be used, if it is not.
    """
    process, group = context.process, context.group
    checkpoints = Checkpoints(context.output, process.reporter.beat)
    found = group.meet(
        _candidates(checkpoints) if process.is_leader else [], "the other ranks to load"
    )
    skipped, damaged, chosen = [], [], None
    for step in reversed(found[0]):
        process.reporter.phase(Phase.LOAD, f"Loading the checkpoint of step {step}")
        pieces, damage, ruin = [], "", ""
        try:
            manifest = checkpoints.manifest(step)
            if not (ruin := objection(manifest) if objection else ""):
                pieces = checkpoints.read(manifest, tensors)
        except Damaged as error:
            damage = str(error)
        damage, ruin = map(
            max, zip(*group.meet((damage, ruin), "the other ranks to load"), strict=True)
        )
        if not (damage or ruin):
            restore(pieces, tensors)
            chosen = manifest
            break
        state = f"is ruined ({ruin})" if ruin else f"is damaged ({damage})"
        skipped.append(f"The checkpoint of step {step} {state}.")
        damaged += [] if ruin else [f"step {step}: {damage}"]
    if damaged and not chosen:
        raise BadInput(
            "CheckpointsDamaged",
            f"No checkpoint in {context.output.locate(FOLDER)} can be resumed from "
            f"({'; '.join(damaged[:3])}). Nothing was changed. Restore the files, or choose "
            "another output.path.",
        )
    if skipped:
        start = f"step {chosen['step']}" if chosen else "the beginning"
        process.note(
            "resume",
            f"{' '.join(skipped[:2])} Its files are kept, and training goes on from {start}.",
        )
    return chosen


def _candidates(checkpoints: Checkpoints) -> list[int]:
    torn = checkpoints.torn()
    for step in torn:
        log.warning("The checkpoint of step %d is incomplete, and is skipped", step)
    return [step for step in checkpoints.steps() if step not in torn]
