"""A TrainJob needs its EncodeJob's data, and not the EncodeJob."""

import json

import pytest

from stoker_operator.kube.cache import Cache
from stoker_operator.observation import Key
from support.control_cluster import Cluster, manifest, trains_on

RERUN = ("rerun", "job", "-n", "team")


def dataset_of(cluster):
    (pod,) = cluster.pods_of()
    job = json.loads(pod["metadata"]["annotations"]["stoker.dev/job"])
    return job["spec"]["diffusion"]["datasets"][0]["path"]


def trained():
    cluster = Cluster(manifest("encode", "photos"), trains_on("photos"))
    cluster.end("photos", "Succeeded")
    assert dataset_of(cluster) == "/data/out"
    cluster.end("job", "Succeeded")
    return cluster


@pytest.mark.parametrize("suspend", [False, True])
def test_it_goes_on_after_an_encode_job_that_expires_as_it_ends(suspend):
    encode = manifest("encode", "photos", ttlSecondsAfterFinished=0)
    cluster = Cluster(encode, trains_on("photos", suspend=suspend))
    cluster.status()
    cluster.end("photos", "Succeeded")
    cluster.status()
    assert "photos" not in cluster.jobs

    cluster.edit(suspend=False)

    assert dataset_of(cluster) == "/data/out"


def test_a_suspended_job_goes_on_after_its_encode_job_is_deleted():
    cluster = Cluster(manifest("encode", "photos"), trains_on("photos", suspend=True))
    cluster.end("photos", "Succeeded")
    cluster.status()
    cluster.delete("photos")
    cluster.edit(suspend=False)

    assert dataset_of(cluster) == "/data/out"


def test_one_rerun_after_another_goes_on_from_the_data():
    cluster = trained()
    cluster.delete("photos")
    for _ in range(2):
        cluster.stoker(*RERUN)
        assert dataset_of(cluster) == "/data/out"
        cluster.end("job", "Succeeded")


def test_a_rerun_waits_for_an_encode_job_that_runs_again_and_takes_its_new_output():
    cluster = trained()
    cluster.stoker("rerun", "photos", "-n", "team", "--set", "output.path=newer")
    cluster.stoker(*RERUN)
    assert (cluster.status()["reason"], cluster.pods_of()) == ("WaitingForEncodeJob", [])

    cluster.end("photos", "Succeeded")
    assert dataset_of(cluster) == "/data/newer"


def test_the_data_of_an_encode_job_that_was_deleted_midway_is_not_taken():
    cluster = trained()
    cluster.stoker("rerun", "photos", "-n", "team")
    cluster.stoker(*RERUN)
    cluster.status()
    cluster.delete("photos")

    assert (cluster.status()["reason"], cluster.pods_of()) == ("EncodeJobNotFound", [])


@pytest.mark.parametrize("text", ["", "[1]", '{"photos": 1}', '{"other": "/data/out"}'])
def test_an_annotation_that_names_no_path_for_it_is_passed_over(text):
    job = trains_on("photos")
    job["metadata"]["annotations"] = {"stoker.dev/datasets": text}
    status = Cluster(job).status()
    assert (status["reason"], status["run"]["datasets"]) == ("EncodeJobNotFound", {})


def test_an_encode_job_is_decided_again_when_its_train_job_no_longer_waits():
    cluster, woken = Cluster(trains_on("photos")), []
    cache, encode = Cache(woken.append, None), Key("EncodeJob", "team", "photos")
    cache.put("TrainJob", cluster.jobs["job"])
    assert (cache.is_awaited(encode), encode in woken) == (True, False)

    cache.delete("TrainJob", cluster.jobs["job"])
    assert (cache.is_awaited(encode), encode in woken) == (False, True)
