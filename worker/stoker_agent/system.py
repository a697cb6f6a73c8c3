"""Finds, inspects and ends the processes that an agent started."""

import os
import resource
import signal
from contextlib import suppress
from pathlib import Path

from stoker_api.protocol import JOB_DIR_ENV

_OOM_FILES = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"]


def marked(variable: str, value: str) -> list[int]:
    """The live processes that inherited this variable, whose value is unique to their starter.

    Unlike a process group, it also holds the orphans of a launcher that starts new sessions.
    """
    entry, found = f"{variable}={value}".encode(), []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if entry in (path / "environ").read_bytes().split(b"\0"):
                found.append(int(path.name))
    return found


def send(pid: int, number: int) -> None:
    """A negative pid names a process group."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def abort(pid: int) -> None:
    """End a process so that Python's faulthandler prints every thread's stack."""
    with suppress(OSError, AttributeError):  # a trainer's core file could fill the disk
        resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
    send(pid, signal.SIGABRT)
    send(pid, signal.SIGCONT)


def is_frozen(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"T")
    return False


def oom_kills() -> int:
    """How many of this container's processes the kernel has killed for memory."""
    for file in _OOM_FILES:
        with suppress(OSError, KeyError):
            return int(dict(map(str.split, Path(file).read_text().splitlines()))["oom_kill"])
    return 0


def reap_orphans() -> None:
    """As a container's first process we inherit orphans. Call this when no child is awaited."""
    with suppress(ChildProcessError):
        while os.getpid() == 1 and os.waitpid(-1, os.WNOHANG)[0]:
            pass


def kill_local_pod(folder: Path, agent: int) -> None:
    """End all that a local agent started, as a container's end would."""
    for pid in marked(JOB_DIR_ENV, str(folder)):
        if pid != os.getpid():
            send(pid, signal.SIGKILL)
    send(-agent, signal.SIGKILL)
