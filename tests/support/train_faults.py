"""Faults for a TrainJob's ranks, as `setup` functions for `support.workers`."""

import errno
import itertools
import os
import signal
import time
from pathlib import Path


def _before(owner, name, hook):
    original = getattr(owner, name)

    def wrapper(*arguments, **options):
        hook(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, wrapper)


def kill_at(step, rank):
    """Every rank dies as it begins this step, once the saves under way have ended."""
    from stoker_worker.train.loop import Loop

    def hook(loop):
        if loop._step + 1 == step:
            loop._saver.finish()
            loop._group.gather(None)
            os.kill(os.getpid(), signal.SIGKILL)

    _before(Loop, "_take_step", hook)


def kill_before_commit(step, rank):
    from stoker_worker.train.checkpoint.format import Checkpoints

    def hook(_, ownership, content):
        if content["step"] == step:
            os.kill(os.getpid(), signal.SIGKILL)

    _before(Checkpoints, "commit", hook)


def terminate_in(owner, step, victim, rank):
    """One rank gets SIGTERM as this "step" or "evaluation" begins."""
    from stoker_worker.train.loop import Loop

    def hook(loop):
        if rank == victim and loop._step + (owner == "step") == step:
            os.kill(os.getpid(), signal.SIGTERM)
            loop._context.process.stop.wait()

    _before(Loop, "_take_step" if owner == "step" else "_evaluate", hook)


def fill_disk(steps, victim, rank):
    """On one rank, the optimiser's file of these steps finds no room half way."""
    from stoker_worker.storage import LocalStore

    original = LocalStore.write

    def cut_short(chunks):
        yield next(chunks)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write(store, key, data):
        full = rank == victim and any(f"{step:08d}/optimizer" in key for step in steps)
        original(store, key, cut_short(data) if full else data)

    LocalStore.write = write


def hold_checkpoints_until(file, rank):
    from stoker_worker.train.checkpoint.format import Checkpoints

    def hook(*_):
        while not Path(file).exists():
            time.sleep(0.05)

    _before(Checkpoints, "write_files", hook)


def hold_scores_until(file, rank):
    from stoker_worker.train.tasks.seq2seq.validation import Validation

    def hook(*_):
        while not Path(file).exists():
            time.sleep(0.05)

    _before(Validation, "_score", hook)


def run_out_of_memory(most_rows, victim, rank):
    """One rank's forward passes of more rows fail, in training and in evaluation."""
    import torch

    from stoker_worker.train.tasks.seq2seq.padded import PaddedForward
    from stoker_worker.train.tasks.seq2seq.t5 import UnpaddedT5

    def check(rows):
        if rank == victim and rows > most_rows:
            raise torch.OutOfMemoryError("CUDA out of memory")

    _before(UnpaddedT5, "loss", lambda _, batch, *rest: check(batch.layout.rows))
    _before(PaddedForward, "loss", lambda _, batch, *rest: check(len(batch.labels)))


def overflow_at(step, victim, rank):
    from stoker_worker.train.step import Stepper
    from stoker_worker.train.tasks.seq2seq.task import Seq2SeqTask

    def hook(_, number, votes):
        if rank == victim and number == step:
            loss = Seq2SeqTask.loss
            Seq2SeqTask.loss = lambda task, inputs: loss(task, inputs) * float("inf")

    _before(Stepper, "run", hook)


def script_losses(losses, rank):
    """Evaluations give these losses, by step, and are scored in the background."""
    from concurrent.futures import ThreadPoolExecutor

    from stoker_worker.train.tasks.seq2seq.task import Seq2SeqTask

    def scores(step):
        time.sleep(0.05)
        return {"loss": losses[step]}

    Seq2SeqTask.evaluate = lambda _, step, budget: ThreadPoolExecutor(1).submit(scores, step)


def together(faults, rank):
    for fault in faults:
        fault(rank)


def limit_gpu_memory(rank):
    import torch

    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(300e6 / total)


def slow_storage(bytes_per_second, rank):
    from stoker_worker.storage import Buffer, LocalStore

    original = LocalStore.write

    def trickle(chunks):
        for chunk in chunks:
            time.sleep(len(chunk) / bytes_per_second)
            yield chunk

    def write(store, key, data):
        original(store, key, trickle([data] if isinstance(data, Buffer) else data))

    LocalStore.write = write


def pose_as_separate_nodes(rank):
    """NCCL lets two ranks share a GPU only if it takes them for different machines."""
    os.environ.update(NCCL_HOSTID=f"node-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.pop("NCCL_DEBUG", None)


def nudge_weights(victim, rank):
    """One rank's model starts one rounding away from the others'."""
    from stoker_worker.train.tasks.seq2seq.task import Seq2SeqTask

    def hook(task):
        if rank == victim:
            weights = task.model.shared.weight.data
            weights[0, 0] = weights[0, 0].nextafter(weights[0, 0] + 1)

    _before(Seq2SeqTask, "_place_model", hook)


def fail_in_sampling(prompt, fault, rank):
    """At that prompt's second denoising step: "memory", "kill" or "stop"."""
    import torch

    from stoker_worker.diffusion import sampler

    denoise = sampler.denoise

    def failing(prepared, objective, predict, device):
        calls = itertools.count(1)

        def hooked(*arguments):
            if prepared.number == prompt and (call := next(calls)) >= 2:
                assert call <= 3, "the stop was not heard"
                if fault == "memory":
                    raise torch.OutOfMemoryError("CUDA out of memory")
                signal.raise_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            return predict(*arguments)

        return denoise(prepared, objective, hooked, device)

    sampler.denoise = failing
