"""How workers share one attempt's plan through storage alone.

.stoker/plans/<job>-<attempt>.json    names the run below, and says where each shard starts
.stoker/runs/<run>/shards.jsonl       the samples, a shard to a line; gone once the run is over
.stoker/runs/<run>/claims/<shard>     only saves effort, and tells how far its worker is
.stoker/runs/<run>/parts/<shard>      the commit: of all who try to create it, one wins
.stoker/runs/<run>/staging/*.rows     Parquet, under a suffix that FastVideo passes over
"""

import json
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, islice

from stoker_worker.dataset.index import Part, Record
from stoker_worker.runtime.process import Process
from stoker_worker.sources.sample import Sample
from stoker_worker.storage import STATE_FOLDER, Store

PLANS = f"{STATE_FOLDER}/plans"
RUNS = f"{STATE_FOLDER}/runs"
SHARDS = "shards.jsonl"

Tally = Counter[str]  # samples that were written, reused, skipped or failed


def staged_key(stream: str, part: str) -> str:
    _, run, token = part.split("-")
    return f"{RUNS}/{run}/staging/{token}.{stream}.rows"


def plan_key(process: Process) -> str:
    return f"{PLANS}/{process.job_uid}-{process.attempt}.json"


def tally_of(records: Iterable[Record], job_uid: str) -> Tally:
    return Counter(
        r.outcome if r.outcome != "encoded" else "written" if r.job == job_uid else "reused"
        for r in records
    )


class Ledger:
    def __init__(self, output: Store, plan: bytes) -> None:
        header = json.loads(plan)
        self.output = output
        self.run: str = header["run"]
        self.recipe_key: str = header["recipe"]
        self.sizes: list[int] = header["sizes"]
        self._offsets = [0, *accumulate(header["lengths"])]
        self._store = output.child(f"{RUNS}/{self.run}")

    @classmethod
    def publish(
        cls, process: Process, output: Store, recipe: str, sizes: list[int], todo: Iterator[Sample]
    ) -> "Ledger":
        run, lengths = secrets.token_hex(8), []

        def blocks() -> Iterator[bytes]:
            for size in sizes:
                line = json.dumps(list(islice(todo, size))).encode() + b"\n"
                lengths.append(len(line))
                process.reporter.beat()
                yield line

        if sizes:
            output.write(f"{RUNS}/{run}/{SHARDS}", blocks())
        plan = json.dumps({"run": run, "recipe": recipe, "sizes": sizes, "lengths": lengths})
        output.write(plan_key(process), plan.encode())
        return cls(output, plan.encode())

    def new_part_name(self) -> str:
        """Never used twice, so nobody can overwrite or delete another's file by its name."""
        return f"part-{self.run}-{secrets.token_hex(8)}"

    def is_over(self) -> bool:
        """The dataset is published, or another plan has replaced this one."""
        return not self._store.exists(SHARDS)

    def samples(self, shard: int) -> list[Sample] | None:
        """None once the run is over."""
        start, end = self._offsets[shard : shard + 2]
        with suppress(FileNotFoundError):
            line = self._store.read_range(SHARDS, start, end - start)
            return [Sample.from_json(values) for values in json.loads(line)]
        return None

    def claim(self, shard: int, round_: int = 0) -> bool:
        """Each later round lets one idle worker take over from a slow or dead one."""
        return self._store.create(f"claims/{shard}" + (f".{round_}" if round_ else ""), b"{}")

    def claim_next(self, start: int) -> int | None:
        """Claim the first free shard from `start` on.

        Shards are claimed in order, so a doubling search passes the other workers' claims in a
        number of requests that grows with the logarithm of their count.
        """
        while (start := self._first_unclaimed(start)) < len(self.sizes) and not self.is_over():
            if self.claim(start):
                return start
            start += 1
        return None

    def note_progress(self, shard: int, tally: Tally) -> None:
        self._store.write(f"claims/{shard}", json.dumps(tally).encode())

    def progress(self, shard: int) -> Tally | None:
        """None if nobody has claimed it."""
        with suppress(FileNotFoundError):
            return Counter(json.loads(self._store.read(f"claims/{shard}")))
        return None

    def commit(self, shard: int, part: Part) -> bool:
        line = part.encode()
        # A retried request can collide with its own first try.
        return self._store.create(f"parts/{shard}", line) or self.committed(shard) == line

    def save_unfinished(self, shard: int, part: Part) -> None:
        """Some of a shard's samples, which the next plan will take up."""
        self._store.write(f"parts/{shard}-{part.name}", part.encode())

    def committed(self, shard: int) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._store.read(f"parts/{shard}")
        return None

    def is_committed(self, shard: int) -> bool:
        return self._store.exists(f"parts/{shard}")

    def uncommitted(self) -> set[int]:
        return set(range(len(self.sizes))) - self._numbers("parts")

    def abandoned(self) -> set[int]:
        """Shards that were claimed and never committed."""
        return self._numbers("claims") - self._numbers("parts")

    def _numbers(self, folder: str) -> set[int]:
        names = (entry.key.rpartition("/")[2] for entry in self._store.list(folder))
        return {int(name) for name in names if name.isdigit()}

    def _first_unclaimed(self, start: int) -> int:
        def is_free(shard: int) -> bool:
            return shard >= len(self.sizes) or not self._store.exists(f"claims/{shard}")

        taken, free, stride = start - 1, start, 1
        while not is_free(free):
            taken, free, stride = free, free + stride, stride * 2
        while free - taken > 1:
            middle = (taken + free) // 2
            taken, free = (taken, middle) if is_free(middle) else (middle, free)
        return free
