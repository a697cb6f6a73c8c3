"""The checkpoint format: safetensors files, then a manifest of their hashes, written last.

Two kinds of mark, each named after a checkpoint's folder, tell what may be deleted:

.stoker/changing/    it is being written or deleted. The mark lists the files to leave in it
.stoker/set-aside/   a run went on from an earlier step, so this is neither used nor pruned
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from stoker_api.protocol import BadInput
from stoker_worker.distributed.parallel import local, local_span
from stoker_worker.runtime.ownership import Ownership
from stoker_worker.storage import STATE_FOLDER, Buffer, Store
from stoker_worker.train.checkpoint.snapshot import Snapshot, SnapshotFile, TensorsByKind

FORMAT = 1
FOLDER = "checkpoints"
_MANIFEST = "checkpoint.json"
_TENSOR_FILE = re.compile(r"(model|ema|optimizer)-\d+-\d+-[0-9a-f]{8}\.safetensors")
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
        self._changing = output.child(f"{STATE_FOLDER}/changing")
        self._set_aside = output.child(f"{STATE_FOLDER}/set-aside")
        self._beat, self._prefix = beat, prefix

    def steps(self) -> dict[int, bool]:
        """Every checkpoint's step, oldest first, and whether it was committed."""
        found: dict[int, bool] = {}
        for entry in self._store.list():
            match = re.fullmatch(rf"{self._prefix}-(\d{{8,}})/(.+)", entry.key)
            if match and (match[2] == _MANIFEST or _TENSOR_FILE.fullmatch(match[2])):
                found[int(match[1])] = found.get(int(match[1]), False) or match[2] == _MANIFEST
        return dict(sorted(found.items()))

    def committed(self) -> list[int]:
        """Those of this run, as it stands."""
        aside = self._marked(self._set_aside)
        return [step for step, whole in self.steps().items() if whole and step not in aside]

    def torn(self) -> list[int]:
        """Those whose writing or deletion was cut short. One that merely lacks its manifest is
        damaged instead, and may hold the only copy of some weights."""
        steps = self.steps()
        return [step for step in self._marked(self._changing) if not steps.get(step)]

    def begin_at(self, step: int) -> None:
        for changing in self._marked(self._changing):
            self.discard_torn(changing)
        self._set_aside.delete(self._folder(step))
        for later in (other for other in self.steps() if other > step):
            self._set_aside.write(self._folder(later), b"")

    def write_files(self, step: int, rank: int, snapshot: Snapshot) -> list[dict[str, Any]]:
        self._mark_changing(step, self._files_in(step))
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
        for marks in (self._set_aside, self._changing):
            marks.delete(self._folder(content["step"]))

    def delete(self, step: int) -> None:
        """The files that its manifest lists, and no others that lie among them."""
        with suppress(Damaged):
            own = {_MANIFEST, *(file["name"] for file in self.manifest(step)["files"])}
            self._mark_changing(step, self._files_in(step) - own)
            self._store.delete(
                f"{self._folder(step)}/{_MANIFEST}"
            )  # first, so it never looks whole
            self.discard_torn(step)

    def discard_torn(self, step: int) -> None:
        """End a change that gave no checkpoint, by deleting the tensors that belong to it."""
        folder, files = self._folder(step), self._files_in(step)
        with suppress(FileNotFoundError, ValueError):  # without its mark, nothing is known as torn
            own = files - set(json.loads(self._changing.read(folder)))
            for name in () if _MANIFEST in files else filter(_TENSOR_FILE.fullmatch, own):
                self._store.delete(f"{folder}/{name}")
            if not self._files_in(step):
                self._store.delete_tree(folder)
        self._changing.delete(folder)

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

    def read(self, manifest: Manifest, wanted: TensorsByKind) -> list[Piece]:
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

    def _files_in(self, step: int) -> set[str]:
        return {entry.key for entry in self._store.child(self._folder(step)).list()}

    def _mark_changing(self, step: int, to_leave: set[str]) -> None:
        """Of several ranks the first one's mark stands, which it made before any of them wrote."""
        self._changing.create(self._folder(step), json.dumps(sorted(to_leave)).encode())

    def _marked(self, marks: Store) -> list[int]:
        names = (entry.key.rpartition("-") for entry in marks.list())
        return sorted(int(step) for prefix, _, step in names if prefix == self._prefix)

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


def shapes_of(tensors: TensorsByKind) -> dict[str, dict[str, list[int]]]:
    return {kind: {n: list(t.shape) for n, t in named.items()} for kind, named in tensors.items()}


@torch.no_grad()
def restore(pieces: list[Piece], tensors: TensorsByKind) -> None:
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
