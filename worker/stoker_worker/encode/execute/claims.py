"""Which shard a worker takes next."""

import logging
import time
from collections import Counter, deque

from stoker_worker.encode.ledger import Ledger
from stoker_worker.runtime.process import Process

log = logging.getLogger(__name__)

START_GRACE_SECONDS = 20.0  # for another worker to start, before its first shard is taken over
_CHECKS_PER_LOOK = 8


class Claims:
    """Shard r is rank r's, so that even a small job uses every worker. The rest go to whoever
    asks first. When none is left, an idle worker does again what another is slow to finish."""

    def __init__(self, ledger: Ledger, process: Process) -> None:
        self._ledger, self._process = ledger, process
        self._started = time.monotonic()
        self._own_first = process.rank < len(ledger.sizes)
        self._cursor = process.world_size
        self._open: deque[int] | None = None
        self._waiting_since: dict[int, float] = {}
        self._rounds: Counter[int] = Counter()

    @property
    def exhausted(self) -> bool:
        return not self._own_first and self._cursor >= len(self._ledger.sizes)

    @property
    def all_committed(self) -> bool:
        return self._open is not None and not self._open

    def fresh(self) -> int | None:
        if self._own_first:
            self._own_first, shard = False, self._process.rank
            if self._ledger.is_over() or self._ledger.is_committed(shard):
                return self.fresh()
            self._ledger.claim(shard)
            return shard
        claimed = self._ledger.claim_next(self._cursor)
        self._cursor = len(self._ledger.sizes) if claimed is None else claimed + 1
        return claimed

    def overdue(self, sample_seconds: float, load_seconds: float) -> int | None:
        """A shard that has been open for longer than this worker would have needed for it."""
        now = time.monotonic()
        if self._open is None:
            self._open = deque(sorted(self._ledger.uncommitted()))
            self._waiting_since = dict.fromkeys(self._open, now)
        for _ in range(min(len(self._open), _CHECKS_PER_LOOK)):
            shard = self._open.popleft()
            if self._ledger.is_committed(shard):
                continue
            self._open.append(shard)
            patience = 0.2 + 1.5 * self._ledger.sizes[shard] * sample_seconds
            if not sample_seconds:  # this worker has yet to load its models
                patience += 3 * START_GRACE_SECONDS
            starting = now - self._started < START_GRACE_SECONDS + 2 * load_seconds
            if starting and self._is_starting(shard):
                continue
            if now - self._waiting_since[shard] > patience:
                self._waiting_since[shard] = now
                self._rounds[shard] += 1
                if self._ledger.claim(shard, self._rounds[shard]):
                    log.info("Taking over shard %d from a slow or lost worker", shard)
                    return shard
        return None

    def _is_starting(self, shard: int) -> bool:
        return shard < self._process.world_size and not self._ledger.progress(shard)
