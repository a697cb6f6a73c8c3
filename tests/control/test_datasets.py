import json

import pytest

from stoker_api.status import EncodeJobStatus
from stoker_api.workers import Volume
from stoker_operator.datasets import job_file, translate
from support.control_world import World, make_job


def claim(name, at, sub_path=None):
    return Volume(claim_name=name, mount_path=at, sub_path=sub_path)


def host(path, at):
    return Volume(host_path=path, mount_path=at)


@pytest.mark.parametrize(
    ("path", "theirs", "ours", "expected"),
    [
        ("enc/a", [claim("c", "/data")], [claim("x", "/x"), claim("c", "/mnt/")], "/mnt/enc/a"),
        ("a", [claim("c", "/data", "team")], [claim("c", "/mnt")], "/mnt/team/a"),
        ("team/a", [claim("c", "/data")], [claim("c", "/mnt", "team")], "/mnt/a"),
        ("teams/a", [claim("c", "/data")], [claim("c", "/mnt", "team")], None),
        ("/d/o/a", [claim("c", "/d"), claim("o", "/d/o")], [claim("c", "/d")], None),
        ("../o/a", [claim("c", "/d"), claim("o", "/o")], [claim("o", "/p")], "/p/a"),
        ("a", [host("/nfs/team", "/data")], [host("/nfs", "/mnt")], "/mnt/team/a"),
        ("/nfs/a", [], [], "/nfs/a"),
    ],
)
def test_an_output_is_found_through_other_mounts(path, theirs, ours, expected):
    assert translate(path, theirs, ours) == expected


def test_a_train_job_waits_without_pods_and_then_needs_the_encode_job_no_more():
    def encode_job(phase):
        job = make_job("encode", "photos", workers={"volumes": [claim("c", "/data")]})
        status = EncodeJobStatus(phase=phase, message="Too many failures")
        return {"encode_jobs": {"photos": job.model_copy(update={"status": status})}}

    diffusion = {"model": "m", "datasets": [{"encodeJob": "photos"}]}
    world = World(make_job(seq2seq=None, diffusion=diffusion))
    for world.extra, reason in [
        ({}, "EncodeJobNotFound"),
        (encode_job("Running"), "WaitingForEncodeJob"),
        (encode_job("Failed"), "EncodeJobFailed"),
        (encode_job("Succeeded"), "DatasetNotMounted"),
    ]:
        assert (world.run().phase, world.status.reason, world.pods) == ("Pending", reason, {})

    world.edit(workers={"volumes": [claim("c", "/mnt")]})
    world.run()
    world.extra = {}

    assert world.run().reason == "Working"
    (dataset,) = json.loads(job_file(world.job, world.status.run))["spec"]["diffusion"]["datasets"]
    assert dataset["path"] == "/mnt/out"
