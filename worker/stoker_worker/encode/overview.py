"""A dataset in figures, for `stoker plan` and `stoker inspect`."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from stoker_worker.dataset import Dataset
from stoker_worker.dataset.index import Record, Row
from stoker_worker.media.recipe import Cut


class Overview:
    """A weight above 1 lets one sample stand for many that were not opened."""

    def __init__(self) -> None:
        self._buckets: dict[tuple[int, int, int], float] = Counter()  # type: ignore[assignment]
        self._causes: dict[tuple[str, str], float] = Counter()  # type: ignore[assignment]
        self._examples: dict[tuple[str, str], Record] = {}

    def add(self, record: Record, weight: float = 1) -> None:
        if record.outcome == "encoded":
            self.add_rows(next(iter(record.streams.values())).rows, weight)
        else:
            self._causes[record.outcome, record.cause] += weight
            self._examples.setdefault((record.outcome, record.cause), record)

    def add_rows(self, rows: Iterable[Row | Cut], weight: float = 1) -> None:
        for row in rows:
            self._buckets[row.width, row.height, row.frames] += weight

    def count(self, outcome: str) -> int:
        return round(sum(n for (each, _), n in self._causes.items() if each == outcome))

    def to_dict(self) -> dict[str, Any]:
        buckets = [
            {"width": width, "height": height, "frames": frames, "rows": round(rows)}
            for (width, height, frames), rows in _largest_first(self._buckets)
        ]
        exclusions = [
            {"outcome": key[0], "samples": round(samples)}
            | {"file": self._examples[key].file, "reason": self._examples[key].reason}
            for key, samples in _largest_first(self._causes)
        ]
        rows = round(sum(self._buckets.values()))
        return {"rows": rows, "buckets": buckets, "exclusions": exclusions}


def _largest_first(counts: dict[Any, float]) -> list[tuple[Any, float]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def summarise(dataset: Dataset) -> dict[str, Any]:
    descriptor, overview, failures = dataset.descriptor, Overview(), []
    for part in dataset.parts():
        for record in part.records:
            overview.add(record)
            if record.outcome == "failed":
                failures.append({"id": record.id, "file": record.file, "reason": record.reason})
    return {
        "output": dataset.store.url,
        "complete": descriptor.complete,
        "source": descriptor.source,
        "family": descriptor.model["family"],
        "streams": list(filter(None, descriptor.streams)),
        "samples": descriptor.samples.to_dict(),
        "files": len(descriptor.files),
        "bytes": sum(file.size for file in descriptor.files),
        **overview.to_dict(),
        "failures": sorted(failures, key=lambda failure: failure["id"]),
    }
