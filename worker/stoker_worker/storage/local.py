"""Storage on a disk or a mounted volume."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from stoker_api.protocol import BadInput
from stoker_worker.storage.base import Buffer, Entry, Store

_PARTIAL_SUFFIX = ".stoker-partial"
_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL)


class LocalStore(Store):
    def __init__(self, folder: str | Path) -> None:
        self.url = str(Path(folder).expanduser().absolute())

    def child(self, prefix: str) -> "LocalStore":
        return LocalStore(self._path(prefix))

    def local_path(self, key: str = "") -> Path:
        return Path(self._path(key))

    def open(self, key: str) -> BinaryIO:
        return open(self._path(key), "rb")

    def read(self, key: str) -> bytes:
        with self.open(key) as stream:
            return stream.read()

    def read_range(self, key: str, start: int, length: int) -> bytes:
        with self.open(key) as stream:
            stream.seek(start)
            return stream.read(length)

    def write(self, key: str, data: Buffer | Iterable[Buffer]) -> None:
        path = self._path(key)
        with _staged_beside(path, data) as partial:
            os.replace(partial, path)

    def create(self, key: str, data: Buffer) -> bool:
        path = self._path(key)
        with _staged_beside(path, data) as partial:
            try:
                os.link(partial, path)
            except FileExistsError:
                # NFS reports this for a link that it made, if its first reply was lost.
                return os.stat(partial).st_nlink == 2
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                raise BadInput(
                    "StorageNotAtomic",
                    f"The file system at {self.url} has no hard links, so it cannot create a file "
                    "atomically. Use another volume, or in place of a mounted bucket its "
                    "s3://, gs:// or az:// address.",
                ) from error
        return True

    def stat(self, key: str) -> Entry | None:
        try:
            info = os.stat(self._path(key))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return None if stat.S_ISDIR(info.st_mode) else _entry(key, info)

    def list(self, prefix: str = "") -> Iterator[Entry]:
        folder = self._path(prefix)
        try:
            info = os.stat(folder)
        except (FileNotFoundError, NotADirectoryError):
            return
        if stat.S_ISDIR(info.st_mode):
            yield from _walk(folder, f"{prefix.rstrip('/')}/" if prefix else "", {_inode(info)})

    def move(self, source: str, target: str) -> None:
        path = self._path(target)
        _make_folder(os.path.dirname(path))
        os.replace(self._path(source), path)
        _sync_folder(os.path.dirname(path))

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path(key))

    def delete_tree(self, prefix: str) -> None:
        folder = self._path(prefix)
        while os.path.lexists(folder):
            try:
                shutil.rmtree(folder)
            except OSError as error:  # another process may be adding or removing files
                if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                    raise

    def _path(self, key: str) -> str:
        return os.path.join(self.url, key)


def _walk(folder: str, prefix: str, ancestors: set[tuple[int, int]]) -> Iterator[Entry]:
    """Follows links, as people build datasets from them, but not around a loop."""
    with os.scandir(folder) as scan:
        items = [item for item in scan if not item.name.endswith(_PARTIAL_SUFFIX)]
    while items:
        item = items.pop()  # each keeps its stat, which adds up in a folder of a million files
        try:
            info = item.stat()
        except OSError as error:
            if item.is_symlink():  # broken: listed, so that reading it fails by name
                yield Entry(prefix + item.name, 0, "")
            elif error.errno != errno.ENOENT:
                raise
            continue
        if not stat.S_ISDIR(info.st_mode):
            yield _entry(prefix + item.name, info)
        elif _inode(info) not in ancestors and _may_hold_data(item):
            yield from _walk(item.path, f"{prefix}{item.name}/", ancestors | {_inode(info)})


def _may_hold_data(folder: os.DirEntry[str]) -> bool:
    return folder.name != "lost+found"  # at the top of most volumes, and open to root alone


def _inode(info: os.stat_result) -> tuple[int, int]:
    return info.st_dev, info.st_ino


def _entry(key: str, info: os.stat_result) -> Entry:
    return Entry(key, info.st_size, str(info.st_mtime_ns))


@contextmanager
def _staged_beside(path: str, data: Buffer | Iterable[Buffer]) -> Iterator[str]:
    """A durable temporary file, for the caller to rename or link to `path`."""
    folder = os.path.dirname(path)
    _make_folder(folder)
    partial = os.path.join(folder, f".{uuid.uuid4().hex}{_PARTIAL_SUFFIX}")
    try:
        with open(partial, "xb") as stream:
            stream.writelines([data] if isinstance(data, Buffer) else data)
            stream.flush()
            os.fsync(stream.fileno())
        yield partial
    finally:
        with suppress(OSError):
            os.unlink(partial)
    _sync_folder(folder)


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folder(os.path.dirname(folder))
        with suppress(FileExistsError):
            os.mkdir(folder)
        _sync_folder(os.path.dirname(folder))


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)
