import pytest

from stoker_operator.kube import labels, pod_status
from stoker_operator.kube.cache import POD, Cache
from stoker_operator.observation import Key, State
from support.control_world import make_job

JOB = make_job()
KEY = Key("TrainJob", "team", "job")


def job_body(version, **metadata):
    body = JOB.to_dict()
    return body | {"metadata": body["metadata"] | {"resourceVersion": str(version), **metadata}}


def pod_body(version=1, name="job-abcde-1", status=None, **metadata):
    own = {"name": name, "uid": name, "resourceVersion": str(version)}
    own["creationTimestamp"] = "2026-01-01T00:00:00Z"
    return {
        "metadata": labels.metadata_for(JOB) | own | metadata,
        "spec": {"nodeName": "n", "containers": [{"name": "worker"}]},
        "status": status or {},
    }


@pytest.fixture
def cache():
    made = Cache(lambda key: None, lambda *_: None)
    made.put("TrainJob", job_body(1))
    return made


def names(cache):
    return [entry.pod.name for entry in cache.pods_of(KEY)]


def test_a_late_event_neither_undoes_a_newer_one_nor_revives_the_deleted(cache):
    cache.put(POD, pod_body(5, status={"podIP": "10.0.0.1"}))
    cache.put(POD, pod_body(4))
    assert cache.pods_of(KEY)[0].pod.ip == "10.0.0.1"

    cache.delete(POD, pod_body(6))
    cache.put(POD, pod_body(5))
    assert (names(cache), cache.vanished[KEY]) == ([], {"job-abcde-1"})


def test_a_listing_drops_what_an_expired_watch_missed_but_not_what_came_after_it(cache):
    for version in (1, 2, 9):
        cache.put(POD, pod_body(version, f"job-abcde-{version}"))
    cache.drop_ghosts(POD, "elsewhere", set(), 5)
    cache.drop_ghosts(POD, "team", {"job-abcde-2"}, 5)
    assert names(cache) == ["job-abcde-2", "job-abcde-9"]


def test_a_job_has_only_the_pods_that_it_owns(cache):
    cache.put(POD, pod_body(2, "lookalike-2", ownerReferences=[]))
    cache.put(POD, pod_body(3))
    assert names(cache) == ["job-abcde-1"]

    cache.put("TrainJob", job_body(8, uid="made-again"))
    cache.delete("TrainJob", job_body(7))
    assert (cache.job(KEY).metadata.uid, names(cache)) == ("made-again", [])


def test_a_malformed_job_is_complained_of_once(cache):
    body = job_body(2)
    body["spec"]["fromTheFuture"] = True
    cache.put("TrainJob", body)
    complaint = cache.jobs[KEY].complaint
    assert cache.job(KEY) is None
    assert "spec.fromTheFuture" in complaint

    body["metadata"]["resourceVersion"] = "3"
    cache.put("TrainJob", body | {"status": {"message": complaint}})
    assert cache.jobs[KEY].complaint is None


def ended(**state):
    return {"containerStatuses": [{"name": "worker", "state": {"terminated": state}}]}


TARGET = {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}


@pytest.mark.parametrize(
    ("status", "disruption", "reason"),
    [
        (ended(exitCode=137, reason="OOMKilled"), None, "OOMKilled"),
        (ended(exitCode=143), "Interrupted", "Crashed"),
        (ended(exitCode=255, reason="Unknown"), "Interrupted", "Crashed"),
        ({"reason": "OutOfnvidia.com/gpu", "message": "no GPU"}, "Rejected", "Crashed"),
        ({"reason": "Evicted", "message": "low on memory", **TARGET}, "Evicted", "Crashed"),
        ({"reason": "Evicted", "message": "over its own storage limit"}, None, "Crashed"),
    ],
)
def test_a_failed_pod_is_the_clusters_doing_or_the_jobs(status, disruption, reason):
    pod = pod_status.summarise(pod_body(status={"phase": "Failed", **status}))
    assert (pod.state, pod.disruption, pod.problem.reason) == (State.EXITED, disruption, reason)
