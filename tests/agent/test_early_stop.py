"""A pod that is deleted as it starts. The agent is process 1 of a namespace of the test's own."""

import os
import shlex
import subprocess
import sys

import pytest

from stoker_agent.lend import lend
from stoker_api.protocol import ExitCode
from stoker_api.status import Run
from stoker_operator.datasets import job_file
from stoker_operator.kube.pods import build_pod
from stoker_operator.kube.settings import Settings
from support.control_world import make_job

AS_PROCESS_1 = ["unshare", "--pid", "--kill-child", "--mount-proc"]
# Stands in for a library that is slow to import, and is still at it when the pod is deleted.
SLOW_IMPORT = "import os, time\nos.kill(1, 15)\ntime.sleep(600)"


@pytest.fixture
def run_in_pod(tmp_path):
    if subprocess.run(f"{shlex.join(AS_PROCESS_1)} true", shell=True).returncode:
        pytest.skip("needs the right to make a PID namespace")
    (tmp_path / "job.json").write_text(job_file(make_job(), Run()))
    variables = os.environ | {
        "PYTHONPATH": str(tmp_path / "libraries"),
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        "STOKER_LOCAL": "1",
        "STOKER_JOB_DIR": str(tmp_path),
        "STOKER_POD": "pod",
        "STOKER_NODE": "node",
        "STOKER_METRICS_PORT": "0",
        "STOKER_TERMINATION_LOG": str(tmp_path / "last-words"),
    }
    (tmp_path / "libraries").mkdir()

    def run(*command):
        command = [*AS_PROCESS_1, *command]
        with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE) as pod:
            try:
                return pod.wait(60)
            finally:
                pod.kill()

    return run


@pytest.mark.parametrize("library", ["prometheus_client", "torch"])
def test_the_agent_leaves_in_the_middle_of_its_imports(tmp_path, run_in_pod, library):
    (tmp_path / f"libraries/{library}.py").write_text(SLOW_IMPORT)
    assert run_in_pod(sys.executable, "-m", "stoker_agent") == ExitCode.INTERRUPTED


def test_a_lent_agent_leaves_in_the_middle_of_its_imports(tmp_path, run_in_pod):
    lend(tmp_path)
    (tmp_path / "agent/prometheus_client/__init__.py").write_text(SLOW_IMPORT)
    assert run_in_pod(sys.executable, tmp_path / "agent") == ExitCode.INTERRUPTED


def test_the_pods_hook_holds_the_signal_back_until_the_agent_listens(run_in_pod):
    pod = build_pod(make_job(), Run(), Settings(worker_image="worker:1"))
    (worker,) = pod["spec"]["containers"]
    hook = worker.get("lifecycle", {}).get("preStop", {"exec": {"command": ["true"]}})
    kubelet = f"{shlex.join(hook['exec']['command'])}; kill -TERM 1"
    slow_start = f"({kubelet}) & sleep 1; exec {shlex.join(worker['command'])}"

    assert run_in_pod("sh", "-c", slow_start) == ExitCode.INTERRUPTED
