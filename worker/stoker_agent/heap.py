"""Makes glibc's allocator reuse the memory of large tensors, for jobs that compute on a CPU.

By default each one goes back to the kernel, which zeroes it again for the next.
"""

import ctypes
import os
from contextlib import suppress

_TUNABLES_ENV = "GLIBC_TUNABLES"
# Aligning a tensor leaves a scrap on either side. While these caches hold the scraps, the freed
# block cannot merge with them, so it is too small for its successor and the heap grows for ever.
_NO_CACHES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def prepare_for_new_processes() -> None:
    """glibc reads these settings only as a program starts."""
    os.environ[_TUNABLES_ENV] = ":".join(filter(None, [os.environ.get(_TUNABLES_ENV), _NO_CACHES]))


def keep_large_blocks() -> None:
    """Does nothing in a process that was not prepared for it."""
    if os.environ.get(_TUNABLES_ENV, "").endswith(_NO_CACHES):
        with suppress(OSError, AttributeError):
            libc = ctypes.CDLL("libc.so.6")
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
