import json
import sys

import pytest

from stoker_agent import attempt, supervisor, system
from stoker_agent.endpoints import encode
from stoker_agent.pod import OwnPod
from stoker_api.protocol import ExitCode, Outcome
from stoker_operator.scrape import parse_report


def supervise(folder, source, **spec):
    custom = {"command": [sys.executable, "-c", source]}
    spec |= {"workers": {"gpusPerNode": 0}, "custom": custom, "terminationGracePeriodSeconds": 1}
    job = {"kind": "TrainJob", "metadata": {"name": "job", "uid": "uid"}, "spec": spec}
    place = {"node_rank": 0, "node_count": 1, "leader_ip": "127.0.0.1", "leader_port": 1}
    (folder / "job.json").write_text(json.dumps(job))
    (folder / "assignment.json").write_text(json.dumps(place | {"attempt": 1, "handover": "kill"}))
    return supervisor.Supervisor(OwnPod("pod", "node", folder), folder, "")


@pytest.mark.parametrize(
    ("ending", "code", "outcome"),
    [("pass", 0, Outcome.SUCCEEDED), ("raise KeyError('é' * 9000)", 1, Outcome.CRASHED)],
)
def test_a_pod_that_no_operator_hears_exits_with_a_report_that_the_kubelet_keeps(
    tmp_path, monkeypatch, ending, code, outcome
):
    monkeypatch.setattr(supervisor, "_LINGER_SECONDS", 0.1)
    diverged = "from stoker_agent import report; report(1, 2, loss=float('nan'))"
    agent = supervise(tmp_path, f"{diverged}\n{ending}")

    assert agent.run() == code
    message = encode(agent.report())
    assert len(message) < 4096
    assert (parse_report(message).outcome, parse_report(message).figures.done) == (outcome, 1)


def test_a_rank_that_will_not_die_costs_its_pod(tmp_path, monkeypatch):
    # No process can be made unkillable on purpose, so the signals go astray instead.
    signalled = set()
    monkeypatch.setattr(attempt, "UNKILLABLE_SECONDS", 0.1)
    monkeypatch.setattr(system, "send", lambda pid, _: signalled.add(pid))
    leave = tmp_path / "leave"
    source = f"import os, time\nwhile not os.path.exists({str(leave)!r}): time.sleep(0.05)"
    agent = supervise(tmp_path, source, stallTimeoutSeconds=0.2)
    try:
        assert agent.run() == ExitCode.CRASHED
    finally:
        leave.touch()
    assert signalled
    assert agent.report().outcome is Outcome.STUCK
