"""Imported by the forkserver alone, to import what every later process needs."""

import atexit
import gc
import importlib
import os
from contextlib import suppress

from stoker_agent.launch import PRELOAD_ENV

# Imports make millions of objects and no garbage. Frozen, they also stay shared after a fork.
gc.disable()
for module in os.environ.get(PRELOAD_ENV, "").split():
    with suppress(Exception):  # the rank that needs it meets the same error, and reports it
        importlib.import_module(module)
gc.freeze()
gc.enable()


@atexit.register
def _skip_the_teardown(forkserver: int = os.getpid()) -> None:
    """Unloading torch takes half a second, for which `stoker run` would wait."""
    if os.getpid() == forkserver:
        os._exit(0)
