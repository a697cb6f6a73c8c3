"""Keeps an ear on each agent: its report at once when it changes, and the leader's figures."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter
from yarl import URL

from stoker_api.protocol import (
    FIGURE_METRICS,
    METRICS_PATH,
    REPORT_PATH,
    Assignment,
    Figures,
    Report,
)
from stoker_operator.observation import Key, Pod, Sighting, State

log = logging.getLogger(__name__)

_LARGEST_ANSWER_BYTES = 32 * 1024
_FOLLOWER_WAIT_SECONDS = 25
_LONGEST_INTERVAL_SECONDS = 12
_JOBS_PER_SECOND = 50  # the status writes that progress may cause, until the longest interval
_TIMEOUT_SECONDS = 10
_REPORT = TypeAdapter(Report)
_FIELDS = {metric.name: name for name, metric in FIGURE_METRICS.items()}
_SUBSET = [("name[]", name) for name in _FIELDS]


def parse_report(text: str | bytes) -> Report:
    return _REPORT.validate_json(text)


def parse_figures(text: str) -> Figures:
    values: dict[str, Any] = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples if family.name in _FIELDS else []:
            name = _FIELDS[family.name]
            if labels := FIGURE_METRICS[name].labels:
                values.setdefault(name, {})[sample.labels.get(labels[0], "")[:40]] = sample.value
            else:
                values[name] = sample.value
    return Figures(**values)


def _leads(pod: Pod) -> bool:
    return isinstance(pod.order, Assignment) and pod.order.node_rank == 0


@dataclass
class _ScrapedJob:
    sightings: dict[str, Sighting] = field(default_factory=dict)
    tasks: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    pods: dict[str, Pod] = field(default_factory=dict)


class Scraper:
    """One task for each running pod, so that one that hangs delays no other."""

    def __init__(self, changed: Callable[[Key], None], shortest_interval: int) -> None:
        self._changed = changed
        self._shortest_interval = shortest_interval
        self._jobs: dict[Key, _ScrapedJob] = {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,  # so that the size cap holds
            skip_auto_headers=["Accept-Encoding", "User-Agent"],
        )

    def follow(self, key: Key, pods: list[Pod], remember: Iterable[str]) -> dict[str, Sighting]:
        """Follow these pods alone, and forget all others but those whose uids are given."""
        job = self._jobs.setdefault(key, _ScrapedJob())
        job.pods = {pod.uid: pod for pod in pods if pod.state is State.RUNNING and pod.ip}
        for uid in job.tasks.keys() - job.pods.keys():
            job.tasks.pop(uid).cancel()
        for uid in job.pods.keys() - job.tasks.keys():
            job.tasks[uid] = asyncio.create_task(self._listen(key, job, uid))
        for uid in job.sightings.keys() - {pod.uid for pod in pods} - set(remember):
            del job.sightings[uid]
        return dict(job.sightings)

    def take_last_words(self, key: Key, uid: str, report: Report) -> None:
        """A pod's termination message, which may be gone by the time the job is next decided."""
        job = self._jobs.setdefault(key, _ScrapedJob())
        if task := job.tasks.pop(uid, None):
            task.cancel()
        self._record(key, job, uid, report, None)

    def forget(self, key: Key) -> None:
        for task in self._jobs.pop(key, _ScrapedJob()).tasks.values():
            task.cancel()

    async def close(self) -> None:
        for key in list(self._jobs):
            self.forget(key)
        await self._session.close()

    async def _listen(self, key: Key, job: _ScrapedJob, uid: str) -> None:
        state, pause, has_waited = "", 0.05, False
        while True:
            pod, began = job.pods[uid], time.monotonic()
            wait = self._interval(pod)
            if state and not has_waited:  # or all of a new operator's answers fall together
                wait, has_waited = random.randint(1, wait), True
            try:
                report, figures = await self._ask(pod, state, wait)
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                log.debug("No answer from pod %s: %r", pod.name, error)
                self._record_silence(key, job, uid)
                state, pause = "", min(2 * pause, 5)
                await asyncio.sleep(pause)
                continue
            self._record(key, job, uid, report, figures)
            # An endpoint that does not wait as asked must not keep us busy.
            least = 1 if report.state == state else 0.05
            state, pause = report.state, 0.05
            await asyncio.sleep(began + least - time.monotonic())

    def _interval(self, pod: Pod) -> int:
        interval = max(self._shortest_interval, len(self._jobs) // _JOBS_PER_SECOND)
        return min(interval, _LONGEST_INTERVAL_SECONDS) if _leads(pod) else _FOLLOWER_WAIT_SECONDS

    async def _ask(self, pod: Pod, since: str, wait: int) -> tuple[Report, Figures | None]:
        query = [("since", since), ("wait", str(wait)), ("pod", pod.name)]
        report = parse_report(await self._get(pod, REPORT_PATH, query, wait))
        if report.pod != pod.name:
            raise ValueError(f"its address now belongs to {report.pod!r}")
        if not _leads(pod) or report.outcome or not report.attempt:
            return report, None
        text = await self._get(pod, METRICS_PATH, [*_SUBSET, ("pod", pod.name)], 0)
        return report, parse_figures(text.decode())

    async def _get(self, pod: Pod, path: str, query: list[tuple[str, str]], wait: int) -> bytes:
        url = URL.build(scheme="http", host=pod.ip, port=pod.port, path=path, query=query)
        timeout = aiohttp.ClientTimeout(total=wait + _TIMEOUT_SECONDS)
        async with self._session.get(url, timeout=timeout, allow_redirects=False) as response:
            if response.status != 200:
                raise ValueError(f"it answered {response.status}")
            body = b""
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > _LARGEST_ANSWER_BYTES:
                    raise ValueError("its answer is too large")
            return body

    def _record(
        self, key: Key, job: _ScrapedJob, uid: str, report: Report, figures: Figures | None
    ) -> None:
        old = job.sightings.get(uid)
        same = old and old.answering and old.report and old.report.state == report.state
        new = Sighting(report, old.since if old and same else time.time(), True, figures)
        if new != old:
            job.sightings[uid] = new
            self._changed(key)

    def _record_silence(self, key: Key, job: _ScrapedJob, uid: str) -> None:
        old = job.sightings.get(uid)
        if old is None or old.answering:
            job.sightings[uid] = Sighting(old.report if old else None, time.time(), False)
            self._changed(key)
