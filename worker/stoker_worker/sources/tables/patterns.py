"""The files that a name or a pattern such as `data/train-*.parquet` stands for."""

import glob
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from stoker_api.protocol import BadInput
from stoker_worker.storage import open_file, open_store
from stoker_worker.storage.base import HUB_SCHEME

_WILDCARD = re.compile(r"[*?\[]")


def matching_files(location: str, outside: str) -> list[str]:
    """In the order of their names. A pattern matches nothing in the folder `outside`.

    As in a shell, `*` stays within one folder, `**` crosses any number, and neither matches a
    name that starts with a dot. A file that has the very name is taken alone.
    """
    if not (wildcard := _WILDCARD.search(location)):
        if location.startswith(f"{HUB_SCHEME}://"):
            _refuse_folder(location)
        return [location]
    start = location.rfind("/", 0, wildcard.start()) + 1
    folder, pattern = open_store(location[:start] or "."), location[start:]
    try:
        store, name = open_file(location)
        if store.exists(name):
            return [location]
        if root := folder.local_path():  # a listing would walk every folder of the volume
            found = glob.glob(pattern, root_dir=root, recursive=True)
            keys = [key for key in found if not (root / key).is_dir()]
        else:
            listed = (entry.key for entry in folder.list() if entry.size)
            keys = [key for key in listed if _matches(key.split("/"), pattern.split("/"))]
    except FileNotFoundError:
        keys = []
    except PermissionError as error:
        raise BadInput("InputNotReadable", f"{location} cannot be listed: {error}.") from error
    excluded = canonical(outside) + "/"
    files = [folder.locate(key) for key in sorted(set(keys))]
    if files := [file for file in files if not canonical(file).startswith(excluded)]:
        return files
    raise BadInput(
        "InputNotFound",
        f"No file matches {folder.locate(pattern)}. Correct the pattern, or mount the volume that "
        "holds the files. `*` stays within one folder, and `**/` crosses any number.",
    )


def canonical(location: str) -> str:
    """One spelling for each file."""
    return location if "://" in location else os.path.realpath(os.path.expanduser(location))


def _refuse_folder(location: str) -> None:
    """A dataset's folders hold several splits, and only the user knows which one is meant."""
    store = open_store(location)
    if not store.exists("") and (keys := sorted(entry.key for entry in store.list())):
        keys = [key for key in keys if not key.startswith(".") and not key.endswith(".md")]
        raise BadInput(
            "InputNotFound",
            f"{location} is a folder. Add a file's path to it, or a pattern such as "
            f"data/train-*.parquet. It holds: {', '.join(keys[:8])}{', ...' * (len(keys) > 8)}.",
        )


def _matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    if not names or not patterns:
        return not names and not patterns
    is_hidden = names[0].startswith(".") and not patterns[0].startswith(".")
    if patterns[0] != "**":
        fits = not is_hidden and fnmatchcase(names[0], patterns[0])
        return fits and _matches(names[1:], patterns[1:])
    rest = patterns[1:] or ["*"]
    return _matches(names, rest) or (not is_hidden and _matches(names[1:], patterns))
