"""A remote file as a seekable stream."""

import io
import os
from typing import Any, BinaryIO

from stoker_worker.storage.base import Store

_READ_AHEAD_BYTES = 2**20


def open_by_range(store: Store, key: str, size: int) -> BinaryIO:
    return io.BufferedReader(_RangeReader(store, key, size), _READ_AHEAD_BYTES)


class _RangeReader(io.RawIOBase):
    """The file interface that pyarrow and PyAV expect."""

    def __init__(self, store: Store, key: str, size: int) -> None:
        self._store, self._key, self._size = store, key, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, length: int) -> bytes:
        length = max(0, min(length, self._size - self._position))
        data = self._store.read_range(self._key, self._position, length)
        self._position += len(data)
        return data
