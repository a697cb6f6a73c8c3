"""One apply takes photos to a trained model, while a real Prometheus watches."""

import math
import re
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from diffusers import DiffusionPipeline

from support.checks import wait_for
from support.cluster import faults, prometheus
from support.cluster.commands import run
from support.cluster.namespace import manifest
from support.cluster.workloads import encode_job, pipeline, read_steps
from support.deploy import ALERTS, dashboards, fill_in, panel_queries

PHOTOS, STEPS = 400, 200
JOB_NAMES = {"stoker-fleet": ".+", "stoker-EncodeJob": "photos", "stoker-TrainJob": "painter"}


def train_job(namespace):
    return manifest(
        "TrainJob",
        "painter",
        {"nodes": 2},
        diffusion={
            "model": pipeline(namespace),
            "datasets": [{"encodeJob": "photos"}],
            "validationFraction": 0.02,
        },
        training={"globalBatchSize": 4, "steps": STEPS, "learningRate": 1e-3},
        evaluation={"everySteps": 25},
        checkpoint={"everySteps": 25},
        output={"path": "runs/painter"},
    )


def scrape_when_working(job, seen):
    """Keeps what the job's pods serve, and returns them."""
    pods = job.wait_until_working()
    assert pods, f"{job.reference} ended before both pods had worked"
    seen.endpoints += map(job.namespace.metrics, pods)
    return pods


@pytest.fixture(scope="module")
def seen(installed, tmp_path_factory):
    """Runs both jobs to their end, with one crash for the panels about recovery."""
    seen = SimpleNamespace(start=time.time(), endpoints=[], prometheus=None)
    with ExitStack() as cleanup:
        cleanup.callback(installed.delete_jobs)
        if installed.cluster.local:
            watching = prometheus.watching(installed, tmp_path_factory.mktemp("prometheus"))
            seen.prometheus = cleanup.enter_context(watching)
        encode, train = installed.apply(
            encode_job(installed, "photos", PHOTOS, 256, workers={"nodes": 2}), train_job(installed)
        )
        scrape_when_working(encode, seen)
        seen.waiting, seen.pods_while_waiting = train.status(), train.pods()
        encode.wait_for_phase("Succeeded")
        faults.signal_rank(train, scrape_when_working(train, seen)[1], "KILL")
        seen.trained = train.wait_for_phase("Succeeded")
        seen.endpoints += map(installed.metrics, installed.operator_pods())
        seen.end = time.time()
        yield seen


def test_one_apply_of_both_jobs_ends_with_a_trained_model(installed, seen):
    assert seen.waiting["phase"] == "Pending"
    assert "photos" in seen.waiting["message"]
    assert seen.pods_while_waiting == []
    assert seen.trained["progress"]["done"] == STEPS

    output = installed.data / "runs/painter"
    losses = [step["loss"] for step in read_steps(output)]
    assert len(losses) == STEPS
    assert sum(losses[-30:]) < sum(losses[:30])
    before, after = (
        DiffusionPipeline.from_pretrained(folder).transformer
        for folder in (installed.data / pipeline(installed), output / "model")
    )
    assert not torch.equal(before.proj_out.weight, after.proj_out.weight)


def test_every_endpoint_passes_promtool(seen):
    for text in seen.endpoints:
        assert "stoker_" in text
        run("promtool", "check", "metrics", stdin=text)


@pytest.mark.parametrize("dashboard", dashboards(), ids=lambda each: each["uid"])
def test_every_query_of_a_dashboard_returns_data(local, installed, seen, dashboard):
    def has_data(query):
        series = seen.prometheus.query(query, seen.start, seen.end)
        return any(math.isfinite(float(value)) for each in series for _, value in each["values"])

    chosen = {"namespace": installed.name, "job": JOB_NAMES[dashboard["uid"]]}
    queries = [
        (title, query)
        for title, query in panel_queries(dashboard, **chosen)
        if "stoker_gpu_" not in query  # The cluster's GPUs are no devices.
    ]
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        wanted = f'{series.removesuffix("}")}, {label}=~"{chosen[variable["name"]]}"}}'
        queries.append((variable["name"], fill_in(wanted, **chosen)))
    assert [(title, query) for title, query in queries if not has_data(query)] == []


def test_the_alerts_read_real_metrics_and_stay_quiet(local, seen):
    for metric in set(re.findall(r"(?<!:)\bstoker_\w+", ALERTS.read_text())):
        assert seen.prometheus.query(metric, seen.start, seen.end), metric
    assert seen.prometheus.query("rank:stoker_seconds_per_item:rate10m", seen.start, seen.end)
    assert not seen.prometheus.query('ALERTS{alertstate="firing"}', seen.start, seen.end)


def test_a_deleted_jobs_series_end(local, installed, seen):
    of_the_jobs = '{__name__=~"stoker_.*", job_name=~"photos|painter"}'
    assert seen.prometheus.now(of_the_jobs)
    installed.delete_jobs()
    wait_for(lambda: not seen.prometheus.now(of_the_jobs), "the series to end", interval=1)
