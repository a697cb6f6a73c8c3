"""A copy of this rank's tensors in reused host memory, laid out as safetensors files."""

import json
import math
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from stoker_worker.distributed.parallel import local, local_span

TensorsByKind = Mapping[str, Mapping[str, Tensor]]  # by kind, then by name

_FILE_BYTES = 2**30
_DTYPE_NAMES = {torch.float32: "F32", torch.float64: "F64", torch.uint8: "U8"}


class SnapshotFile(NamedTuple):
    kind: str
    spans: dict[str, tuple[int, int]]  # each tensor's part, in elements of the flattened whole
    header: bytes
    values: Tensor


def to_be_saved(tensors: TensorsByKind, is_leader: bool) -> TensorsByKind:
    """Every rank saves its shards, and the leader saves what all ranks hold."""
    return {
        kind: {name: t for name, t in named.items() if is_leader or isinstance(t, DTensor)}
        for kind, named in tensors.items()
    }


def size_in_bytes(tensors: TensorsByKind) -> int:
    return sum(local(tensor).nbytes for named in tensors.values() for tensor in named.values())


class Snapshot:
    """The safetensors library would copy every byte again while holding the GIL, which would stop
    training. Its format is only a JSON header before the raw values, so they are laid out here."""

    def __init__(self, tensors: TensorsByKind) -> None:
        self.files: list[SnapshotFile] = []
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._on_gpu = False
        for kind, named in tensors.items():
            for dtype in dict.fromkeys(tensor.dtype for tensor in named.values()):
                alike = {name: tensor for name, tensor in named.items() if tensor.dtype == dtype}
                self.files += [self._lay_out(kind, part, dtype) for part in _in_files(alike)]

    @torch.no_grad()
    def take(self) -> None:
        for copy, tensor in self._pairs:
            copy.copy_(local(tensor), non_blocking=True)
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()

    def is_finite(self) -> bool:
        # A NaN spreads to both extremes, and finding them takes no memory.
        return all(torch.stack(file.values.aminmax()).isfinite().all() for file in self.files)

    def _lay_out(self, kind: str, named: dict[str, Tensor], dtype: torch.dtype) -> SnapshotFile:
        shapes = [local(tensor).shape for tensor in named.values()]
        offsets = [0, *accumulate(math.prod(shape) for shape in shapes)]
        self._on_gpu |= any(tensor.is_cuda for tensor in named.values())
        values = torch.zeros(offsets[-1], dtype=dtype, pin_memory=self._on_gpu)
        entries = {}
        for index, (name, tensor) in enumerate(named.items()):
            start, stop = offsets[index : index + 2]
            self._pairs.append((values[start:stop].view(shapes[index]), tensor))
            entries[name] = {
                "dtype": _DTYPE_NAMES[dtype],
                "shape": list(shapes[index]),
                "data_offsets": [start * dtype.itemsize, stop * dtype.itemsize],
            }
        text = json.dumps(entries).encode()
        text += b" " * (-len(text) % 8)
        spans = {name: local_span(tensor) for name, tensor in named.items()}
        return SnapshotFile(kind, spans, len(text).to_bytes(8, "little") + text, values)


def _in_files(named: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    part: dict[str, Tensor] = {}
    size = 0
    for name, tensor in named.items():
        if not (added := local(tensor).nbytes):
            continue
        if part and size + added > _FILE_BYTES:
            yield part
            part, size = {}, 0
        part[name] = tensor
        size += added
    if part:
        yield part
