"""Frees the shared memory of processes that were killed before they could."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from stoker_api.protocol import SHARED_MEMORY_ENV

_SEMAPHORES = "sem.mp-*"  # tiny, and multiprocessing's resource tracker expects to find them


class SharedMemory:
    """Its files count towards the pod's memory, so they could get the next attempt killed.

    What is there at the start is the agent's, or was put there on purpose by an init container.
    """

    def __init__(self) -> None:
        self._folder = os.environ.get(SHARED_MEMORY_ENV)
        self._kept = self._entries()

    def remove_leftovers(self) -> None:
        for path in self._entries() - self._kept:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            elif not path.match(_SEMAPHORES):
                with suppress(OSError):
                    path.unlink()

    def _entries(self) -> set[Path]:
        return set(Path(self._folder).iterdir()) if self._folder else set()
