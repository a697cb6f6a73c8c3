"""What a run has to do: the source, less what the output already holds."""

import math
import pickle
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator

from stoker_api.protocol import BadInput
from stoker_worker.dataset.index import Part, Record
from stoker_worker.encode.generated_captions import GeneratedCaptions
from stoker_worker.encode.ledger import Tally, tally_of
from stoker_worker.encode.plan.inventory import Inventory
from stoker_worker.encode.recipe import Recipe
from stoker_worker.sources.sample import Earlier, Sample
from stoker_worker.sources.scan import MISSING, SourceFindings, scan
from stoker_worker.sources.selection import is_label

_SHARD_BYTES = 256 * 2**20
_SHARD_SAMPLES = 64
_BATCH = 4096


class Plan:
    """A part whose rows are all current is kept as it is. The others' samples are planned again,
    each with its earlier result, from which a worker copies the tensors that still hold."""

    def __init__(
        self,
        recipe: Recipe,
        inventory: Inventory,
        job_uid: str,
        beat: Callable[[], None],
        *,
        is_owner: bool = False,
    ) -> None:
        self.recipe, self._inventory, self._job_uid = recipe, inventory, job_uid
        self.generated = GeneratedCaptions(inventory.output)
        self.total = 0
        self.findings = SourceFindings()
        self.ignored = self.findings.ignored
        self._settled: list[bytes] = []  # compressed
        self.tally: Tally = Counter()  # of the settled samples
        self.published_rows = 0
        self.at_risk: dict[str, int] = {}  # published rows, by the id of a sample to be redone
        self.removed_rows = 0
        self._stamps: dict[str, str] = {}  # of the samples that are still to do
        self._earlier: dict[str, tuple[Earlier, bool]] = {}
        self._missing: set[str] = set()
        self._missing_rows = 0
        # On disk, since the captions of a large table would not fit in memory.
        self._spool = tempfile.SpooledTemporaryFile(32 * 2**20)  # noqa: SIM115
        inventory.refuse_foreign_files()
        inventory.refuse_own_table(recipe.spec.source)
        self._scan(beat, is_owner)
        for part in inventory.published_parts():
            kept = self._take_up(part)
            for record in part.records:
                # Stoker 0.1 took masks for samples. Removing those is no sign of a lost source.
                if record.id in kept or record.id in self._stamps or not _holds_mask(record):
                    self._count_published(record.id, record.row_count, record.id in kept)
            beat()
        for sample_id, rows in inventory.unindexed_rows().items():
            self._count_published(sample_id, rows, kept=False)
        for part in inventory.staged_parts():
            self._take_up(part)
            beat()

    def __len__(self) -> int:
        return len(self._stamps)

    def samples(self) -> Iterator[Sample]:
        """Those that are to do, in the source's order."""
        self._spool.seek(0)
        while batch := pickle.load(self._spool):
            for sample in batch:
                if sample.id in self._earlier:
                    yield sample._replace(earlier=self._earlier[sample.id][0])
                elif sample.id in self._stamps:
                    yield sample

    def settled(self) -> Iterator[bytes]:
        """Encoded parts, which go into the new index as they are."""
        return map(zlib.decompress, self._settled)

    def settle(self, records: list[Record]) -> None:
        """Samples that are skipped or failed without a worker."""
        self._keep(Part("", {}, records))

    def check_removals(self, more_rows: int = 0, example: str = "") -> None:
        """`more_rows` are of samples that turned out to give none, and `example` says why."""
        removed, rows = self.removed_rows + more_rows, self.published_rows
        # A table whose files are half gone fails the job anyway, so it must not remove them.
        too_many = 2 * removed > rows or 0 < rows <= 2 * self._missing_rows
        if too_many and not self.recipe.spec.allow_removals:
            raise BadInput(
                "TooManyRemovals",
                f"This run would remove {removed:,} of the output's {rows:,} rows, since their "
                f"samples left {self.recipe.spec.source.path} or can no longer be encoded. "
                f"{example}{' ' * bool(example)}Nothing was removed. Check that the source is "
                "whole, or set allowRemovals: true.",
            )

    def _scan(self, beat: Callable[[], None], is_owner: bool) -> None:
        samples: list[Sample] = []
        excluded: list[Record] = []
        output, findings = self._inventory.output, self.findings
        for found in scan(
            self.recipe, output, self._job_uid, findings, may_write=is_owner, beat=beat
        ):
            if isinstance(found, Record):
                excluded.append(found)
                if found.reason == MISSING:
                    self._missing.add(found.id)
            else:
                if self.recipe.source.caption.generate:
                    found = self.generated.stamped(found)
                samples.append(found)
                self._stamps[found.id] = found.stamp
            self.total += 1
            if self.total % _BATCH == 0:
                self._flush(samples, excluded)
                beat()
        self._flush(samples, excluded)
        pickle.dump([], self._spool)

    def _flush(self, samples: list[Sample], excluded: list[Record]) -> None:
        if samples:
            pickle.dump(samples, self._spool)
        self.settle(excluded)
        samples.clear()
        excluded.clear()

    def _take_up(self, part: Part) -> set[str]:
        """Returns the ids that the part settles."""
        files = self._inventory.files_of(part)
        current = [record for record in part.records if self._is_current(record)]
        rows = sum(record.row_count for record in current)
        if len(files) == len(part.files) and all(file.rows == rows for file in part.files.values()):
            kept = Part(part.name, part.files, current)
        else:
            kept = Part("", {}, [record for record in current if record.outcome != "encoded"])
            for record in part.records:
                if record.streams and record.id in self._stamps and files:
                    self._offer(record, files)
        self._keep(kept)
        return {record.id for record in kept.records}

    def _is_current(self, record: Record) -> bool:
        """Another job tries a failed sample again; this job's next attempt does not."""
        final = record.outcome != "failed" or record.job == self._job_uid
        return final and self._stamps.get(record.id) == record.stamp

    def _offer(self, record: Record, files: dict[str, str]) -> None:
        current = self._is_current(record) and len(files) == len(record.streams)
        if current or not self._earlier.get(record.id, (None, False))[1]:
            self._earlier[record.id] = (Earlier(record.encode(), files), current)

    def _keep(self, part: Part) -> None:
        if part.records:
            self._settled.append(zlib.compress(part.encode(), 1))
            self.tally += tally_of(part.records, self._job_uid)
        for record in part.records:
            self._stamps.pop(record.id, None)
            self._earlier.pop(record.id, None)
            if record.outcome != "encoded":
                self.removed_rows += self.at_risk.get(record.id, 0)
            self.at_risk.pop(record.id, None)

    def _count_published(self, sample_id: str, rows: int, kept: bool) -> None:
        self.published_rows += rows
        if sample_id in self._stamps:
            self.at_risk[sample_id] = rows
        elif not kept:
            self.removed_rows += rows
            self._missing_rows += rows * (sample_id in self._missing)


def _holds_mask(record: Record) -> bool:
    return any(is_label(media.file) for media in record.streams.values())


def shard_sizes(samples: int, workers: int, sample_bytes: int) -> list[int]:
    """Shards shrink to single samples toward the end, so that all workers finish together even
    if some are several times slower. None is so large that a crash loses much."""
    largest = min(_SHARD_SAMPLES, _SHARD_BYTES // sample_bytes, math.ceil(samples / 16))
    sizes = []
    while samples:
        # A worker holds two shards at once, and must finish both in time at a tenth of the pace.
        share = samples if workers == 1 else samples // (20 * workers)
        sizes.append(max(1, min(largest, share)))
        samples -= sizes[-1]
    return sizes
