"""The agent as an init container lends it, under a Python that has no packages at all."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from contextlib import suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

from stoker_agent.lend import lend
from stoker_operator.local.pod import free_port
from support.checks import wait_for

SCRIPT = """
import os, time
from stoker_agent import report
report(3, 10, loss=0.5)
while not os.path.exists("finish"): time.sleep(0.05)
"""
NVIDIA_SMI = "#!/bin/sh\necho '0, 97, 1024, 81920'; echo '1, [N/A], 2, 81920'\n"


@pytest.mark.parametrize("python", [sys.executable, "python3.10"])
def test_it_runs_a_script_from_the_images_folder_and_serves_its_metrics(tmp_path, python):
    if not shutil.which(python) or subprocess.run([python, "-V"], capture_output=True).returncode:
        pytest.skip(f"needs {python}")
    # The program itself, since a version manager's shim would need the variables left out below.
    where = [python, "-c", "import sys; print(sys.executable)"]
    python = subprocess.check_output(where, text=True).strip()
    lend(tmp_path)
    (tmp_path / "volume").mkdir()
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    spec = {
        "workers": {"gpusPerNode": 1},
        "custom": {"command": [python, "-S", "train.py"]},
        "terminationGracePeriodSeconds": 5,
    }
    job = {"kind": "TrainJob", "metadata": {"name": "job", "uid": "uid"}, "spec": spec}
    (tmp_path / "job.json").write_text(json.dumps(job))
    port = free_port()
    variables = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "STOKER_LOCAL": "1",
        "STOKER_JOB_DIR": str(tmp_path),
        "STOKER_POD": "pod",
        "STOKER_NODE": "node",
        "STOKER_METRICS_PORT": str(port),
        "STOKER_TERMINATION_LOG": str(tmp_path / "last-words"),
        "STOKER_FIRST_VOLUME": str(tmp_path / "volume"),
    }

    def get(path):
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}{path}") as answer:
            return answer.read().decode()
        return ""

    def order(**fields):
        (tmp_path / "assignment.json").write_text(json.dumps(fields | {"handover": "kill"}))

    command = [python, "-S", tmp_path / "agent"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=variables, stdin=subprocess.PIPE, start_new_session=True
    ) as agent:
        place = {"node_rank": 0, "node_count": 1, "leader_ip": "127.0.0.1", "leader_port": 1}
        order(attempt=1, **place, from_a_newer_operator=True)
        wait_for(lambda: "stoker_progress_done" in get("/metrics"), timeout=60)
        families = text_string_to_metric_families(get("/metrics"))
        values = {family.name: [one.value for one in family.samples] for family in families}
        subset = get("/metrics?name[]=stoker_train_loss")
        (tmp_path / "finish").touch()
        outcome = json.loads(get("/report?since=1-running&wait=60"))["outcome"]
        order(succeeded=True)
        code = agent.wait(60)

    assert values["stoker_gpu_utilization_ratio"] == [0.97]
    assert values["stoker_gpu_memory_used_bytes"] == [2**30, 2**21]
    assert (values["stoker_progress_target"], values["stoker_train_loss"]) == ([10], [0.5])
    assert subset.count("# TYPE") == 1
    assert (outcome, code) == ("succeeded", 0)
    assert json.loads((tmp_path / "last-words").read_text())["figures"]["done"] == 3
