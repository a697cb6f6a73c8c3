"""A dataset in figures and words, for `stoker plan`, `stoker inspect` and the job's status."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from stoker_worker.dataset import Dataset
from stoker_worker.dataset.descriptor import REPORT
from stoker_worker.dataset.index import Record, Row
from stoker_worker.media.alterations import Alteration
from stoker_worker.media.request import Cut

_CAUSES_IN_A_NOTE = 3
_KINDS_IN_A_NOTE = 6
# Each follows a count of samples. An alteration that is not here is a detail of correct decoding.
_WORDING = {
    "enlarged": "enlarged, being smaller than their size (size.minSource skips such files)",
    "padded": "too short, so their last frame is repeated",
    "captionCut": "with a caption that is cut, being longer than the text encoder takes",
    Alteration.UNTAGGED_HD: "of untagged HD video, read as BT.601 (most HD needs "
    "video.untaggedColor: bt709)",
    Alteration.RESAMPLED: "resampled to the model's rate (video.fps: source turns that off)",
    Alteration.BELOW_RATE: "slower than the model's frame rate, so their motion trains faster "
    "(video.fps resamples them)",
    Alteration.RESAMPLED_TO_PAIR: "resampled so that their streams stay in step",
    Alteration.CUT_TO_PAIR: "cut to the time that their shortest stream lasts",
    Alteration.RECOLOURED: "converted to sRGB",
    Alteration.UNREADABLE_PROFILE: "read as sRGB, since their colour profile is damaged",
    Alteration.TONE_MAPPED: "tone-mapped from HDR",
    Alteration.OVER_WHITE: "transparent, so put over white",
    Alteration.DEINTERLACED: "deinterlaced",
    Alteration.RESHAPED: "changing shape midway, so fitted frame by frame",
    Alteration.RETIMED: "timed by counting frames, since their timestamps jump",
    Alteration.FIRST_FRAME: "animated, of which only the first frame is taken",
    Alteration.NO_VARIANTS: "of video, which gets no size.crops or size.flip",
}


class Overview:
    """A weight above 1 lets one sample stand for many that were not opened."""

    def __init__(self) -> None:
        self._buckets: dict[tuple[int, int, int], float] = defaultdict(float)
        self._causes: dict[tuple[str, str], float] = defaultdict(float)
        self._examples: dict[tuple[str, str], Record] = {}
        self._altered: dict[str, float] = defaultdict(float)
        self._altered_files: dict[str, str] = {}

    def add(self, record: Record, weight: float = 1) -> None:
        if record.outcome == "encoded":
            streams = [(media.file, media.rows) for media in record.streams.values()]
            self.add_rows(streams, record.caption_is_cut, weight)
        else:
            self._causes[record.outcome, record.cause] += weight
            self._examples.setdefault((record.outcome, record.cause), record)

    def add_rows(
        self,
        streams: Sequence[tuple[str, Sequence[Row | Cut]]],
        caption_is_cut: bool,
        weight: float,
    ) -> None:
        """One sample, as each stream's file and rows."""
        first_file, first_rows = streams[0]
        for row in first_rows:
            self._buckets[row.width, row.height, row.frames] += weight
        found = {kind: file for file, rows in streams for row in rows for kind in _alterations(row)}
        if caption_is_cut:
            found["captionCut"] = first_file
        for kind in found.keys() & _WORDING.keys():
            self._altered[kind] += weight
            self._altered_files.setdefault(kind, found[kind])

    def count(self, outcome: str) -> int:
        return round(sum(n for (each, _), n in self._causes.items() if each == outcome))

    def commonest(self, outcome: str | None = None) -> str:
        """A sentence with one example of the commonest cause, if any sample was left out."""
        for exclusion in self._exclusions():
            if outcome in (None, exclusion["outcome"]):
                return f"For example, {exclusion['file']}: {exclusion['reason']}."
        return ""

    def notes(self) -> dict[str, str]:
        """For the job's status, by topic."""
        notes = {}
        if exclusions := self._exclusions():
            causes = [
                f"{each['samples']:,} {each['outcome']}, such as {each['file']}: {each['reason']}."
                for each in exclusions[:_CAUSES_IN_A_NOTE]
            ]
            if others := sum(each["samples"] for each in exclusions[_CAUSES_IN_A_NOTE:]):
                causes.append(f"{others:,} for other causes.")
            notes["left out"] = f"Samples left out, as {REPORT} lists: {' '.join(causes)}"
        if altered := [f"{each['samples']:,} {each['text']}" for each in self._alterations()]:
            notes["altered"] = f"Samples altered: {'; '.join(altered)}."
        return notes

    def to_dict(self) -> dict[str, Any]:
        buckets = [
            {"width": width, "height": height, "frames": frames, "rows": round(rows)}
            for (width, height, frames), rows in _largest_first(self._buckets)
        ]
        return {
            "rows": round(sum(self._buckets.values())),
            "buckets": buckets,
            "exclusions": self._exclusions(),
            "alterations": self._alterations(),
        }

    def _exclusions(self) -> list[dict[str, Any]]:
        return [
            {"outcome": key[0], "samples": round(samples)}
            | {"file": self._examples[key].file, "reason": self._examples[key].reason}
            for key, samples in _largest_first(self._causes)
        ]

    def _alterations(self) -> list[dict[str, Any]]:
        return [
            {"kind": str(kind), "samples": round(samples)}
            | {"file": self._altered_files[kind], "text": _WORDING[kind]}
            for kind, samples in _largest_first(self._altered)
        ]


def describe_ignored(ignored: Counter[str]) -> str:
    """Counted by suffix, with masks apart."""
    kinds = [f"{count:,} {kind}" for kind, count in ignored.most_common(_KINDS_IN_A_NOTE)]
    more = " and others" * (len(ignored) > _KINDS_IN_A_NOTE)
    files = "1 file is" if ignored.total() == 1 else f"{ignored.total():,} files are"
    return f"{files} ignored, being no video or picture to encode: {', '.join(kinds)}{more}"


def _alterations(row: Row | Cut) -> list[str]:
    left, top, right, bottom = row.box
    # An extra crop is always a little smaller than the picture, which says nothing of its file.
    is_enlarged = not row.crop and (row.width > right - left or row.height > bottom - top)
    return [*row.alterations, *["enlarged"] * is_enlarged, *["padded"] * row.padded]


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
        "warning": dataset.colour_warning(),
        "failures": sorted(failures, key=lambda failure: failure["id"]),
    }
