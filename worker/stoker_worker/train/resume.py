"""Finds the newest checkpoint that every rank can read, and loads it."""

import logging

from stoker_api.protocol import BadInput, Phase
from stoker_worker.train.checkpoint import FOLDER, Checkpoints, Damaged, Manifest, restore
from stoker_worker.train.snapshot import Tensors
from stoker_worker.train.task import Context

log = logging.getLogger(__name__)


def resume(context: Context, tensors: Tensors) -> Manifest | None:
    """Nothing is changed until all ranks have verified their parts."""
    process, group = context.process, context.group
    checkpoints = Checkpoints(context.output, process.reporter.beat)
    warn = log.warning if process.is_leader else log.debug
    found = group.meet(checkpoints.steps() if process.is_leader else {}, "the other ranks to load")
    damaged = []
    for step, committed in reversed(found[0].items()):
        if not committed:
            warn("The checkpoint of step %d is incomplete, and is skipped", step)
            continue
        process.reporter.phase(Phase.LOAD, f"Loading the checkpoint of step {step}")
        pieces, fault = [], ""
        try:
            manifest = checkpoints.manifest(step)
            pieces = checkpoints.read(manifest, tensors)
        except Damaged as damage:
            fault = str(damage)
        if fault := max(group.meet(fault, "the other ranks to load")):
            warn("The checkpoint of step %d is damaged, and is skipped: %s", step, fault)
            damaged.append(f"step {step}: {fault}")
            continue
        restore(pieces, tensors)
        return manifest
    if len(damaged) > 1:  # more likely a bad copy or a bad mount than chance
        raise BadInput(
            "CheckpointsDamaged",
            f"Every checkpoint in {context.output.locate(FOLDER)} is damaged "
            f"({'; '.join(damaged[:3])}). Restore them, or delete that folder to start again.",
        )
    return None
