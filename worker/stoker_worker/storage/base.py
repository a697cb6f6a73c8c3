"""What every storage backend does."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

Buffer = bytes | bytearray | memoryview
# Each kind of bucket, and how the names of the variables with its keys start.
BUCKET_VARIABLES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
HUB_SCHEME = "hf"
_ABSOLUTE_STARTS = ("/", *(f"{scheme}://" for scheme in (*BUCKET_VARIABLES, HUB_SCHEME)))
_CHUNK_BYTES = 16 * 2**20


def is_absolute(path: str) -> bool:
    return path.startswith(_ABSOLUTE_STARTS)


class Entry(NamedTuple):
    key: str
    size: int
    version: str  # the modification time on disk, the ETag in a bucket


class Store(ABC):
    """Files under a folder or a bucket's prefix, named by keys with `/` between their parts.

    Safe to share between threads. Every failure is an OSError: FileNotFoundError and
    PermissionError where they apply. A write is whole or absent, and durable once it returns.
    """

    url: str

    def locate(self, key: str) -> str:
        """A key's full path or URL, which `open_store` and `open_file` take."""
        return f"{self.url.rstrip('/')}/{key}" if key else self.url

    def resolve(self, path: str) -> str:
        """As `locate`, for a path that a user wrote, which may name a file elsewhere."""
        return path if is_absolute(path) else self.locate(path)

    @abstractmethod
    def child(self, prefix: str) -> "Store": ...

    @abstractmethod
    def open(self, key: str) -> BinaryIO:
        """A seekable reader that fetches only what is read."""

    @abstractmethod
    def read(self, key: str) -> bytes: ...

    @abstractmethod
    def read_range(self, key: str, start: int, length: int) -> bytes: ...

    @abstractmethod
    def write(self, key: str, data: Buffer | Iterable[Buffer]) -> None:
        """Create or replace a file."""

    @abstractmethod
    def create(self, key: str, data: Buffer) -> bool:
        """Create a file unless it exists. Of many callers, at most one gets True."""

    @abstractmethod
    def stat(self, key: str) -> Entry | None: ...

    @abstractmethod
    def list(self, prefix: str = "") -> Iterator[Entry]:
        """Every file under a folder, at any depth, in no order, keyed from this store's root.

        A missing folder is empty. Any other failure raises: a listing is never partial.
        """

    @abstractmethod
    def move(self, source: str, target: str) -> None:
        """Replace `target`. After a crash in a bucket, both may exist."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """A missing file is no error."""

    @abstractmethod
    def delete_tree(self, prefix: str) -> None:
        """Delete a folder with all that it holds. A missing folder is no error."""

    def exists(self, key: str) -> bool:
        return self.stat(key) is not None

    def local_path(self, key: str = "") -> Path | None:
        """Where a file lies, if this store is on disk."""
        return None

    def upload(self, key: str, file: Path) -> None:
        with file.open("rb") as stream:
            self.write(key, iter(lambda: stream.read(_CHUNK_BYTES), b""))
