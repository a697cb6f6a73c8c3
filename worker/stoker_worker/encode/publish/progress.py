"""The leader's view of the whole job, gathered from claims and commits."""

import logging
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from stoker_worker.dataset.index import Part
from stoker_worker.encode.ledger import Ledger, Tally, tally_of
from stoker_worker.encode.plan.plan import Plan
from stoker_worker.runtime.process import Process

log = logging.getLogger(__name__)

_OUTCOMES = ("written", "reused", "skipped", "failed")


class ShardWatcher:
    """Looks only at the shards in progress, so its cost does not grow with the job."""

    def __init__(self, plan: Plan, ledger: Ledger, process: Process) -> None:
        self._ledger, self._process, self._total = ledger, process, plan.total
        self.parts: dict[int, bytes] = {}
        self.tally: Tally = plan.tally.copy()
        self._unseen = min(process.world_size, len(ledger.sizes))
        self._open: dict[int, Tally] = {shard: Counter() for shard in range(self._unseen)}
        self._reported: Tally | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_looking, daemon=True)
        self._pool = ThreadPoolExecutor(16, "progress")

    def __enter__(self) -> Self:
        self._report()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def collect_all(self) -> bool:
        """False if a shard is not committed."""
        self._stopped.set()
        self._thread.join()
        sizes = self._ledger.sizes
        self._open |= {shard: Counter() for shard in range(self._unseen, len(sizes))}
        self._unseen = len(sizes)
        self._look()
        self._pool.shutdown()
        return not self._open

    def _keep_looking(self) -> None:
        while not self._stopped.wait(0.25 + len(self._open) / 100):
            try:
                self._look()
            except OSError as error:
                log.warning("ShardWatcher is out of date: %s", error)

    def _look(self) -> None:
        while self._unseen < len(self._ledger.sizes):
            if self._ledger.progress(self._unseen) is None:
                break
            self._open[self._unseen] = Counter()
            self._unseen += 1
        shards = list(self._open)
        for shard, state in zip(shards, self._pool.map(self._state, shards), strict=True):
            if isinstance(state, bytes):
                self.parts[shard] = state
                self.tally += tally_of(Part.decode(state).records, self._process.job_uid)
                del self._open[shard]
            elif state and state.total() > self._open[shard].total():
                self._open[shard] = state
        self._report()

    def _state(self, shard: int) -> bytes | Tally | None:
        return self._ledger.committed(shard) or self._ledger.progress(shard)

    def _report(self) -> None:
        tally = sum(self._open.values(), self.tally)
        if tally != self._reported:  # a report is also a heartbeat
            self._reported = tally.copy()
            counts = {outcome: tally[outcome] for outcome in _OUTCOMES}
            self._process.reporter.samples(total=self._total, **counts)
