"""A list of a job's samples. The output keeps one for each state of its data, so that a later job
can say what changed, and hold out the same samples."""

import io
import json
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
import xxhash

from stoker_worker.storage import STATE_FOLDER, Store
from stoker_worker.train.checkpoint.format import FOLDER
from stoker_worker.train.identity import data_digest, stored_identity


@dataclass(frozen=True)
class SampleInventory:
    """Each list has an entry for every sample, held out or not."""

    names: list[str]  # for messages
    origins: np.ndarray  # a hash of its media file or source text, which outlasts a new caption
    versions: np.ndarray  # a hash of all that it is
    held: np.ndarray  # whether it is held out
    fraction: float = 0.0  # the validationFraction that chose those, unless the user did
    epoch_size: int = 0  # `Task.size`, in one that was read
    names_are_files: bool = False  # and not line numbers, which say nothing of what is there

    @classmethod
    def of(cls, samples: Iterable[tuple[str, str, str]], *, names_are_files: bool = False) -> Self:
        """Given each sample's name, origin and version. None is held out."""
        names, hashes = [], []
        for name, *texts in samples:
            names.append(name)
            hashes += [xxhash.xxh3_64_intdigest(t.encode(errors="surrogatepass")) for t in texts]
        origins, versions = np.array(hashes, np.uint64).reshape(-1, 2).T
        return cls(
            names, origins, versions, np.zeros(len(names), bool), names_are_files=names_are_files
        )

    @classmethod
    def read(cls, output: Store, digest: str) -> Self | None:
        """None if it is lost or damaged, or if the run is from before these were kept."""
        with suppress(FileNotFoundError, BadZipFile, zlib.error, EOFError, ValueError, KeyError):
            stored = np.load(io.BytesIO(output.read(_key(digest))), allow_pickle=False)
            facts = json.loads(stored["facts"].tobytes())
            arrays = stored["origins"], stored["versions"], stored["held"]
            return cls(facts["names"], *arrays, facts["fraction"], facts["epochSize"])
        return None

    def write(self, output: Store, digest: str, epoch_size: int) -> None:
        text = json.dumps({"names": self.names, "fraction": self.fraction, "epochSize": epoch_size})
        facts, file = np.frombuffer(text.encode(), np.uint8), io.BytesIO()
        np.savez(file, facts=facts, origins=self.origins, versions=self.versions, held=self.held)
        output.write(_key(digest), file.getvalue())

    @property
    def held_digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(np.sort(self.origins[self.held]).tobytes())

    def holding(self, held: Sequence[bool]) -> Self:
        return replace(self, held=np.array(held, bool))

    def holding_share(self, fraction: float, drawn: Sequence[bool], output: Store) -> Self:
        """A new run holds out those that were `drawn`. One that goes on holds out those that it
        began with, since a draw from changed data would take in samples that it has trained on."""
        first = _first_inventory(output)
        held = self._still_held(first) if first and first.fraction == fraction else []
        is_usable = any(held) and not all(held)
        return replace(self.holding(held if is_usable else drawn), fraction=fraction)

    def changes_since(self, old: "SampleInventory") -> dict[str, list[str]]:
        """The names of the samples that were added, removed and changed."""
        added, removed = _unmatched(
            range(len(self.names)), self.versions, range(len(old.names)), old.versions
        )
        different = added
        # A sample with a new version is still the same one if it has the same origin or name.
        added, removed = _unmatched(added, self.origins, removed, old.origins)
        added, removed = _unmatched(added, self.names, removed, old.names)
        return {
            "added": [self.names[at] for at in added],
            "removed": [old.names[at] for at in removed],
            "changed": [self.names[at] for at in sorted(set(different) - set(added))],
        }

    def among(self, old: "SampleInventory", chosen: np.ndarray) -> np.ndarray:
        """Which of these samples were among the `chosen` ones of an older inventory."""
        found = np.isin(self.origins, old.origins[chosen])
        if self.names_are_files:  # a retouched photo, or other frames of a video, is no new sample
            replaced = set(compress(old.names, chosen & ~np.isin(old.origins, self.origins)))
            found |= np.array([name in replaced for name in self.names])
        return found

    def _still_held(self, first: "SampleInventory") -> list[bool]:
        if np.array_equal(self.versions, first.versions):
            return list(first.held.tolist())
        held: list[bool] = (
            self.among(first, first.held) & ~self.among(first, ~first.held)
        ).tolist()
        # Where copies of one origin lay on both sides, as many stay held out as were.
        left = Counter(first.versions[first.held].tolist())
        for at, version in enumerate(self.versions.tolist()):
            if left[version]:
                left[version] -= 1
                held[at] = True
        return held


def _key(digest: str) -> str:
    return f"{STATE_FOLDER}/data/{digest}.npz"


def _first_inventory(output: Store) -> SampleInventory | None:
    """Of the data that the run in this output began with, if it has saved anything."""
    identity = stored_identity(output)
    if identity is None or not next(output.list(FOLDER), None):
        return None
    return SampleInventory.read(output, data_digest(identity))


def _unmatched(
    new: Sequence[int], new_keys: Any, old: Sequence[int], old_keys: Any
) -> tuple[list[int], list[int]]:
    """Pair off the samples that have equal keys, and return what is left of each side."""

    def left_over(mine: Sequence[int], keys: Any, theirs: Counter[Any]) -> list[int]:
        found = []
        for at in mine:
            theirs[keys[at]] -= 1
            if theirs[keys[at]] < 0:
                found.append(at)
        return found

    return (
        left_over(new, new_keys, Counter(old_keys[at] for at in old)),
        left_over(old, old_keys, Counter(new_keys[at] for at in new)),
    )
