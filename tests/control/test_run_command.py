"""`stoker run` as a user runs it, on scripts that need no torch."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

from stoker_api.base import API_VERSION
from support.checks import wait_for

STOKER = str(Path(sys.executable).with_name("stoker"))


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(script, name="script", launch="perProcess", command=None, **spec):
    Path(f"{name}.py").write_text("import os, sys, time\n" + textwrap.dedent(script))
    custom = {"command": command or [sys.executable, f"{name}.py"], "launch": launch}
    spec = {"custom": custom, **spec}
    return {"apiVersion": API_VERSION, "kind": "TrainJob", "metadata": {"name": name}, "spec": spec}


def start(jobs, *options, env=None):
    Path("jobs.yaml").write_text(yaml.safe_dump_all(jobs))
    return subprocess.Popen(
        [STOKER, "run", "jobs.yaml", "-o", "json", *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
    )


def finish(process):
    output, log = process.communicate(timeout=180)
    assert output, log
    result = json.loads(output)
    assert result["kind"] == "List"
    return process.returncode, [item["status"] for item in result["items"]], log


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z" not in stat.read_text()


def test_ranks_get_torchruns_variables_and_the_main_bar_becomes_progress():
    script = """
        from tqdm import tqdm
        names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK".split()
        print("place", *(os.environ[name] for name in names))
        for _ in tqdm(range(900), desc="Loading checkpoint shards"): pass
        for step in tqdm(range(40), mininterval=0):
            for _ in tqdm(range(70), leave=False): pass
        for _ in tqdm(range(7)): pass
    """
    manifest = job(script, workers={"processesPerNode": 2, "image": "unused:1"})

    code, [status], log = finish(start([manifest], "--set", "workers.nodes=2"))

    assert (code, status["phase"]) == (0, "Succeeded")
    assert status["progress"] == {"done": 40, "total": 40, "percent": 100}
    assert [each["type"] for each in status["conditions"]] == ["Complete"]
    places = sorted(line for line in log.splitlines() if line.startswith("place"))
    assert places == [f"place {rank} 4 {rank % 2} 2 {rank // 2}" for rank in range(4)]
    assert "ignores workers.image" in log
    assert log.count("%|") < 30


def test_each_job_ends_in_its_own_way_and_one_failure_fails_the_run():
    reporting = """
        from stoker_agent import report
        report(5, 5, loss=0.25, accuracy=0.5)
        print(*(os.environ["PET_" + name] for name in ["NNODES", "NODE_RANK", "NPROC_PER_NODE"]))
    """
    crashing = """
        if os.environ["RANK"] == "0":
            raise RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer")
        time.sleep(0.5)
        print("logging in with", os.environ["CODE"])
        raise ValueError("the server refused " + os.environ["CODE"])
    """
    secret = {"name": "CODE", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}
    waiting = job("", "waiting", diffusion={"model": "m", "datasets": [{"encodeJob": "absent"}]})
    waiting["spec"] |= {"custom": None, "output": {"path": "out"}}
    jobs = [
        job(crashing, "crashing", workers={"nodes": 2, "env": [secret]}, backoffLimit=1),
        job("", "no-program", command=["no-such-program"]),
        job("", "no-script", command=[sys.executable, "absent.py"]),
        waiting,
        job("time.sleep(600)", "late", activeDeadlineSeconds=1),
        job(reporting, "reporting", "perNode", workers={"processesPerNode": 3}),
    ]

    code, statuses, log = finish(start(jobs, env={"CODE": "correct-horse"}))

    assert code == 1
    assert [(status["reason"], status["restarts"]) for status in statuses] == [
        ("BackoffLimitExceeded", 1),
        ("CommandNotFound", 0),
        ("ScriptNotFound", 0),
        ("EncodeJobNotFound", 0),
        ("DeadlineExceeded", 0),
        ("Completed", 0),
    ]
    assert statuses[0]["message"].startswith("Rank 1 on node local-1")
    assert "ValueError: the server refused [secret]" in statuses[0]["message"]
    assert "correct-horse" not in log + json.dumps(statuses)
    assert statuses[-1]["metrics"] == {"loss": 0.25, "accuracy": 0.5}
    assert "\n1 0 3\n" in log


def test_a_stalled_script_restarts_with_the_stacks_of_every_node():
    script = """
        def stuck(): time.sleep(600)
        if os.environ["STOKER_ATTEMPT"] == "1": stuck()
    """
    code, [status], log = finish(start([job(script, workers={"nodes": 2}, stallTimeoutSeconds=3)]))

    assert (code, status["lastFault"]["reason"]) == (0, "Stalled")
    assert log.count(" in stuck") == 2


PATIENT = """
    import signal, subprocess
    def save(*_):
        time.sleep(0.5)
        open("saved", "w").close()
        sys.exit(0)
    signal.signal(signal.SIGTERM, save)
    if os.environ["STOKER_ATTEMPT"] == "2": sys.exit(0)
    helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with open("pids.partial", "w") as file: print(os.getpid(), helper.pid, os.getppid(), file=file)
    os.rename("pids.partial", "pids")
    time.sleep(600)
"""


def pids():
    wait_for(Path("pids").exists)
    return [int(pid) for pid in Path("pids").read_text().split()]


def test_workers_and_their_children_die_with_the_command():
    with start([job(PATIENT)]) as process:
        started = pids()
        process.kill()
    wait_for(lambda: not any(map(is_alive, started)), timeout=30)


def test_a_killed_agent_is_replaced_and_leaves_no_process():
    process = start([job(PATIENT)])
    *started, agent = pids()
    os.kill(agent, signal.SIGKILL)

    code, [status], _ = finish(process)

    assert (code, status["restarts"], status["run"]["serial"]) == (0, 1, 2)
    assert not any(map(is_alive, started))


def test_ctrl_c_lets_a_script_under_a_shell_save_and_is_never_success():
    command = ["sh", "-c", f"{sys.executable} script.py; true"]
    process = start([job(PATIENT, command=command), job("", "next")])
    os.kill(pids()[1], signal.SIGKILL)
    process.send_signal(signal.SIGINT)

    code, statuses, _ = finish(process)

    assert (code, [status["phase"] for status in statuses]) == (130, ["Suspended", "Suspended"])
    assert Path("saved").exists()


def test_help_imports_nothing_heavy():
    code = "import sys, stoker_cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "kopf", "kubernetes", "aiohttp", "pydantic"} & set(loaded)


def test_figures_that_are_not_finite_are_named_and_the_last_finite_ones_go():
    reporting = """
        from stoker_agent import report
        report(1, 2, loss=0.5, accuracy=0.5, recall=0.5)
        report(2, 2, loss=float("nan"), accuracy=float("inf"))
    """
    drawing = """
        from tqdm import tqdm
        bar = tqdm(range(3), mininterval=0)
        for step in bar: bar.set_postfix(step_loss=float("nan") if step else 0.5)
    """
    code, [reported, drawn], log = finish(start([job(reporting), job(drawing, "drawing")]))

    assert (code, reported["metrics"], "metrics" in drawn) == (0, {"recall": 0.5}, False)
    assert reported["message"].endswith("not finite: loss is nan, accuracy is inf.")
    assert drawn["message"].endswith("not finite: loss is nan.")
    assert reported["message"] in log


@pytest.mark.parametrize("workers", [{"processesPerNode": 2}, {"nodes": 2}])
def test_a_rank_that_hangs_after_rank_0_has_finished_is_a_stall(workers):
    script = """
        def stuck(): time.sleep(600)
        if (os.environ["STOKER_ATTEMPT"], os.environ["RANK"]) == ("1", "1"): stuck()
    """
    manifest = job(script, workers=workers, stallTimeoutSeconds=2, activeDeadlineSeconds=20)

    code, [status], log = finish(start([manifest]))

    assert (code, status["lastFault"]["reason"]) == (0, "Stalled")
    assert "node local-" in status["lastFault"]["message"]
    assert " in stuck" in log


@pytest.mark.parametrize("workers", [{"processesPerNode": 2}, {"nodes": 2}])
def test_a_rank_that_works_on_after_rank_0_has_finished_is_left_alone(workers):
    script = """
        from tqdm import tqdm
        for _ in tqdm(range(1 + 50 * int(os.environ["RANK"])), mininterval=0): time.sleep(0.1)
    """
    code, [status], _ = finish(start([job(script, workers=workers, stallTimeoutSeconds=3)]))
    assert (code, status["restarts"]) == (0, 0)


def test_a_killed_attempts_shared_memory_is_gone_before_the_next(tmp_path):
    script = """
        print("found", *sorted(os.listdir("shm")))
        if os.environ["STOKER_ATTEMPT"] == "1":
            os.makedirs("shm/loader/batches")
            open("shm/torch_1_2", "w").close()
            os.symlink(os.path.abspath("shm/staged"), "shm/link")
            os.kill(os.getpid(), 9)
    """
    Path("shm/staged/data").mkdir(parents=True)

    code, _, log = finish(start([job(script)], env={"STOKER_SHARED_MEMORY": f"{tmp_path}/shm"}))

    assert (code, log.count("found staged\n")) == (0, 2)
    assert Path("shm/staged/data").exists()
