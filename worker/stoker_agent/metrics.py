"""The pod's Prometheus metrics, computed when they are asked for."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.core import Metric as Family

from stoker_agent.attempt import Attempt
from stoker_agent.supervisor import Supervisor
from stoker_api import protocol
from stoker_api.protocol import FIGURE_METRICS, JOB_LABELS, Metric

# A metric, its label values and its value.
_Series = tuple[Metric, tuple[object, ...], float | None]
_SeriesSource = Callable[[Attempt, str], Iterator[_Series]]
_GPU_METRICS = [protocol.GPU_UTILIZATION, protocol.GPU_MEMORY_USED, protocol.GPU_MEMORY_CAPACITY]
_GPU_QUERY = ["nvidia-smi", "--query-gpu=index,utilization.gpu,memory.used,memory.total"]


def registry(supervisor: Supervisor) -> CollectorRegistry:
    """Separate collectors, so that the operator's `?name[]=` costs only what it asks for."""
    result = CollectorRegistry()
    result.register(_Collector(supervisor, _figures, list(FIGURE_METRICS.values())))
    result.register(_Collector(supervisor, _details, []))
    result.register(_Collector(supervisor, _gpus, []))
    return result


class _Collector:
    def __init__(
        self, supervisor: Supervisor, source: _SeriesSource, selectable: list[Metric]
    ) -> None:
        self._supervisor = supervisor
        self._source = source
        self._selectable = selectable

    def describe(self) -> list[Family]:
        return [_family(metric) for metric in self._selectable]

    def collect(self) -> list[Family]:
        attempt = self._supervisor.attempt
        if attempt is None:
            return []
        job = [attempt.job.namespace, attempt.job.kind, attempt.job.name]
        families: dict[Metric, GaugeMetricFamily | CounterMetricFamily] = {}
        for metric, labels, value in self._source(attempt, self._supervisor.pod.node):
            if value is not None:
                family = families.setdefault(metric, _family(metric))
                family.add_metric([*job, *map(str, labels)], value)
        return list(families.values())


def _family(metric: Metric) -> GaugeMetricFamily | CounterMetricFamily:
    kind = CounterMetricFamily if metric.name.endswith("_total") else GaugeMetricFamily
    return kind(metric.name, metric.help, labels=[*JOB_LABELS, *metric.labels])


def _figures(attempt: Attempt, node: str) -> Iterator[_Series]:
    figures = attempt.progress.figures()
    for name, metric in FIGURE_METRICS.items():
        value = getattr(figures, name)
        if metric.labels:
            yield from ((metric, (key,), each) for key, each in value.items())
        else:
            yield metric, (), value


def _details(attempt: Attempt, node: str) -> Iterator[_Series]:
    yield protocol.ATTEMPT, (node,), attempt.assignment.attempt
    yield protocol.ETA, (), attempt.progress.figures().eta_seconds
    yield protocol.CHECKPOINT_AGE, (), attempt.progress.checkpoint_age()
    if attempt.job.is_custom:
        return
    for number, rank in attempt.progress.ranks.items():
        yield protocol.WORK_ITEMS, (node, number), rank.state.get("worked", 0)
        for stage, seconds in rank.state.get("stages", {}).items():
            yield protocol.STAGE_SECONDS, (node, number, stage), seconds
        if attempt.outcome is None:
            yield protocol.RANK_PHASE, (node, number, rank.phase.value), 1
            yield protocol.HEARTBEAT_AGE, (node, number), time.monotonic() - rank.moved


def _gpus(attempt: Attempt, node: str) -> Iterator[_Series]:
    if not attempt.job.uses_gpus:
        return
    try:
        command = [*_GPU_QUERY, "--format=csv,noheader,nounits"]
        table = subprocess.check_output(command, text=True, timeout=5)
    except (OSError, subprocess.SubprocessError):
        return
    for row in table.splitlines():
        index, *cells = row.split(", ")
        for metric, cell, unit in zip(_GPU_METRICS, cells, [0.01, 2**20, 2**20], strict=False):
            with suppress(ValueError):  # a MIG slice says "[N/A]"
                yield metric, (node, index), float(cell) * unit
