"""Rows in FastVideo's Parquet layout, with our own columns after its."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stoker_worker.dataset.index import Row
from stoker_worker.dataset.tensors import LATENT, TEXT
from stoker_worker.storage import Buffer, Store

if TYPE_CHECKING:
    import torch


class StoredTensor(NamedTuple):
    """A tensor as it is stored: little-endian, in C order."""

    data: Buffer
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, tensor: "torch.Tensor") -> "StoredTensor":
        import torch

        data = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
        return cls(data, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))

    def to_torch(self) -> "torch.Tensor":
        import torch

        flat = torch.from_numpy(np.frombuffer(self.data, np.uint8).copy())
        return flat.view(getattr(torch, self.dtype)).view(self.shape)


StoredTensors = dict[str, StoredTensor]
_ABSENT = StoredTensor(b"", (), "")  # FastVideo's loader raises on a null
_FASTVIDEO_TENSORS = (LATENT, TEXT, "clip_feature", "first_frame_latent", "pil_image")
_TENSOR_TYPES = {"bytes": pa.binary(), "shape": pa.list_(pa.int64()), "dtype": pa.string()}
_FASTVIDEO_COLUMNS = {
    "file_name": pa.string(),
    "caption": pa.string(),
    "media_type": pa.string(),
    "width": pa.int64(),
    "height": pa.int64(),
    "num_frames": pa.int64(),
    "duration_sec": pa.float64(),
    "fps": pa.float64(),
}
_OWN_COLUMNS = {
    "sample_id": pa.string(),
    "pixel_frames": pa.int64(),
    "start_sec": pa.float64(),
    "original_width": pa.int64(),
    "original_height": pa.int64(),
    "crop_box": pa.list_(pa.int64()),
    "flipped": pa.bool_(),
}


class Content(NamedTuple):
    """All that one row holds."""

    sample_id: str
    file: str
    caption: str
    row: Row
    tensors: Mapping[str, StoredTensor]


def write_rows(contents: list[Content]) -> memoryview:
    """A file with one row to a row group, since FastVideo reads a whole group for each sample."""
    names = {name for content in contents for name in content.tensors}
    if "first_frame_latent" in names:
        names.update(_FASTVIDEO_TENSORS)
    schema = _schema(names)
    values = [_values(content, names) for content in contents]
    table = pa.table([_column(field, values) for field in schema], schema=schema)
    # Sized in advance: growing a buffer of hundreds of megabytes copies it many times.
    buffer = pa.allocate_buffer(2 * table.nbytes + 512 * len(schema) * (len(contents) + 8))
    sink = pa.FixedSizeBufferWriter(buffer)
    pq.write_table(
        table,
        sink,
        row_group_size=1,
        compression="none",  # floats barely compress, and training reads every row many times
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    return memoryview(buffer)[: sink.tell()]


def _schema(tensors: set[str]) -> pa.Schema:
    def columns(names: Iterable[str]) -> dict[str, pa.DataType]:
        return {f"{name}_{end}": kind for name in names for end, kind in _TENSOR_TYPES.items()}

    theirs = columns(name for name in _FASTVIDEO_TENSORS if name in tensors)
    ours = columns(sorted(tensors.difference(_FASTVIDEO_TENSORS)))
    return pa.schema({"id": pa.string()} | theirs | _FASTVIDEO_COLUMNS | ours | _OWN_COLUMNS)


def _values(content: Content, names: set[str]) -> dict[str, Any]:
    row, shape = content.row, content.tensors[LATENT].shape
    values: dict[str, Any] = {
        "id": row.id(content.sample_id),
        "file_name": content.file,
        "caption": content.caption,
        "media_type": "video" if row.video else "image",
        "width": row.width,
        "height": row.height,
        "num_frames": shape[1] if len(shape) == 4 else 1,  # FastVideo counts latent frames
        "duration_sec": row.frames / row.fps if row.fps else 0.0,
        "fps": row.fps,
        "sample_id": content.sample_id,
        "pixel_frames": row.frames,
        "start_sec": row.start,
        "original_width": row.source[0],
        "original_height": row.source[1],
        "crop_box": row.box,
        "flipped": row.flip,
    }
    for name in names:
        tensor = content.tensors.get(name, _ABSENT)
        values |= {f"{name}_{end}": part for end, part in zip(_TENSOR_TYPES, tensor, strict=True)}
    return values


def _column(field: pa.Field, rows: list[dict[str, Any]]) -> pa.Array | pa.ChunkedArray:
    values = [row[field.name] for row in rows]
    if field.type != pa.binary():
        return pa.array(values, field.type)
    return pa.chunked_array([_without_copy(pa.py_buffer(data)) for data in values], pa.binary())


def _without_copy(data: pa.Buffer) -> pa.Array:
    offsets = pa.py_buffer(np.array([0, data.size], np.int32))
    return pa.Array.from_buffers(pa.binary(), 1, [None, offsets, data])


def sample_ids(store: Store, key: str) -> list[str]:
    """One for each row. A file that is damaged has none."""
    with store.open(key) as stream, suppress(pa.ArrowException):
        return pq.ParquetFile(stream).read(["sample_id"], use_threads=False)[0].to_pylist()
    return []


class StoredRow(NamedTuple):
    id: str
    caption: str
    tensors: StoredTensors


class RowReader:
    """Random access to one file's rows, from any thread. A damaged row raises DamagedFile."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, key
        self._footer: pq.FileMetaData | None = None

    def read(self, at: int) -> StoredRow:
        try:
            table = self._read_group(at)
        except (pa.ArrowException, IndexError) as error:
            raise DamagedFile(f"{self._store.locate(self._key)}: {error}") from error
        values = {name: table[name][0] for name in table.column_names}
        names = (name.removesuffix("_bytes") for name in values if name.endswith("_bytes"))
        tensors = {
            name: StoredTensor(
                memoryview(values[f"{name}_bytes"].as_buffer()),
                tuple(values[f"{name}_shape"].as_py()),
                dtype,
            )
            for name in names
            if (dtype := values[f"{name}_dtype"].as_py())
        }
        return StoredRow(values["id"].as_py(), values["caption"].as_py(), tensors)

    def _read_group(self, at: int) -> pa.Table:
        with self._store.open(self._key) as stream:
            try:
                file = pq.ParquetFile(
                    stream, metadata=self._footer, pre_buffer=True, page_checksum_verification=True
                )
                self._footer = file.metadata
                return file.read_row_group(at, use_threads=False)
            except OSError as error:
                # pyarrow reports a bad checksum as it does a failed read; ours name their file.
                if error.errno is None and self._store.url not in str(error):
                    raise pa.ArrowInvalid(str(error)) from error
                raise


class DamagedFile(Exception):
    pass
