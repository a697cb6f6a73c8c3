"""The operator's Prometheus metrics. A job's series go when the job does."""

import time
from collections import Counter as Tally
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from stoker_api.jobs import KINDS
from stoker_api.protocol import JOB_LABELS
from stoker_api.status import JobStatus
from stoker_operator.draft import JobPhase, status_of
from stoker_operator.observation import Key, Observation, State

_RECOVERY_BUCKETS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600)


@dataclass
class _Account:
    """One job's use of its devices since this operator took the lead, in device-seconds."""

    uid: str | None
    status: JobStatus
    time: float
    gpus: int = 0
    devices: int = 0  # GPUs, or nodes where there are none
    held: float = 0
    unsaved: float = 0  # spent on progress that a fault would undo
    productive: float = 0
    held_at_progress: float | None = None  # None until the attempt has shown progress
    fault_time: float | None = None
    restarts: Tally[str] = field(default_factory=lambda: Tally(Crashed=0))

    def held_until(self, now: float) -> float:
        return self.held + self.devices * max(0, now - self.time)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.leader = Gauge(
            "stoker_operator_leader", "1 while this replica leads.", registry=self.registry
        )
        self.reconcile_seconds = Histogram(
            "stoker_reconcile_seconds", "Time to observe, decide and act.", registry=self.registry
        )
        self.reconcile_errors = Counter(
            "stoker_reconcile_errors_total", "Reconciles that failed.", registry=self.registry
        )
        self._recovery_seconds = Histogram(
            "stoker_recovery_seconds",
            "Time from a fault until the job shows progress again.",
            ["job_kind"],
            buckets=_RECOVERY_BUCKETS,
            registry=self.registry,
        )
        for kind in KINDS:
            self._recovery_seconds.labels(kind)
        self._accounts: dict[Key, _Account] = {}
        self.registry.register(self)

    def record(self, key: Key, seen: Observation, status: JobStatus, now: float) -> None:
        account = self._accounts.get(key)
        if account is None or account.uid != seen.job.metadata.uid:
            account = self._accounts[key] = _Account(
                seen.job.metadata.uid, status_of(seen.job), now
            )
        account.held, account.time = account.held_until(now), now
        nodes = sum(bool(pod.node) and pod.state is not State.EXITED for pod in seen.pods)
        account.gpus = nodes * seen.job.spec.workers.gpus_per_node
        account.devices = account.gpus or nodes
        self._book(key, account, account.status, status)
        account.status = status

    def forget(self, key: Key) -> None:
        self._accounts.pop(key, None)

    def _book(self, key: Key, account: _Account, old: JobStatus, new: JobStatus) -> None:
        if new.run.attempt != old.run.attempt:
            account.unsaved, account.held_at_progress = 0, None
        elif _done(new) != _done(old):
            if account.held_at_progress is not None:
                account.unsaved += account.held - account.held_at_progress
            account.held_at_progress = account.held
            if account.fault_time is not None and new.run.active:
                self._recovery_seconds.labels(key.kind).observe(account.time - account.fault_time)
                account.fault_time = None
        if new.run.saved > old.run.saved or new.phase == "Succeeded":
            account.productive += account.unsaved
            account.unsaved = 0
        if new.restarts > old.restarts and new.last_fault:
            account.restarts[new.last_fault.reason] += new.restarts - old.restarts
            account.fault_time = account.fault_time or account.time
        if new.phase == "Suspended":
            account.fault_time = None

    def collect(self) -> Iterator[Metric]:
        phases = Tally((key.kind, account.status.phase) for key, account in self._accounts.items())
        jobs = GaugeMetricFamily("stoker_jobs", "Jobs by phase.", labels=["job_kind", "phase"])
        for kind in KINDS:
            for phase in get_args(JobPhase):
                jobs.add_metric([kind, phase], phases[kind, phase])
        yield jobs
        yield from self._per_job()

    def _per_job(self) -> list[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"stoker_job_{name}", text, labels=[*JOB_LABELS, *labels])

        def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"stoker_job_{name}", text, labels=[*JOB_LABELS, *labels])

        state = gauge("status", "1 for the job's phase and reason.", "phase", "reason")
        nodes = gauge("nodes", "Pods in the running attempt.")
        gpus = gauge("gpus", "GPUs that the job's pods hold.")
        progress = gauge("progress_ratio", "The share of the job that is done.")
        restarts = counter("restarts_total", "Restarts by first cause.", "cause")
        held = counter("held_seconds_total", "GPU-seconds held; node-seconds without GPUs.")
        productive = counter("productive_seconds_total", "Those that made lasting progress.")
        goodput = gauge("goodput_ratio", "The share of held time that made lasting progress.")
        for key, account in self._accounts.items():
            job, status = [key.namespace, key.kind, key.name], account.status
            state.add_metric([*job, status.phase or "", status.reason or ""], 1)
            nodes.add_metric(job, status.nodes)
            gpus.add_metric(job, account.gpus)
            if status.progress and status.progress.total:
                progress.add_metric(job, status.progress.done / status.progress.total)
            for cause, count in account.restarts.items():
                restarts.add_metric([*job, cause], count)
            seconds = account.held_until(time.time())
            held.add_metric(job, seconds)
            productive.add_metric(job, account.productive)
            # Work that awaits its checkpoint is neither lost nor safe, so it is left out.
            if seconds > account.unsaved:
                goodput.add_metric(job, account.productive / (seconds - account.unsaved))
        return [state, nodes, gpus, progress, restarts, held, productive, goodput]


def _done(status: JobStatus) -> int:
    return status.progress.done if status.progress else 0
