"""One media file out of a Parquet column, a page at a time.

Parquet cannot seek to a row inside a row group. Samples come in the file's order, so a decoder
keeps its place in the group and reads on from there.
"""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stoker_worker.media.request import Unusable

_READ_BYTES = 2**20
_MAX_CURSORS = 10  # a sample's target, its mask and eight references


class _Cursor:
    def __init__(self, stream: Any, row_group: int, column: str) -> None:
        file = pq.ParquetFile(stream, buffer_size=_READ_BYTES, pre_buffer=False)
        self._batches = file.iter_batches(1, [row_group], [column], use_threads=False)
        self.row = -1

    def advance_to(self, row: int) -> bytes:
        while self.row < row:
            self._batch = next(self._batches)
            self.row += 1
        value = self._batch.column(0)[0]
        if value.is_valid and pa.types.is_struct(value.type):
            value = value["bytes"]
        if not value.is_valid:
            raise Unusable("its row holds no bytes")
        return value.as_py()


# By column, with the file and the row group that each is in. A decoder has one thread.
_cursors: dict[str, tuple[tuple[str, int], _Cursor]] = {}


def read_cell(
    file_id: str, open_file: Callable[[], Any], row_group: int, row: int, column: str
) -> bytes:
    """`file_id` changes whenever the file does."""
    group, cursor = _cursors.pop(column, (None, None))  # so that one that fails is not kept
    if cursor is None or group != (file_id, row_group) or cursor.row > row:
        cursor = _Cursor(open_file(), row_group, column)
    data = cursor.advance_to(row)
    if len(_cursors) >= _MAX_CURSORS:
        _cursors.clear()
    _cursors[column] = (file_id, row_group), cursor
    return data
