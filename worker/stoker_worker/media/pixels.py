"""Pixels on their way from a decoder to a worker: an unnamed file in memory, mapped by both.

The kernel frees it when the last process lets go, however that process ends.
"""

import mmap
import os
import tempfile
from typing import TYPE_CHECKING, BinaryIO

from stoker_worker.media.request import Cut

if TYPE_CHECKING:
    import numpy as np


def new_pixel_file() -> BinaryIO:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("stoker-pixels"), "w+b")
    return tempfile.TemporaryFile()


def map_pixels(descriptor: int, cut: Cut) -> "np.ndarray":
    """uint8 [frames, height, width, 3], without a copy."""
    import numpy as np  # which a decoder of images can start without

    shape = (cut.frames, cut.height, cut.width, 3)
    return np.frombuffer(mmap.mmap(descriptor, int(np.prod(shape))), np.uint8).reshape(shape)
