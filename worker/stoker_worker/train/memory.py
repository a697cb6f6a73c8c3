"""The micro-batch budget, which shrinks when memory runs out."""

import gc
import logging
from typing import NoReturn

import torch

from stoker_api.protocol import BadInput
from stoker_worker.storage import STATE_FOLDER
from stoker_worker.train.task import Context

log = logging.getLogger(__name__)


class RestartNeeded(Exception):
    """This rank cannot go on with its peers, though nothing has failed."""


def recorded_budgets(context: Context) -> list[int]:
    """What earlier attempts of this job shrank to since its last checkpoint."""
    return [int(entry.key) for entry in context.output.child(_folder(context)).list()]


def shrink(context: Context, budget: int) -> int:
    """Go on with a smaller budget. Call it outside the `except` block, which holds the tensors."""
    if context.sharded:
        # The other ranks wait inside the model's collectives, where no message can reach them.
        context.output.write(f"{_folder(context)}/{budget}", b"")
        message = f"Out of memory: restarting with a micro-batch budget of {budget}"
        restart(context, "OutOfMemory", message)
    log.warning("Out of memory: going on with a micro-batch budget of %d", budget)
    gc.collect()
    if context.process.device.type == "cuda":
        torch.cuda.empty_cache()
    return budget


def restart(context: Context, reason: str, message: str) -> NoReturn:
    log.warning("%s", message)
    context.process.reporter.failure(reason, message)  # so that the peers are not waited for
    raise RestartNeeded


def does_not_fit(what: str) -> BadInput:
    return BadInput(
        "OutOfMemory",
        f"{what} does not fit in the device's memory. Set training.gradientCheckpointing, train a "
        "LoRA, use shorter or smaller samples, or set training.parallelism to fsdp on more GPUs.",
    )


def _folder(context: Context) -> str:
    return f"{STATE_FOLDER}/budgets/{context.process.job_uid}"
