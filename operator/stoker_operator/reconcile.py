"""The one loop: observe, decide, write the status, act. Each job goes at its own pace."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Protocol

from stoker_api.jobs import Job
from stoker_api.status import JobStatus
from stoker_operator.actions import Action
from stoker_operator.decide import decide
from stoker_operator.metrics import Metrics
from stoker_operator.observation import Key, Observation

log = logging.getLogger(__name__)

_LONGEST_RETRY_SECONDS = 5


class Stale(Exception):
    """The job changed after it was observed, so the decision is void."""


class Runtime(Protocol):
    async def observe(self, key: Key) -> Observation | None:
        """None if there is no such job."""

    async def write_status(self, job: Job, status: JobStatus) -> None:
        """Raises Stale unless the stored job is still the observed one."""

    async def apply(self, job: Job, status: JobStatus, action: Action) -> None: ...


@dataclass
class _QueueSlot:
    task: asyncio.Task[None] | None = None
    timer: asyncio.TimerHandle | None = None
    again: bool = False
    errors: int = 0


class Reconciler:
    """A job is decided by one task at a time, and any number of calls meanwhile cost one more."""

    runtime: Runtime

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._entries: dict[Key, _QueueSlot] = {}
        self._closed = False

    def wake(self, key: Key, after: float = 0) -> None:
        if self._closed:
            return
        entry, loop = self._entries.setdefault(key, _QueueSlot()), asyncio.get_running_loop()
        if after <= 0:
            entry.again = True
            entry.task = entry.task or asyncio.create_task(self._work(key, entry))
        elif entry.timer is None or entry.timer.when() > loop.time() + after:
            if entry.timer:
                entry.timer.cancel()
            entry.timer = loop.call_later(after, self._ring, key, entry)

    async def close(self) -> None:
        self._closed = True
        tasks = [entry.task for entry in self._entries.values() if entry.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _ring(self, key: Key, entry: _QueueSlot) -> None:
        entry.timer = None
        self.wake(key)

    async def _work(self, key: Key, entry: _QueueSlot) -> None:
        while entry.again:
            entry.again = False
            try:
                with self._metrics.reconcile_seconds.time():
                    await self._reconcile(key)
                entry.errors = 0
            except Stale:
                self.wake(key, after=1)  # or sooner, when the change itself arrives
            except Exception as error:
                entry.errors += 1
                self._metrics.reconcile_errors.inc()
                # The trace of a fault of ours is worth seeing once. That of an outage is not.
                is_bug = entry.errors == 1 and not isinstance(error, OSError)
                log.warning("job=%s/%s %r", key.namespace, key.name, error, exc_info=is_bug)
                await asyncio.sleep(min(0.1 * 2 ** min(entry.errors, 8), _LONGEST_RETRY_SECONDS))
                entry.again = True
        entry.task = None
        if entry.timer is None:
            del self._entries[key]

    async def _reconcile(self, key: Key) -> None:
        seen = await self.runtime.observe(key)
        if seen is None:
            self._metrics.forget(key)
            return
        now = time.time()
        decision = decide(seen, now)
        if decision.status != seen.job.status:
            await self.runtime.write_status(seen.job, decision.status)
            self.wake(key)  # one step may open the way for the next
        self._metrics.record(key, seen, decision.status, now)
        if decision.wake_time is not None:
            self.wake(key, after=decision.wake_time - time.time() + 0.01)
        acts = (self.runtime.apply(seen.job, decision.status, one) for one in decision.actions)
        for result in await asyncio.gather(*acts, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
