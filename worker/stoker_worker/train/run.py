"""Runs one rank of a TrainJob."""

import logging
from contextlib import ExitStack, closing

import torch
import xxhash

from stoker_api.protocol import BadInput, Interrupted, Phase
from stoker_api.train import TrainJobSpec
from stoker_worker.distributed.group import Group
from stoker_worker.runtime.device import is_out_of_memory
from stoker_worker.runtime.ownership import Ownership
from stoker_worker.runtime.process import Process
from stoker_worker.storage import open_store
from stoker_worker.train import memory
from stoker_worker.train.checkpoint.saving import explain_full_disk
from stoker_worker.train.checkpoint.start_from import require_other_output
from stoker_worker.train.loop import Loop
from stoker_worker.train.output import RunOutput
from stoker_worker.train.task import Context, Task
from stoker_worker.weights.hub import Hub

log = logging.getLogger(__name__)


def run(spec: TrainJobSpec, process: Process) -> None:
    assert spec.output
    require_other_output(spec)
    output = open_store(spec.output.path)
    sharded = spec.training.parallelism == "fsdp"
    context = Context(spec, process, Group(process, sharded), output, Hub(output, process))
    try:
        _train(context)
    except (BadInput, Interrupted):
        raise
    except memory.RestartNeeded:
        raise Interrupted from None
    except Exception as error:
        if isinstance(error, OSError) and (full := explain_full_disk(error, output.url)):
            raise full from error
        if is_out_of_memory(error):  # passes and evaluations deal with their own
            raise memory.does_not_fit("The model, with its optimiser's state,") from error
        if process.stop.is_set():  # most likely a peer that stopped first
            log.warning("While stopping: %s: %s", type(error).__name__, error)
            raise Interrupted from error
        raise
    if process.stop.is_set():
        raise Interrupted


def _train(context: Context) -> None:
    process = context.process
    with ExitStack() as stack:
        ownership = None
        if process.is_leader:
            ownership = stack.enter_context(Ownership(context.output, process))
        process.reporter.phase(Phase.LOAD, "Connecting the ranks")
        context.group.connect()
        process.reporter.phase(Phase.LOAD, "Loading the model and the data")
        context.seed_new_weights()
        task = stack.enter_context(closing(_build_task(context)))
        output = RunOutput(task, ownership) if ownership else None
        if output:
            output.claim()
        if any(context.group.meet(process.stop.is_set(), "the other ranks to load")):
            raise Interrupted
        _require_same_start(task)
        process.reporter.phase(Phase.LOAD, "Preparing to train")
        stack.enter_context(closing(Loop(task, output))).run()


def _require_same_start(task: Task) -> None:
    """Ranks share only their gradients, so a difference in their weights would last unseen."""
    group = task.context.group
    if group.size == 1:
        return
    starts = group.meet(
        {**task.identity, "initial weights": _weights_hash(task)}, "the other ranks"
    )
    for rank, start in enumerate(starts):
        if differing := [name for name in start if start[name] != starts[0][name]]:
            raise BadInput(
                "ModelsDiffer",
                f"Rank {rank} differs from rank 0 in its {', '.join(differing)}. Give every node "
                "the same image and the same files, on a shared volume for example.",
            )


def _weights_hash(task: Task) -> str:
    """Of each trained tensor's bits, summed by row where it lies, so that little is copied."""
    digest = xxhash.xxh3_128()
    for parameter in task.model.parameters():
        if parameter.requires_grad:
            bits = torch.atleast_2d(parameter.detach()).flatten(1).view(torch.int32)
            digest.update(bits.sum(1).cpu().numpy().tobytes())
    return digest.hexdigest()


def _build_task(context: Context) -> Task:
    if context.spec.seq2seq:
        from stoker_worker.train.tasks.seq2seq.task import Seq2SeqTask

        return Seq2SeqTask(context)
    from stoker_worker.train.tasks.diffusion.task import DiffusionTask

    return DiffusionTask(context)
