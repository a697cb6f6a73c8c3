"""Storage in a bucket: on S3, Google Cloud Storage or Azure Blob Storage."""

import random
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, BinaryIO

from obstore import exceptions

from stoker_api.protocol import BadInput
from stoker_worker.storage.base import Buffer, Entry, Store
from stoker_worker.storage.clouds import CLOUDS
from stoker_worker.storage.ranges import open_by_range

_SINGLE_UPLOAD_BYTES = 64 * 2**20
# S3 and Google take 10,000 parts, so this allows files of 320 GiB.
_PART_BYTES = 32 * 2**20
_PAGE_KEYS = 1000
_CONFLICT_WAITS = (0.05, 0.1, 0.2, 0.5, 1, 2, 4, 8)  # in seconds
_COPY_WAITS = (0.1, 0.5, 1, 2, 4, *[10] * 30)


class _Conflict(OSError):
    """Another request for the key was under way. That one may have failed too."""


class _InvalidKey(FileNotFoundError):
    """A bucket allows `//`, `..` and control characters in a key, but obstore cannot ask for it."""


class _InvalidKeyOnPage(OSError):
    """obstore gives none of a listing's page if it holds such a key."""


class BucketStore(Store):
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        scheme, _, path = url.partition("://")
        self._cloud = CLOUDS[scheme]
        self._bucket, _, prefix = path.rstrip("/").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        if not self._bucket or "@" in self._bucket:
            message = f"{url} names no bucket or container. Write it as {scheme}://name/folder."
            raise BadInput("UnknownStorage", message)
        try:
            with self._as_os_errors(""):
                self._client = self._cloud.client(self._bucket)
        except OSError as error:
            cure = f"Correct the workers' {self._cloud.variables}* variables"
            if scheme == "az":
                cure += ", which must include AZURE_STORAGE_ACCOUNT_NAME"
            raise BadInput("UnknownStorage", f"Cannot connect to {error}. {cure}.") from None

    def child(self, prefix: str) -> "BucketStore":
        return BucketStore(self.locate(prefix))

    def open(self, key: str) -> BinaryIO:
        return open_by_range(self, key, self._head(key).size)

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
        for seconds in _CONFLICT_WAITS:
            with suppress(_Conflict):
                return self._create(key, data)
            time.sleep(random.uniform(0, seconds))  # at random, so that the racers draw apart
        return self._create(key, data)

    def stat(self, key: str) -> Entry | None:
        with suppress(FileNotFoundError):
            return self._head(key)
        return None

    def list(self, prefix: str = "") -> Iterator[Entry]:
        """A file whose key cannot be asked for is listed with size 0, as a broken link is."""
        # A console makes a folder as an empty object, whose key loses its last slash here.
        seen = {prefix}
        try:
            yield from _unseen(self._pages(prefix), seen)
        except _InvalidKeyOnPage as error:
            if not self._cloud.every_key:
                raise OSError(f"{error}. Rename that file") from None
            yield from _unseen(self._around_invalid_keys(prefix, seen), seen)

    def move(self, source: str, target: str) -> None:
        with self._as_os_errors(source):
            self._client.copy(self._prefix + source, self._prefix + target, overwrite=True)
        if self._cloud.copies_in_background:
            self._await_copy(source, target)
        self.delete(source)

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self._as_os_errors(key):
            self._client.delete(self._prefix + key)

    def delete_tree(self, prefix: str) -> None:
        keys = [entry.key for entry in self.list(prefix) if entry.version]
        try:
            if keys:
                with self._as_os_errors(prefix):
                    self._client.delete([self._prefix + key for key in keys])
        except FileNotFoundError:  # Google and Azure stop at a file that is gone already
            with ThreadPoolExecutor(32) as pool:
                [*pool.map(self.delete, keys)]

    def _await_copy(self, source: str, target: str) -> None:
        size = self._head(source).size
        for seconds in _COPY_WAITS:
            if self._head(target).size == size:
                return
            time.sleep(seconds)
        raise TimeoutError(f"{self.locate(source)}: its copy to {target} has not ended")

    def _create(self, key: str, data: Buffer) -> bool:
        try:
            with self._as_os_errors(key):
                self._client.put(self._prefix + key, bytes(data), mode="create")
        except FileExistsError:
            return False
        return True

    def _pages(self, prefix: str, after: str | None = None) -> Iterator[Entry]:
        folder, offset = self._prefix + prefix or None, after and self._prefix + after
        with self._as_os_errors(prefix):
            for page in self._client.list(folder, offset=offset, chunk_size=_PAGE_KEYS):
                yield from map(self._entry, page)

    def _around_invalid_keys(self, prefix: str, seen: set[str]) -> Iterator[Entry]:
        """Asks for a spoilt page's files one by one, and goes on by pages after it."""
        assert self._cloud.every_key
        paths = self._cloud.every_key(self._bucket, self._prefix + prefix)
        keys = (key for path in paths if (key := path.removeprefix(self._prefix)) not in seen)
        with ThreadPoolExecutor(32) as pool:
            while page := [*islice(keys, _PAGE_KEYS)]:
                yield from filter(None, pool.map(self._listed_entry, page))
                with suppress(_InvalidKeyOnPage, _InvalidKey):
                    yield from self._pages(prefix, after=page[-1])

    def _listed_entry(self, key: str) -> Entry | None:
        try:
            return self._head(key)
        except _InvalidKey:
            return Entry(key, 0, "")
        except FileNotFoundError:
            return None

    def _head(self, key: str) -> Entry:
        with self._as_os_errors(key):
            return self._entry(self._client.head(self._prefix + key))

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
        except ValueError as error:
            if not str(error).startswith("Could not parse path"):
                raise
            cause = "a key cannot hold //, a control character, or . or .. as a folder"
            raise _InvalidKey(f"{self.locate(key)}: {cause}") from None


def _unseen(entries: Iterable[Entry], seen: set[str]) -> Iterator[Entry]:
    for entry in entries:
        if entry.key not in seen:
            seen.add(entry.key)
            yield entry


def _os_error_type(error: Exception) -> type[OSError]:
    # obstore reads every 409 as "already exists", which only this one of Azure's means.
    if "status code: 409 Conflict" in str(error):
        return FileExistsError if "BlobAlreadyExists" in str(error) else _Conflict
    if str(error).startswith("Encountered object with invalid path"):
        return _InvalidKeyOnPage
    if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
        return FileExistsError
    # A failed listing is a generic error, whatever its status.
    if isinstance(error, FileNotFoundError) or "404 Not Found" in str(error):
        return FileNotFoundError
    denied = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
    is_refused = any(status in str(error) for status in ("401 Unauthorized", "403 Forbidden"))
    return PermissionError if isinstance(error, denied) or is_refused else OSError


def _parts(data: Buffer | Iterable[Buffer]) -> Iterator[bytes]:
    for buffer in [data] if isinstance(data, Buffer) else data:
        view = memoryview(buffer)
        for start in range(0, view.nbytes, _PART_BYTES):
            yield bytes(view.cast("B")[start : start + _PART_BYTES])
