"""Bad input fails a job at once, without retries, and the status names the cause and the cure."""

import pytest

from support.cluster.namespace import CLAIM, MOUNT_PATH
from support.cluster.workloads import encode_job, seq2seq_job


@pytest.fixture(scope="module")
def jobs(installed):
    """All started together, as each spends its time on starting."""
    read_only = {"volumes": [{"claimName": CLAIM, "mountPath": MOUNT_PATH, "readOnly": True}]}
    # Our own nodes count a GPU that they do not have; on other clusters, the pod is given none.
    gpu = {"gpusPerNode": 1} if installed.cluster.local else {"device": "cuda"}
    no_model = seq2seq_job(installed, "no-model", 1)
    no_model["spec"]["seq2seq"]["model"] = "/data/models/absent"
    started = installed.apply(
        encode_job(installed, "no-source", 4, 32, source={"path": "absent-photos"}),
        no_model,
        encode_job(installed, "read-only", 4, 32, workers=read_only),
        seq2seq_job(installed, "no-volume", 1, output={"path": "/scratch/out"}),
        seq2seq_job(installed, "no-gpu", 1, workers=gpu),
    )
    yield {job.name: job for job in started}
    installed.delete_jobs()


@pytest.mark.parametrize(
    ("name", "cause", "cure"),
    [
        ("no-source", "absent-photos", "source.path"),
        ("no-model", "/data/models/absent", "volume"),
        ("no-gpu", "CUDA finds 0", "workers.device"),
    ],
)
def test_the_job_fails_at_once_and_says_why(installed, jobs, name, cause, cure):
    status = jobs[name].wait_for_phase("Failed")
    assert cause in status["message"]
    assert cure in status["message"]
    assert (status["restarts"], status["run"]["attempt"]) == (0, 1)
    assert [each["type"] for each in status["conditions"] if each["status"] == "True"] == ["Failed"]
    assert len(jobs[name].pods()) == 1


@pytest.mark.parametrize(
    ("name", "reason", "cause"),
    [
        ("read-only", "OutputNotWritable", "encoded/read-only is on the readOnly volume"),
        ("no-volume", "OutputNotLasting", "/scratch/out is on no volume"),
    ],
)
def test_an_output_that_cannot_last_is_refused_without_a_pod(jobs, name, reason, cause):
    status = jobs[name].wait_for_phase("Failed")
    assert (status["reason"], jobs[name].pods()) == (reason, [])
    assert cause in status["message"]
