"""The loop, the local runtime and real agents with their forkservers, over a stand-in worker."""

import asyncio
import re
from pathlib import Path

import pytest

from stoker_api import manifests
from stoker_api.base import API_VERSION
from stoker_api.protocol import NOTES_CUT
from stoker_operator.local.runtime import LocalRuntime
from support.standin_worker import AGENT_COMMAND


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))


def run(env, *, nodes=1, stop_at=None, **spec):
    variables = [{"name": name, "value": value} for name, value in env.items()]
    spec |= {
        "workers": {"nodes": nodes, "processesPerNode": 2, "env": variables},
        "seq2seq": {"model": "unused", "train": "unused.jsonl"},
        "output": {"path": "out"},
    }
    job = {"apiVersion": API_VERSION, "kind": "TrainJob", "metadata": {"name": "j"}, "spec": spec}
    lines = []

    def on_status(job):
        progress = job.status.progress
        if stop_at and progress and progress.done >= stop_at and not runtime.interrupted:
            runtime.interrupt()

    runtime = LocalRuntime([manifests.parse(job)], on_status, lines.append, AGENT_COMMAND)
    (ended,) = asyncio.run(runtime.run())
    return ended.status, "\n".join(lines)


def test_a_killed_rank_restarts_every_rank_from_the_same_forkservers():
    status, log = run({"FAULT": "kill"}, nodes=2)

    assert (status.phase, status.restarts, status.run.serial) == ("Succeeded", 1, 2)
    assert re.match(r"Rank 3 on node local-1 .*killed by signal 9", status.last_fault.message)
    starts = re.findall(r"job=j node=local-\d rank=(\d) attempt \d pid \d+ forked from (\d+)", log)
    assert len(starts) == 8
    assert len(set(starts)) == 4
    assert (status.progress.done, status.progress.percent) == (6, 100)
    assert status.metrics == {
        "loss": 1 / 6,
        "gradNorm": 2,
        "learningRate": 1e-3,
        "evalLoss": 0.5,
        "chrf": 61,
    }
    assert (status.best.step, status.best.value) == (6, 61)


def test_a_rank_on_a_cpu_reuses_the_memory_of_its_large_tensors():
    status, log = run({"CHURN": "200", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=7"})

    places = re.findall(r"the tensors lay in (\d+) places", log)
    assert (status.phase, len(places)) == ("Succeeded", 2)
    assert max(map(int, places)) < 20


def test_bad_input_fails_at_once_in_the_workers_words():
    status, _ = run({"FAULT": "badInput"})

    assert (status.phase, status.reason, status.restarts) == ("Failed", "InputNotFound", 0)
    assert status.message == "There is no pairs.jsonl. Mount it."


@pytest.mark.parametrize(("fault", "frame"), [("hang", "wait_for_ever"), ("freeze", "_strike")])
def test_a_stall_names_the_rank_logs_its_stack_and_restarts(fault, frame):
    status, log = run({"FAULT": fault}, stallTimeoutSeconds=3)

    assert (status.phase, status.last_fault.reason) == ("Succeeded", "Stalled")
    assert status.last_fault.message.startswith("Rank 1 ")
    assert re.search(rf"rank=1 .* in {frame}", log)
    assert re.search(r"rank=0 .* in _work", log)


def test_suspending_waits_for_rank_0_to_commit_after_its_peers_have_gone():
    status, _ = run({"STEPS": "100000"}, stop_at=2)

    assert (status.phase, status.restarts) == ("Suspended", 0)
    assert int(Path("saved").read_text()) == status.progress.done == status.run.saved


def test_rank_0s_notes_reach_the_status_and_the_log_without_secrets():
    notes = "3 clips were too short\nThe hub refused correct-horse.\n" + "long " * 700

    status, log = run({"NOTES": notes, "HF_TOKEN": "correct-horse"}, nodes=2)

    assert status.message == (
        f"The output is in out. 3 clips were too short. The hub refused [secret]. {NOTES_CUT}"
    )
    assert "long " * 700 in log
    assert "correct-horse" not in log
