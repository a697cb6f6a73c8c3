import re

from support.checks import wait_for
from support.cluster import faults, workloads
from support.cluster.namespace import progress
from support.control_scripts import (
    members,
    pod_named,
    script_job,
    tell,
    wait_until_pods_end,
    working,
)


def test_a_crash_restarts_in_place_and_an_eviction_costs_one_pod_and_no_retry(namespace):
    job = namespace.apply(script_job("faulty", workers={"nodes": 2}, backoffLimit=1))
    first = working(job, 2)

    tell(job, "crash", "1")
    second = working(job, 2, after_attempt=1)
    assert second["run"]["members"] == first["run"]["members"]
    leader, follower = members(second)
    cause = rf"Rank 1 on node \S+ \(pod {follower}\): ZeroDivisionError: the batch is empty"
    assert re.match(cause, second["lastFault"]["message"])

    with faults.evict_pod([(job, pod_named(job, leader))]):
        third = working(job, 2, after_attempt=2)
    assert members(third)[0] == follower
    assert leader not in members(third)
    assert (third["restarts"], third["lastFault"]["reason"]) == (2, "Evicted")

    tell(job, "crash", "99")
    failed = job.wait_for_phase("Failed")
    assert failed["reason"] == "BackoffLimitExceeded"
    assert "ZeroDivisionError" in failed["message"]
    wait_until_pods_end(job)
    assert "ZeroDivisionError" in job.logs(pod_named(job, members(failed)[1]))
    events = namespace.kubectl("get", "events", f"--field-selector=involvedObject.name={job.name}")
    assert all(reason in events for reason in ("Crashed", "Evicted", "BackoffLimitExceeded"))


def test_a_node_that_keeps_failing_is_left(namespace):
    fails_on_its_first_node = (
        "import os, pathlib\n"
        "bad, node = pathlib.Path('bad-node'), os.environ['STOKER_NODE']\n"
        "bad.exists() or bad.write_text(node)\n"
        "assert node != bad.read_text()"
    )
    job = namespace.apply(script_job("moved", fails_on_its_first_node, backoffLimit=3))

    done = job.wait_for_phase("Succeeded")
    (member,) = done["run"]["members"]
    assert member["node"] != (namespace.data / "bad-node").read_text()
    assert done["restarts"] == 3


def test_running_out_of_memory_is_named(namespace):
    workers = {"resourcesPerNode": {"limits": {"memory": "150Mi"}}}
    greedy = "hoard = [b'x' * 2**24 for _ in range(4096)]"
    job = namespace.apply(script_job("greedy", greedy, workers, backoffLimit=0))

    assert "OOMKilled" in job.wait_for_phase("Failed")["message"]


def test_a_drain_and_a_suspension_repeat_no_step(namespace):
    def last_step():
        return workloads.read_steps(namespace.data / "runs/drained")[-1]["step"]

    def resumed_from(status):
        log = job.logs(pod_named(job, members(status)[0]))
        return [int(step) for step in re.findall(r"rank=0 .*Resumed from .* step (\d+)", log)]

    def saved_steps(pod):
        return [int(step) for step in re.findall(r"Saved step (\d+)", job.logs(pod))]

    spec = workloads.seq2seq_job(namespace, "drained", 10**6, workers={"nodes": 2}, backoffLimit=0)
    job = namespace.apply(spec)
    before = working(job, 2)
    leader, follower = (pod_named(job, name) for name in members(before))

    with faults.evict_pod([(job, follower)]):
        after = working(job, 2, after_attempt=1)
    # No checkpoint is due for ten minutes, so the only one is that of the step they stopped at.
    assert resumed_from(after) == saved_steps(leader)
    assert resumed_from(after)[0] >= progress(before)

    job.patch(suspend=True)
    suspended = job.wait_for_phase("Suspended")
    wait_for(lambda: not job.pods(), "the pods to go")
    assert progress(suspended) == last_step()

    job.patch(suspend=False)
    resumed = working(job, 2, after_attempt=2)
    assert resumed_from(resumed) == [progress(suspended)]
    assert resumed["restarts"] == 1


def test_an_elastic_job_leaves_a_dead_node_behind_and_grows_back(namespace, local):
    job = namespace.apply(
        script_job("elastic", workers={"nodes": 2, "minNodes": 1, "gpusPerNode": 1}, backoffLimit=0)
    )
    leader, follower = working(job, 2)["run"]["members"]

    with local.node_cut_off(leader["node"]):
        alone = working(job, 1)
        assert members(alone) == [follower["pod"]]
        assert (alone["reason"], alone["lastFault"]["reason"]) == ("Undersized", "NodeLost")
        assert "unschedulable" in alone["message"]
    grown = working(job, 2, after_attempt=alone["run"]["attempt"])

    assert members(grown)[0] == follower["pod"]
    assert leader["pod"] not in members(grown)
    assert grown["restarts"] == 1
