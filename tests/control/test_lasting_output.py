"""An output that would die with its pod is refused before there is a pod."""

import pytest

from stoker_api.protocol import Handover
from stoker_operator.observation import Problem
from support.control_cluster import VOLUME, Cluster, manifest
from support.control_world import World, make_job

NFS = {"nfs": {"server": "files", "path": "/"}}
ON_A_CLAIM = {"volumes": [VOLUME]}


def template(source, at="/mnt", read_only=False, **container):
    mount = {"name": "extra", "mountPath": at, "readOnly": read_only}
    containers = [{"name": "worker", "volumeMounts": [mount], **container}]
    spec = {"volumes": [{"name": "extra", **source}], "containers": containers}
    return {"podTemplate": {"spec": spec}}


@pytest.mark.parametrize("task", ["seq2seq", "encode", "custom"])
@pytest.mark.parametrize(
    ("path", "workers", "words"),
    [
        ("/scratch/out", ON_A_CLAIM, "on no volume"),
        ("/database/out", ON_A_CLAIM, "on no volume"),
        ("../out", ON_A_CLAIM, "on no volume"),
        ("/data/../out", ON_A_CLAIM, "on no volume"),
        ("~other/out", ON_A_CLAIM, "on no volume"),
        ("out", {}, "on no volume"),
        ("out", template(NFS), "on no volume"),
        ("~/runs", ON_A_CLAIM, "emptyDir"),
        ("/dev/shm/out", ON_A_CLAIM, "emptyDir"),
        ("out", {"volumes": [VOLUME | {"readOnly": True}]}, "readOnly"),
        ("out", {"volumes": [{"configMap": "c", "mountPath": "/c"}, VOLUME]}, "configMap"),
        ("/mnt/out", template({"emptyDir": {}}), "emptyDir"),
        ("/mnt/out", template({}), "emptyDir"),
        ("/mnt/out", template({"ephemeral": {}}), "ephemeral"),
        ("/mnt/out", template(NFS, read_only=True), "readOnly"),
        ("/mnt/out", template({"nfs": NFS["nfs"] | {"readOnly": True}}), "readOnly"),
        ("tmp/out", ON_A_CLAIM | template({"emptyDir": {}}, at="/data/tmp"), "emptyDir"),
    ],
)
def test_it_is_refused_without_a_pod(task, path, workers, words):
    cluster = Cluster(manifest(task, output={"path": path}, workers=workers))

    status = cluster.status()

    assert (status["phase"], status["run"]["serial"], cluster.pods) == ("Failed", 0, {})
    assert f"output.path {path} " in status["message"]
    assert words in status["message"]


@pytest.mark.parametrize(
    ("path", "workers"),
    [
        ("out", ON_A_CLAIM),
        (".", ON_A_CLAIM),
        ("//data//out/", {"volumes": [VOLUME | {"mountPath": "/data/"}]}),
        ("../node/out", {"volumes": [VOLUME, {"hostPath": "/srv", "mountPath": "/node"}]}),
        ("~/runs", ON_A_CLAIM | {"env": [{"name": "HOME", "value": "/data/me"}]}),
        ("s3://bucket/out", {}),
        ("/mnt/out", template(NFS)),
        ("out", template(NFS, workingDir="/mnt")),
        ("out/a", {"volumes": [VOLUME | {"readOnly": True}]} | template(NFS, at="/data/out")),
    ],
)
def test_an_output_that_lasts_gets_its_pod(path, workers):
    assert Cluster(manifest(output={"path": path}, workers=workers)).pods_of()


def test_a_volume_that_the_chart_gives_every_pod_counts():
    job = manifest(output={"path": "/mnt/out"}, workers={})
    assert Cluster(job, defaults=template(NFS)).pods_of()


def test_a_script_without_an_output_needs_no_volume():
    assert Cluster(manifest("custom", workers={})).pods_of()


def test_pods_that_already_work_are_warned_about_and_save_before_the_job_fails():
    world = World(make_job())
    world.run()
    world.extra = {"lost_output": Problem("OutputNotLasting", "It is on no volume.")}
    assert world.run().message == "Training (1 node). It is on no volume."

    world.edit(workers={"image": "another"})
    status = world.run()

    assert (status.reason, status.run.serial) == ("OutputNotLasting", 1)
    assert status.message.count("on no volume") == 1
    assert world.pods[world.members[0]].order.handover is Handover.SAVE
