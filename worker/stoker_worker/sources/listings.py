"""What each shard holds, kept in the output so that an unchanged shard is not opened again."""

import json
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from stoker_worker.dataset.index import key_of
from stoker_worker.sources.sample import SourcePath
from stoker_worker.storage import STATE_FOLDER, Store

_FOLDER = f"{STATE_FOLDER}/listings"
_FORMAT = "1"  # raise it when the same shard would give another listing
_REMOTE_THREADS = 16

Listing = dict[str, Any]


class Listings:
    """Only a saving: a listing that is lost or damaged is made again."""

    def __init__(
        self, source: Store, output: Store, may_write: bool, beat: Callable[[], None]
    ) -> None:
        self._source, self._output, self._may_write, self._beat = source, output, may_write, beat
        self._kept = {entry.key for entry in output.list(_FOLDER)}
        self._used: set[str] = set()

    def of(
        self, shards: Iterable[SourcePath], read: Callable[[SourcePath], Listing], *asked: str
    ) -> Iterator[tuple[SourcePath, Listing]]:
        """In order. `asked` is whatever, besides the shard, decides what `read` gives."""
        if self._source.local_path() is not None:
            for shard in shards:  # on a disk, threads would only compete for the interpreter
                yield shard, self._listing(shard, read, asked)
                self._beat()
            return
        ahead: deque[tuple[SourcePath, Future[Listing]]] = deque()
        threads = ThreadPoolExecutor(_REMOTE_THREADS)
        try:
            for shard in shards:
                ahead.append((shard, threads.submit(self._listing, shard, read, asked)))
                if len(ahead) == _REMOTE_THREADS:
                    yield self._await(*ahead.popleft())
            while ahead:
                yield self._await(*ahead.popleft())
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def prune(self) -> None:
        """Once the whole source has been read."""
        for key in self._kept - self._used if self._may_write else ():
            self._output.delete(key)

    def _await(self, shard: SourcePath, listing: Future[Listing]) -> tuple[SourcePath, Listing]:
        self._beat()
        while not wait([listing], timeout=1).done:
            self._beat()
        return shard, listing.result()

    def _listing(
        self, shard: SourcePath, read: Callable[[SourcePath], Listing], asked: tuple[str, ...]
    ) -> Listing:
        key = f"{_FOLDER}/{key_of(_FORMAT, *shard, *asked)}"
        self._used.add(key)
        if key in self._kept:
            with suppress(FileNotFoundError, zlib.error):
                return json.loads(zlib.decompress(self._output.read(key)))
        listing = read(shard)
        if self._may_write:
            with suppress(OSError):  # it would pass for a fault of the source
                self._output.write(key, zlib.compress(json.dumps(listing).encode(), 1))
                self._kept.add(key)
        return listing
