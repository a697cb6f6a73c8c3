"""What a built-in job's process does between the fork and the worker's main function."""

import faulthandler
import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait


def enter(entry_point: str, variables: dict[str, str], pipes: Sequence[Connection]) -> None:
    os.setpgid(0, 0)  # so that one signal also reaches the decoders that it starts
    os.environ.update(variables)
    for target, pipe in enumerate(pipes, start=1):
        os.dup2(pipe.fileno(), target)
        pipe.close()
    faulthandler.enable()
    # The public `is_initialized` misses a library that only asked the driver for its devices.
    if "torch" in sys.modules and sys.modules["torch"].cuda._is_in_bad_fork():
        # Some library used CUDA as it was preloaded, and CUDA does not survive a fork.
        code = f"import pkgutil; pkgutil.resolve_name({entry_point!r})()"
        os.execv(sys.executable, [sys.executable, "-X", "faulthandler", "-c", code])
    threading.Thread(target=_die_with_agent, daemon=True).start()
    pkgutil.resolve_name(entry_point)()


def _die_with_agent() -> None:
    agent = multiprocessing.parent_process()
    assert agent is not None
    wait([agent.sentinel])
    os.killpg(0, signal.SIGKILL)
