"""Each message that names a cure is provoked, the cure is followed, and the job then goes ahead."""

import asyncio
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from stoker_agent import causes
from stoker_agent.lines import LastWords
from stoker_api import manifests
from stoker_api.protocol import LOCAL_ENV, Outcome
from stoker_cli.main import app
from stoker_operator.identity import KUEUE_QUEUE_LABEL
from stoker_operator.local.runtime import LocalRuntime
from support.control_cluster import VOLUME, Cluster, manifest, trains_on
from support.control_world import World, make_job
from support.standin_worker import AGENT_COMMAND

ON_A_CLAIM = {"volumes": [VOLUME]}
SCRIPT = f"#!{sys.executable}\npass\n"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))


def rerun(*overrides):
    """Runs the very command that the message gives."""

    def follow(cluster):
        command = re.search("`stoker (rerun .*?)`", cluster.status()["message"])[1]
        cluster.stoker(*shlex.split(command), *(f"--set={each}" for each in overrides))

    return follow


def edit(**spec):
    return lambda cluster: cluster.edit(**spec)


def remove_queue_label(cluster):
    del cluster.jobs["job"]["metadata"]["labels"][KUEUE_QUEUE_LABEL]
    rerun()(cluster)


def apply_encode_job(cluster):
    cluster.apply(manifest("encode", "photos"))
    cluster.end("photos", "Succeeded")


def by_path():
    return manifest(seq2seq=None, diffusion={"model": "m", "datasets": [{"path": "out"}]})


def apply_with_path(cluster):
    cluster.delete("job")
    cluster.apply(by_path())


def claim(name):
    return {"volumes": [VOLUME | {"claimName": name}]}


AS_BY_KUEUE = {"podTemplate": {"metadata": {"labels": {"kueue.x-k8s.io/managed": "true"}}}}
ELASTIC = manifest(
    labels={KUEUE_QUEUE_LABEL: "a"}, workers=ON_A_CLAIM | AS_BY_KUEUE | {"minNodes": 1}
)
SHARED_OUT = manifest(workers=claim("one-node") | {"nodes": 2})
ON_A_CLUSTER = [
    (manifest(suspend=True), "Set spec.suspend to false", edit(suspend=False)),
    (manifest(workers={}), "claim in workers.volumes", rerun(f"workers.volumes=[{VOLUME}]")),
    (manifest(output={"path": "/out"}), "on a writable claim", rerun("output.path=out")),
    (manifest(workers={}), "gs:// or az:// address", rerun("output.path=s3://bucket/out")),
    (ELASTIC, "Remove minNodes", rerun("workers.minNodes=null")),
    (ELASTIC, f"the label {KUEUE_QUEUE_LABEL}", remove_queue_label),
    (trains_on("photos"), "Apply it", apply_encode_job),
    (trains_on("photos"), "delete this job and apply it with the dataset's path", apply_with_path),
    (manifest(workers=claim("new")), "Create it", lambda it: it.claims.update(new="ReadWriteMany")),
    (SHARED_OUT, "ReadWriteMany claim in workers.volumes", edit(workers=ON_A_CLAIM)),
    (SHARED_OUT, "set workers.nodes to 1", edit(workers={"nodes": 1})),
    (
        manifest(workers=ON_A_CLAIM | {"podTemplate": {"spec": {"containers": [{"image": "a"}]}}}),
        "Correct workers.podTemplate",
        edit(workers={"podTemplate": {"spec": {"containers": [{"name": "worker"}]}}}),
    ),
]


@pytest.mark.parametrize(("job", "cure", "follow"), ON_A_CLUSTER, ids=[r[1] for r in ON_A_CLUSTER])
def test_on_a_cluster(job, cure, follow):
    cluster = Cluster(job)
    cluster.claims["one-node"] = "ReadWriteOnce"
    assert cure in cluster.status()["message"]

    follow(cluster)

    assert (cluster.status()["reason"], bool(cluster.pods_of())) == ("Starting", True)


def test_a_dataset_on_another_volume():
    cluster = Cluster(manifest("encode", "photos", workers=claim("other")), trains_on("photos"))
    cluster.end("photos", "Succeeded")
    assert "Add it to workers.volumes" in cluster.status()["message"]

    cluster.claims["other"] = "ReadWriteMany"
    cluster.edit(workers={"volumes": [VOLUME, {"claimName": "other", "mountPath": "/other"}]})

    assert cluster.status()["run"]["datasets"] == {"photos": "/other/out"}


def test_a_failed_encode_job_is_rerun_by_the_command_in_its_train_jobs_message():
    cluster = Cluster(manifest("encode", "photos", output={"path": "/out"}), trains_on("photos"))
    assert cluster.status()["reason"] == "EncodeJobFailed"

    rerun("output.path=out")(cluster)
    cluster.end("photos", "Succeeded")

    assert cluster.status()["reason"] == "Starting"


@pytest.mark.parametrize("outcome", [Outcome.BAD_INPUT, Outcome.CRASHED])
def test_a_workers_cure_comes_with_the_way_to_change_a_finished_job(outcome):
    world = World(make_job("custom", backoffLimit=0))
    world.run()
    world.report(world.members[0], outcome, "Correct custom.command.")
    cluster = Cluster(manifest("custom"))
    cluster.jobs["job"]["status"] = world.run().to_dict()

    rerun("custom.command=[python, right.py]")(cluster)

    assert "right.py" in json.dumps(cluster.pods_of())


@pytest.mark.parametrize("is_local", [False, True])
def test_only_a_clusters_messages_speak_of_its_resources_and_network(monkeypatch, is_local):
    if is_local:
        monkeypatch.setenv(LOCAL_ENV, "1")
    _, failure = causes.explain_exit(0, -9, None, LastWords(), out_of_memory=True)
    world = World(make_job())
    world.extra = {"is_local": is_local}
    world.run()
    world.silence(world.members[0])

    assert ("resourcesPerNode" in failure.message) != is_local
    assert ("network policies" in world.run(10).message) != is_local


def run_here(*jobs, interrupt=False):
    def on_status(job):
        if interrupt and job.status.progress and not runtime.interrupted:
            runtime.interrupt()

    runtime = LocalRuntime(list(map(manifests.parse, jobs)), on_status, print, AGENT_COMMAND)
    return asyncio.run(runtime.run())[0].status


def script(*command):
    return manifest("custom", custom={"command": list(command)})


def write(name, text=SCRIPT, mode=0o755):
    Path(name).write_text(text)
    Path(name).chmod(mode)


# A job, its cure, and what following that leaves to be run.
HERE = [
    (script(sys.executable, "a.py"), "Correct custom.command", [script(sys.executable, "ok.py")]),
    (script(sys.executable, "a.py"), "from the folder that holds", lambda: write("a.py")),
    (script("./tool"), "Correct custom.command", [script("./ok.py")]),
    (script("./tool"), "install this program", lambda: write("tool")),
    (script("./plain.py"), "Put its interpreter first", [script(sys.executable, "plain.py")]),
    (script("./bare.py"), "Put its interpreter first", [script(sys.executable, "bare.py")]),
    (trains_on("a"), "Name its manifest too", [trains_on("a"), manifest("encode", "a")]),
    (trains_on("a"), "path in place of encodeJob", [by_path()]),
]


@pytest.mark.parametrize(("job", "cure", "follow"), HERE, ids=[row[1] for row in HERE])
def test_in_a_local_run(job, cure, follow):
    write("ok.py")
    write("plain.py", mode=0o644)
    write("bare.py", "pass\n")
    status = run_here(job)
    assert (status.phase, status.restarts) == ("Failed", 0)
    assert cure in status.message
    assert not re.search("volume|workers.image|rerun", status.message)

    jobs = (follow() or [job]) if callable(follow) else follow

    assert run_here(*jobs).phase == "Succeeded"


def test_a_local_run_that_was_interrupted_goes_on_when_it_is_run_again(monkeypatch):
    monkeypatch.setenv("STEPS", "100000")
    stopped = run_here(manifest(), interrupt=True)
    assert stopped.message == "Stopped. Run the same command again to go on"

    monkeypatch.setenv("STEPS", str(stopped.progress.done + 1))
    ended = run_here(manifest())

    assert (ended.phase, ended.progress.done) == ("Succeeded", stopped.progress.done + 1)


LAUNCHER = script("torchrun", "train.py")
BOTH = {"name": "A", "value": "a", "valueFrom": {"secretKeyRef": {"name": "a", "key": "a"}}}
IN_A_MANIFEST = [
    (LAUNCHER, "set launch to perNode", ["custom.launch=perNode"]),
    (LAUNCHER, "name the script itself", ["custom.command=[python, train.py]"]),
    (manifest(name="n" * 48), "use 47 characters at most", [f"metadata.name={'n' * 47}"]),
    (manifest(workers={"env": [BOTH]}), "value or valueFrom", ["workers.env[0].value=null"]),
    (
        manifest(workers={"volumes": [VOLUME | {"hostPath": "/srv"}]}),
        "set exactly one of",
        ["workers.volumes[0].hostPath=null"],
    ),
    (manifest(workers={"node": 2}), "did you mean nodes", ["workers={nodes: 2}"]),
    (
        manifest(workers={"podTemplate": {"hostIPC": True}}),
        "go under podTemplate.spec",
        ["workers.podTemplate={spec: {hostIPC: true}}"],
    ),
    (
        manifest(workers={"podTemplate": {"spec": {"restartPolicy": "Always"}}}),
        "so remove it",
        ["workers.podTemplate.spec.restartPolicy=null"],
    ),
]


@pytest.mark.parametrize(("job", "cure", "sets"), IN_A_MANIFEST, ids=[r[1] for r in IN_A_MANIFEST])
def test_in_a_manifest(job, cure, sets):
    Path("job.yaml").write_text(yaml.safe_dump(job))
    assert cure in CliRunner().invoke(app, ["validate", "job.yaml"]).stderr

    cured = CliRunner().invoke(app, ["validate", "job.yaml", *(f"--set={one}" for one in sets)])

    assert cured.exit_code == 0, cured.stderr
