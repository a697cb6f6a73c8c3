"""Runs one rank of a TrainJob."""

import logging
from contextlib import ExitStack, closing

import torch

from stoker_api.protocol import BadInput, Interrupted, Phase
from stoker_api.train import TrainJobSpec
from stoker_worker.device import is_out_of_memory
from stoker_worker.models.hub import Hub
from stoker_worker.ownership import Ownership
from stoker_worker.process import Process
from stoker_worker.storage import open_store
from stoker_worker.train import memory
from stoker_worker.train.group import Group
from stoker_worker.train.loop import Loop
from stoker_worker.train.output import RunOutput
from stoker_worker.train.saving import explain_full_disk
from stoker_worker.train.task import Context, Task

log = logging.getLogger(__name__)


def run(spec: TrainJobSpec, process: Process) -> None:
    assert spec.output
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
        torch.manual_seed(context.spec.training.seed)
        task = stack.enter_context(closing(_build_task(context)))
        output = RunOutput(task, ownership) if ownership else None
        if output:
            output.claim()
        if any(context.group.meet(process.stop.is_set(), "the other ranks to load")):
            raise Interrupted
        process.reporter.phase(Phase.LOAD, "Preparing to train")
        stack.enter_context(closing(Loop(task, output))).run()


def _build_task(context: Context) -> Task:
    if context.spec.seq2seq:
        from stoker_worker.train.seq2seq.task import Seq2SeqTask

        return Seq2SeqTask(context)
    from stoker_worker.train.diffusion.task import DiffusionTask

    return DiffusionTask(context)
