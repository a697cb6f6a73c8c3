"""The checkpoint format: safetensors files, then a manifest of their hashes, written last."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from stoker_api.protocol import BadInput
from stoker_worker.ownership import Ownership
from stoker_worker.storage import Buffer, Store
from stoker_worker.train.parallel import local, local_span
from stoker_worker.train.snapshot import Snapshot, SnapshotFile, Tensors

FORMAT = 1
FOLDER = "checkpoints"
_MANIFEST = "checkpoint.json"
_CHUNK_BYTES = 16 * 2**20

Manifest = dict[str, Any]
# A stored part of a tensor: its kind, its name, its first element's place, and its values.
Piece = tuple[str, str, int, Tensor]


class Damaged(Exception):
    """Says what is wrong with a checkpoint."""


def step_name(step: int, prefix: str = "step") -> str:
    return f"{prefix}-{step:08d}"


class Checkpoints:
    """Those named `step-N` hold all that a run resumes from, and `best-N` only its weights."""

    def __init__(self, output: Store, beat: Callable[[], None], prefix: str = "step") -> None:
        self._store = output.child(FOLDER)
        self._beat, self._prefix = beat, prefix

    def steps(self) -> dict[int, bool]:
        """Every checkpoint's step, oldest first, and whether it was committed."""
        found: dict[int, bool] = {}
        for entry in self._store.list():
            if match := re.fullmatch(rf"{self._prefix}-(\d+)/(.+)", entry.key):
                found[int(match[1])] = found.get(int(match[1]), False) or match[2] == _MANIFEST
        return dict(sorted(found.items()))

    def committed(self) -> list[int]:
        return [step for step, whole in self.steps().items() if whole]

    def write_files(self, step: int, rank: int, snapshot: Snapshot) -> list[dict[str, Any]]:
        entries = []
        for number, file in enumerate(snapshot.files):
            digest = xxhash.xxh3_128()
            for chunk in self._chunks(file):
                digest.update(chunk)
            # Named by content, so a frozen process that wakes cannot spoil its successor's files.
            name = f"{file.kind}-{rank}-{number}-{digest.hexdigest()[:8]}.safetensors"
            self._store.write(f"{self._folder(step)}/{name}", self._chunks(file))
            entries.append(
                {"name": name, "kind": file.kind, "xxh128": digest.hexdigest(), "spans": file.spans}
            )
        return entries

    def commit(self, ownership: Ownership, content: Manifest) -> None:
        content = {"format": FORMAT, **content}
        checksum = _checksum(content)
        ownership.commit({"checkpoint": content["step"], "checksum": checksum})
        key = f"{self._folder(content['step'])}/{_MANIFEST}"
        data = json.dumps({"checksum": checksum, **content}).encode()
        if not self._store.create(key, data):
            ownership.check()
            self._store.write(key, data)

    def delete(self, step: int) -> None:
        self._store.delete(f"{self._folder(step)}/{_MANIFEST}")  # first, so it never looks whole
        self._store.delete_tree(self._folder(step))

    def manifest(self, step: int) -> Manifest:
        try:
            content = json.loads(self._read(step, _MANIFEST))
            checksum = content.pop("checksum")
        except (ValueError, KeyError, AttributeError, TypeError) as error:
            raise Damaged(f"{_MANIFEST} cannot be read") from error
        if checksum != _checksum(content):
            raise Damaged(f"{_MANIFEST} does not match its checksum")
        if content["format"] > FORMAT:
            raise BadInput(
                "OutputTooNew",
                f"{self._store.locate(self._folder(step))} has format {content['format']}, and "
                f"this release reads up to {FORMAT}. Use a newer worker image.",
            )
        if content["step"] != step:
            raise Damaged(f"it holds step {content['step']}")
        return content

    def read(self, manifest: Manifest, wanted: Tensors) -> list[Piece]:
        """The verified pieces that overlap this rank's parts of `wanted`."""
        if manifest["shapes"] | shapes_of(wanted) != manifest["shapes"]:
            raise BadInput(
                "OutputMismatch",
                f"The checkpoints in {self._store.url} hold other tensors than this job trains. "
                "Choose another output.path.",
            )
        pieces = []
        for file in manifest["files"]:
            named = wanted.get(file["kind"], {})
            spans = {
                name: span
                for name, span in file["spans"].items()
                if name in named and _overlap(span, local_span(named[name]))
            }
            if spans:
                data = self._read(manifest["step"], file["name"])
                if xxhash.xxh3_128_hexdigest(data) != file["xxh128"]:
                    raise Damaged(f"{file['name']} does not match its hash")
                stored = safetensors.torch.load(data)
                pieces += [(file["kind"], name, spans[name][0], stored[name]) for name in spans]
                self._beat()
        return pieces

    def weights(self, step: int) -> dict[str, Tensor]:
        """The whole weights to export: the averaged ones, if there are any."""
        manifest = self.manifest(step)
        kind = exported_kind(manifest["shapes"])
        whole = {kind: {name: torch.empty(size) for name, size in manifest["shapes"][kind].items()}}
        restore(self.read(manifest, whole), whole)
        return whole[kind]

    def _folder(self, step: int) -> str:
        return step_name(step, self._prefix)

    def _read(self, step: int, name: str) -> bytes:
        try:
            return self._store.read(f"{self._folder(step)}/{name}")
        except FileNotFoundError as error:
            raise Damaged(f"{name} is missing") from error

    def _chunks(self, file: SnapshotFile) -> Iterator[Buffer]:
        yield file.header
        values = file.values.view(torch.uint8).numpy().data
        for start in range(0, len(values), _CHUNK_BYTES):
            self._beat()
            yield values[start : start + _CHUNK_BYTES]


def exported_kind(by_kind: Mapping[str, Sized]) -> str:
    return "ema" if by_kind.get("ema") else "model"


def shapes_of(tensors: Tensors) -> dict[str, dict[str, list[int]]]:
    return {kind: {n: list(t.shape) for n, t in named.items()} for kind, named in tensors.items()}


@torch.no_grad()
def restore(pieces: list[Piece], tensors: Tensors) -> None:
    while pieces:
        kind, name, first, values = pieces.pop()
        target, span = local(tensors[kind][name]), local_span(tensors[kind][name])
        if span == (first, first + values.numel()):
            target.copy_(values)
        elif shared := _overlap(span, (first, first + values.numel())):
            source = values.flatten()[shared.start - first : shared.stop - first]
            target.view(-1)[shared.start - span[0] : shared.stop - span[0]].copy_(source)


def _overlap(first: tuple[int, int], second: tuple[int, int]) -> range:
    return range(max(first[0], second[0]), min(first[1], second[1]))


def _checksum(content: Manifest) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
