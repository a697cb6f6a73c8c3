"""The files under `samples/`, which are only ever added to."""

import posixpath
from itertools import count

from stoker_worker.storage import STATE_FOLDER, Store

SAMPLED = f"{STATE_FOLDER}/sampled"  # a folder for each step, which records its samples


def add_sample(output: Store, name: str, data: bytes) -> str:
    """Returns its key. A file of that name with other content stays, and this one gets a number."""
    stem, suffix = posixpath.splitext(f"samples/{name}")
    keys = (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
    return next(key for key in keys if output.create(key, data) or output.read(key) == data)


def forget_samples_after(output: Store, step: int) -> None:
    """Steps that are trained again are sampled again."""
    for entry in list(output.list(SAMPLED)):
        if int(entry.key.split("/")[-2]) > step:
            output.delete(entry.key)
