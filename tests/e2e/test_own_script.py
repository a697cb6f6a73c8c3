import json
from pathlib import Path

from support.cluster import images, workloads
from support.cluster.namespace import core, manifest
from support.control_scripts import in_pod, script_job, wait_until_pods_end, working

TRAINER_SCRIPT = Path(__file__).parents[2] / "examples/own-script/train.py"


def test_an_unchanged_trainer_script_shows_its_progress_on_two_nodes(namespace):
    inputs = workloads.seq2seq_job(namespace, "unused", 1)["spec"]["seq2seq"]
    script = namespace.put(TRAINER_SCRIPT, "scripts/train.py")
    command = [
        *("torchrun", script, "--model", inputs["model"], "--pairs", inputs["train"]),
        *("--output_dir=runs/trainer", "--max_steps=150", "--use_cpu"),
        *("--eval_strategy=steps", "--eval_steps=50"),
    ]
    custom = {"command": command, "launch": "perNode"}
    job = namespace.apply(manifest("TrainJob", "trainer", {"nodes": 2}, custom=custom))

    moving = working(job, 2)["progress"]
    assert (moving["total"], "eta" in moving) == (150, True)
    done = job.wait_for_phase("Succeeded")

    assert (done["progress"]["done"], done["restarts"]) == (150, 0)
    assert namespace.kubectl("get", job.reference, "--no-headers").split()[1:3] == [
        "Succeeded",
        "100",
    ]
    output = namespace.data / "runs/trainer"
    assert (
        json.loads((output / "checkpoint-150/trainer_state.json").read_text())["global_step"] == 150
    )
    assert (output / "checkpoint-150/rng_state_1.pth").exists()  # a second rank took part


def test_an_image_built_for_root_is_lent_the_agent_and_its_secrets_stay_hidden(namespace, local):
    namespace.create(core("Secret", "login", stringData={"PHRASE": "open-sesame"}))
    source = (
        "import getpass, os, pathlib\n"
        "(pathlib.Path.home() / getpass.getuser()).touch()\n"
        "print('path', os.environ['PYTHONPATH'])\n"
        "raise KeyError(os.environ['PHRASE'])"
    )
    workers = {
        "image": images.BASE_IMAGE,  # plain Debian, with no package of ours and no user 1000
        "envFrom": [{"secretRef": {"name": "login"}}],
    }
    job = namespace.apply(script_job("lent", source, workers, backoffLimit=0))

    assert "KeyError: '[secret]'" in job.wait_for_phase("Failed")["message"]
    wait_until_pods_end(job)
    (pod,) = job.pods()
    assert "path /stoker/lent/path" in job.logs(pod)
    assert "open-sesame" not in job.logs(pod) + json.dumps(pod) + namespace.describe()


def test_a_restart_finds_shared_memory_empty_and_a_mounted_secret_stays_hidden(namespace):
    namespace.create(core("Secret", "mounted", stringData={"key": "open/sesame"}))
    source = (
        "import os, pathlib, urllib.parse\n"
        "left = pathlib.Path('/dev/shm/left')\n"
        "assert not left.exists()\n"
        "left.touch()\n"
        "if os.environ['STOKER_ATTEMPT'] == '1':\n"
        "    raise KeyError(urllib.parse.quote_plus(pathlib.Path('/keys/key').read_text()))"
    )
    workers = in_pod(
        volumes=[{"name": "keys", "secret": {"secretName": "mounted"}}],
        containers=[{"name": "worker", "volumeMounts": [{"name": "keys", "mountPath": "/keys"}]}],
    )
    job = namespace.apply(script_job("restarted", source, workers, backoffLimit=1))

    status = job.wait_for_phase("Succeeded")

    assert (status["restarts"], status["run"]["serial"]) == (1, 1)
    assert "KeyError: '[secret]'" in status["lastFault"]["message"]
