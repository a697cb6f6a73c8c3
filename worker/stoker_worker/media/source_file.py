"""A media file that is hashed as it is read.

The hash of a large file covers its size and the blocks that the decoder read. Nothing else can
have changed the result, so the first seconds of a long film cost only their own bytes.
"""

import io
import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any, BinaryIO

import xxhash

from stoker_worker.media.request import Digest

BLOCK_BYTES = 2**20
_WHOLE_BLOCKS = 8  # a file up to this size is read and hashed whole
_CACHED_BLOCKS = 32


class SourceFile(io.RawIOBase):
    def __init__(self, stream: BinaryIO, on_progress: Callable[[], None] = lambda: None) -> None:
        self._stream, self.on_progress = stream, on_progress
        self.size = stream.seek(0, os.SEEK_END)
        self._count = -(-self.size // BLOCK_BYTES)
        self._position = 0
        self._hashes: dict[int, bytes] = {}
        self._block = lru_cache(_CACHED_BLOCKS)(self._load)

    def digest(self) -> Digest:
        if self._count <= _WHOLE_BLOCKS:
            self._cover([(0, self._count)])
        digest = xxhash.xxh3_128(b"%d" % self.size)
        ranges: list[tuple[int, int]] = []
        for number in sorted(self._hashes):
            digest.update(self._hashes[number])
            start = ranges.pop()[0] if ranges and ranges[-1][1] == number else number
            ranges.append((start, number + 1))
        return Digest(digest.hexdigest(), [] if len(self._hashes) == self._count else ranges)

    def digest_of(self, blocks: list[tuple[int, int]]) -> Digest:
        """What `digest` gave after an earlier decode, if these blocks are unchanged."""
        self._cover(blocks or [(0, self._count)])
        return self.digest()

    def head(self, count: int) -> bytes:
        """The first bytes, wherever the position is."""
        return bytes(self._block(0)[:count])

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (0, self._position, self.size)[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fills the buffer unless the file ends: Pillow takes a short read for truncation."""
        target, done = memoryview(buffer), 0
        while done < len(target) and self._position < self.size:
            number, offset = divmod(self._position, BLOCK_BYTES)
            data = self._block(number)[offset : offset + len(target) - done]
            if not data:
                raise OSError("the file shrank while it was being read")
            target[done : done + len(data)] = data
            done += len(data)
            self._position += len(data)
        return done

    def close(self) -> None:
        self._block.cache_clear()
        self._stream.close()
        super().close()

    def _cover(self, ranges: list[tuple[int, int]]) -> None:
        for start, end in ranges:
            for number in range(start, min(end, self._count)):
                if number not in self._hashes:
                    self._load(number)

    def _load(self, number: int) -> memoryview:
        self._stream.seek(number * BLOCK_BYTES)
        data = self._stream.read(BLOCK_BYTES)
        self._hashes[number] = xxhash.xxh3_128_digest(data)
        self.on_progress()
        return memoryview(data)
