"""A folder of weights for users: `model/`, or one step's under `exports/`."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from stoker_api.protocol import BadInput
from stoker_worker.storage import STATE_FOLDER, Store
from stoker_worker.train.checkpoint.format import Manifest

EXPORTS_FOLDER = "exports"
_MARK = "stoker.json"


class Export:
    """Its mark is written last. It says which weights these are, and which files Stoker wrote."""

    def __init__(self, output: Store, folder: str, beat: Callable[[], None]) -> None:
        self._output, self._store, self._beat = output, output.child(folder), beat
        # This exists while the files are being replaced, when the mark cannot vouch for them.
        self._under_way = f"{STATE_FOLDER}/exporting/{folder}"
        self._stored_hash = cache(self._hash_entry)

    @property
    def step(self) -> int | None:
        return self._mark().get("step")

    @property
    def is_whole(self) -> bool:
        return all(map(self._store.exists, self._mark().get("files", ())))

    def holds(self, manifest: Manifest) -> bool:
        """Whether these weights are known to be here, with no file missing."""
        mark = self._mark()
        return _is_of(mark, manifest) and "files" in mark and self.is_whole

    def changed_files(self) -> list[str]:
        """Those that were edited or damaged since they were written."""
        return [
            key
            for key, written in self._mark().get("files", {}).items()
            if (entry := self._store.stat(key)) and self._stored_hash(*entry) != written
        ]

    def require_own(self) -> None:
        """Refuse a folder that the next export would destroy something in."""
        if self._output.exists(self._under_way):
            return
        held = self.changed_files() if self._mark() else [e.key for e in self._store.list()]
        if held:
            raise not_stokers(self._store.locate(min(held)))

    def write(self, made: Path, manifest: Manifest) -> None:
        """Take the files in `made`. For the weights that it holds already, only missing ones."""
        files = {str(file.relative_to(made)): file for file in made.rglob("*") if file.is_file()}
        mark = self._mark()
        if _is_of(mark, manifest):
            files = {key: file for key, file in files.items() if not self._store.exists(key)}
        else:
            self._begin(list(files), mark)
            mark = {"step": manifest["step"], "weights": _weights(manifest), "files": {}}
        for key, file in sorted(files.items()):
            self._store.upload(key, file)
            with file.open("rb") as stream:
                mark.get("files", {})[key] = self._hash(stream)
        self._store.write(_MARK, json.dumps(mark).encode())
        self._output.delete(self._under_way)

    def _begin(self, keys: list[str], mark: dict[str, Any]) -> None:
        if not self._output.exists(self._under_way):
            self.require_own()
            for key in keys:  # a mark from Stoker 0.1 lists no files, and stands for them all
                if key not in mark.get("files", keys) and self._store.exists(key):
                    raise not_stokers(self._store.locate(key))
            self._output.write(self._under_way, b"")
        self._store.delete(_MARK)

    def _mark(self) -> dict[str, Any]:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            mark = dict(json.loads(self._store.read(_MARK)))
            return mark if mark.keys() >= {"step", "weights"} else {}
        return {}

    def _hash_entry(self, key: str, size: int, version: str) -> str:
        with self._store.open(key) as stream:
            return self._hash(stream)

    def _hash(self, stream: BinaryIO) -> str:
        digest = xxhash.xxh3_128()
        while block := stream.read(16 * 2**20):
            digest.update(block)
            self._beat()
        return digest.hexdigest()


def not_stokers(location: str) -> BadInput:
    return BadInput(
        "OutputNotEmpty",
        f"The output holds {location}, which Stoker did not write, or which has changed since. "
        "It was left as it is. Move it away, or choose another output.path.",
    )


def _weights(manifest: Manifest) -> list[str]:
    return [file["xxh128"] for file in manifest["files"] if file["kind"] != "optimizer"]


def _is_of(mark: dict[str, Any], manifest: Manifest) -> bool:
    return (mark.get("step"), mark.get("weights")) == (manifest["step"], _weights(manifest))
