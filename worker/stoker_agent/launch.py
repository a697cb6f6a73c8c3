"""Starts an attempt's processes, with torchrun's environment."""

import itertools
import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stoker_agent import causes, heap, rank
from stoker_agent.pod import JobOutline
from stoker_api.protocol import ATTEMPT_ENV, FIRST_VOLUME_ENV, MODEL_CACHE_ENV, Assignment

ENTRY_POINT = "stoker_worker.main:main"
PRELOAD_ENV = "STOKER_PRELOAD"
# Imported once, in the forkserver, so that a restart takes a tenth of a second instead of ten.
PRELOAD = {
    "encode": ["stoker_worker.encode.run", "stoker_worker.encode.preload"],
    "seq2seq": ["stoker_worker.train.run", "stoker_worker.train.tasks.seq2seq.preload"],
    "diffusion": ["stoker_worker.train.run", "stoker_worker.train.tasks.diffusion.preload"],
}


@dataclass(frozen=True)
class Child:
    """A process that leads its own process group."""

    rank: int
    pid: int
    exit_code: Callable[[], int | None]  # minus the signal's number, if one ended it
    stdout: int
    stderr: int


def prepare(job: JobOutline, entry_point: str) -> None:
    """Do the slow part of starting while the pod still waits for its assignment."""
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    os.environ.setdefault("PYTHONFAULTHANDLER", "1")
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    _choose_model_cache()
    if job.is_custom:
        if job.processes > 1:
            os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
        return
    # Libraries ask whether there is a GPU as they are imported. NVML answers without starting CUDA.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    if not job.uses_gpus:
        heap.prepare_for_new_processes()
    modules = [entry_point.partition(":")[0]]
    if entry_point == ENTRY_POINT:
        modules += PRELOAD[job.task]
    os.environ[PRELOAD_ENV] = " ".join(modules)
    multiprocessing.forkserver.set_forkserver_preload(["stoker_agent.preload"])
    # Ranks end abruptly by design. The tracker cleans up after them, and need not say so.
    sys.warnoptions.append("ignore:resource_tracker")
    multiprocessing.forkserver.ensure_running()


def _choose_model_cache() -> None:
    """Chosen here, since only here do we see the variables of the image and of envFrom."""
    for folder in filter(None, os.environ.get(MODEL_CACHE_ENV, "").split(os.pathsep)):
        with suppress(OSError):
            if "HF_HOME" not in os.environ:
                os.makedirs(folder, exist_ok=True)
                if os.access(folder, os.W_OK):
                    os.environ["HF_HOME"] = folder


def enter_working_folder(job: JobOutline) -> None:
    """Go to the first volume, unless the script lies in the image's own working folder."""
    volume = os.environ.get(FIRST_VOLUME_ENV)
    if volume and not (_holds_script(Path(), job) and not _holds_script(Path(volume), job)):
        os.chdir(volume)


def _holds_script(folder: Path, job: JobOutline) -> bool:
    words = [word for argument in job.command for word in argument.split()]
    files = [word for word in words if word.endswith((".py", ".sh"))] or words[:1]
    for flag, module in itertools.pairwise(words):
        if flag == "-m":
            files += [module.replace(".", "/") + end for end in (".py", "/__main__.py")]
    return any(not os.path.isabs(file) and os.path.isfile(folder / file) for file in files)


def ranks_of(job: JobOutline, assignment: Assignment) -> range:
    return range(assignment.node_rank * job.processes, (assignment.node_rank + 1) * job.processes)


def environments(job: JobOutline, assignment: Assignment) -> dict[int, dict[str, str]]:
    """The variables of each process to start, by its rank."""
    ranks, world_size = ranks_of(job, assignment), assignment.node_count * job.processes
    shared = {
        ATTEMPT_ENV: assignment.attempt,
        "MASTER_ADDR": assignment.leader_ip,
        "MASTER_PORT": assignment.leader_port,
    }
    variables: dict[int, dict[str, object]]
    if job.per_node:
        variables = {
            ranks[0]: {
                "PET_NNODES": assignment.node_count,
                "PET_NODE_RANK": assignment.node_rank,
                "PET_NPROC_PER_NODE": job.processes,
                "PET_MASTER_ADDR": assignment.leader_ip,
                "PET_MASTER_PORT": assignment.leader_port,
                "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": int(job.grace_seconds),
            }
        }
    else:
        variables = {
            number: {
                **dict.fromkeys(["RANK", "ROLE_RANK"], number),
                **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], world_size),
                "LOCAL_RANK": number - ranks[0],
                "LOCAL_WORLD_SIZE": job.processes,
                "GROUP_RANK": assignment.node_rank,
                "GROUP_WORLD_SIZE": assignment.node_count,
                "ROLE_NAME": "default",
                "TORCHELASTIC_RUN_ID": job.uid,
                "TORCHELASTIC_RESTART_COUNT": assignment.attempt - 1,
            }
            for number in ranks
        }
    return {
        number: {name: str(value) for name, value in (shared | own).items()}
        for number, own in variables.items()
    }


def start_workers(entry_point: str, envs: dict[int, dict[str, str]]) -> list[Child]:
    """Fork a built-in job's processes."""
    return [_fork(entry_point, number, variables) for number, variables in envs.items()]


def _fork(entry_point: str, number: int, variables: dict[str, str]) -> Child:
    forkserver = multiprocessing.get_context("forkserver")
    # Unlike a bare descriptor, a connection can be handed to a process of the forkserver.
    readers, writers = zip(*(forkserver.Pipe(duplex=False) for _ in range(2)), strict=True)
    process = forkserver.Process(target=rank.enter, args=(entry_point, variables, writers))
    process.start()
    assert process.pid is not None
    stdout, stderr = (os.dup(reader.fileno()) for reader in readers)
    for end in readers + writers:
        end.close()
    return Child(number, process.pid, lambda: process.exitcode, stdout, stderr)


def start_script(command: list[str], envs: dict[int, dict[str, str]]) -> list[Child]:
    """Start the user's command."""
    children = []
    for number, variables in envs.items():
        (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
        try:
            process = subprocess.Popen(
                command,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=stdout_end,
                stderr=stderr_end,
                start_new_session=True,
            )
        except OSError as error:
            raise causes.cannot_run(command[0], error) or error from None
        finally:
            os.close(stdout_end)
            os.close(stderr_end)
        children.append(Child(number, process.pid, process.poll, stdout, stderr))
    return children
