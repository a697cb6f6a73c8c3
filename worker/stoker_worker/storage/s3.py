"""Storage on S3, configured by the standard AWS_* variables."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, BinaryIO

from obstore import exceptions
from obstore.store import S3Store as Client

from stoker_worker.storage.base import Buffer, Entry, Store

_READ_AHEAD_BYTES = 2**20
_SINGLE_UPLOAD_BYTES = 64 * 2**20
# S3 takes 10,000 parts, so this allows files of 320 GiB.
_PART_BYTES = 32 * 2**20


class S3Store(Store):
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        bucket, _, prefix = self.url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        settings = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
        with self._as_os_errors(""):
            self._client = _client(bucket, settings)

    def child(self, prefix: str) -> "S3Store":
        return S3Store(self.locate(prefix))

    def open(self, key: str) -> BinaryIO:
        with self._as_os_errors(key):
            size = self._client.head(self._prefix + key)["size"]
        return io.BufferedReader(_RangeReader(self, key, size), _READ_AHEAD_BYTES)

    def read(self, key: str) -> bytes:
        with self._as_os_errors(key):
            return bytes(self._client.get(self._prefix + key).bytes())

    def read_range(self, key: str, start: int, length: int) -> bytes:
        if length == 0:
            return b""
        with self._as_os_errors(key):
            return bytes(self._client.get_range(self._prefix + key, start=start, length=length))

    def write(self, key: str, data: Buffer | Iterable[Buffer]) -> None:
        small = isinstance(data, Buffer) and memoryview(data).nbytes <= _SINGLE_UPLOAD_BYTES
        with self._as_os_errors(key):
            self._client.put(
                self._prefix + key,
                bytes(data) if small else _parts(data),  # type: ignore[arg-type]
                use_multipart=not small,
                chunk_size=_PART_BYTES,
                max_concurrency=4,
            )

    def create(self, key: str, data: Buffer) -> bool:
        try:
            with self._as_os_errors(key):
                self._client.put(self._prefix + key, bytes(data), mode="create")
        except FileExistsError:
            return False
        return True

    def stat(self, key: str) -> Entry | None:
        with suppress(FileNotFoundError), self._as_os_errors(key):
            return self._entry(self._client.head(self._prefix + key))
        return None

    def list(self, prefix: str = "") -> Iterator[Entry]:
        with self._as_os_errors(prefix):
            for page in self._client.list(self._prefix + prefix or None, chunk_size=1000):
                # A console makes a folder as an empty object, whose key loses its last slash here.
                yield from (entry for entry in map(self._entry, page) if entry.key != prefix)

    def move(self, source: str, target: str) -> None:
        with self._as_os_errors(source):
            self._client.rename(self._prefix + source, self._prefix + target, overwrite=True)

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self._as_os_errors(key):
            self._client.delete(self._prefix + key)

    def delete_tree(self, prefix: str) -> None:
        if paths := [self._prefix + entry.key for entry in self.list(prefix)]:
            with self._as_os_errors(prefix):
                self._client.delete(paths)

    def _entry(self, meta: Any) -> Entry:
        version = (meta["e_tag"] or "").strip('"') or meta["last_modified"].isoformat()
        return Entry(meta["path"][len(self._prefix) :], meta["size"], version)

    @contextmanager
    def _as_os_errors(self, key: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError) as error:
            cause = str(error).partition("\n\nDebug source")[0]
            raise _os_error_type(error)(f"{self.locate(key)}: {cause}") from None


def _os_error_type(error: Exception) -> type[OSError]:
    if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
        return FileExistsError
    # A failed listing is a generic error, whatever its status.
    if isinstance(error, FileNotFoundError) or "404 Not Found" in str(error):
        return FileNotFoundError
    denied = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
    return (
        PermissionError if isinstance(error, denied) or "403 Forbidden" in str(error) else OSError
    )


@cache
def _client(bucket: str, settings: tuple[tuple[str, str], ...]) -> Client:
    """One connection pool for each bucket. The client reads `settings` from the environment."""
    plain_http = any("ENDPOINT" in name and value.startswith("http://") for name, value in settings)
    return Client(
        bucket,
        client_options={"allow_http": plain_http, "timeout": timedelta(minutes=5)},
        retry_config={"max_retries": 10, "retry_timeout": timedelta(minutes=2)},
    )


def _parts(data: Buffer | Iterable[Buffer]) -> Iterator[bytes]:
    for buffer in [data] if isinstance(data, Buffer) else data:
        view = memoryview(buffer)
        for start in range(0, view.nbytes, _PART_BYTES):
            yield bytes(view.cast("B")[start : start + _PART_BYTES])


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
