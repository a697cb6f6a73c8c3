"""Where a file's bytes are: in a file of its own, or inside a tar or Parquet shard.

A member of a shard has a path as if the shard were a folder. That path is only a label. Its bytes
are found by the place that its version records, so its name never reaches the storage.
"""

import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO

from stoker_worker.storage import Entry, Store, open_file

_APART = "\0"  # the one character that no file's name holds


def version_of(entry: Entry) -> str:
    return f"{entry.size}:{entry.version}"


def byte_range(start: int, size: int) -> str:
    """A place in a tar file."""
    return f"bytes {start} {size}"


def cell(row_group: int, row: int, column: str) -> str:
    """A place in a Parquet file. `row` counts from the start of its group."""
    return f"cell {row_group} {row} {column}"


def member_version(shard: str, shard_version: str, place: str) -> str:
    """It also says how many parts of the member's path are the shard's."""
    return f"{shard_version}{_APART}{shard.count('/') + 1}{_APART}{place}"


def locate(source: Store, path: str, version: str) -> str:
    """What `open_location` takes. It ends in the file's name, so it has the same suffix."""
    if _APART not in version:
        return source.resolve(path)
    shard_version, depth, place = version.split(_APART, 2)
    *shard, name = path.split("/", int(depth))
    return _APART.join([source.locate("/".join(shard)), shard_version, place, f"/{name}"])


def open_location(location: str, on_progress: Callable[[], None] = lambda: None) -> BinaryIO:
    if _APART not in location:
        store, key = open_file(location)
        return store.open(key)
    shard, version, place, _ = location.split(_APART, 3)
    store, key = open_file(shard)
    entry = store.stat(key)
    if entry is None or version_of(entry) != version:  # the place may hold another sample by now
        raise FileNotFoundError("its shard changed after it was listed: run the job again")
    kind, first, second, *column = place.split(" ", 3)
    if kind == "bytes":
        return io.BufferedReader(RangeReader(store, key, int(first), int(second)))
    from stoker_worker.media.parquet_cells import read_cell  # pyarrow is slow to import

    def open_shard() -> RangeReader:
        return RangeReader(store, key, 0, entry.size, on_progress)

    data = read_cell(f"{shard} {version}", open_shard, int(first), int(second), column[0])
    return io.BytesIO(data)


class RangeReader(io.RawIOBase):
    """A part of a stored file, as a file. It fetches only what is read."""

    def __init__(
        self,
        store: Store,
        key: str,
        start: int,
        size: int,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._store, self._key, self._start, self._size = store, key, start, size
        self._position, self._on_progress = 0, on_progress
        # pyarrow raises OSError for a damaged file too. This tells the two apart.
        self.storage_failed = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._size)[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        if length <= 0:
            return 0
        try:
            data = self._store.read_range(self._key, self._start + self._position, length)
        except OSError:
            self.storage_failed = True
            raise
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        self._on_progress()
        return len(data)
