import subprocess
import sys

from support.checks import wait_for
from support.cluster.namespace import core
from support.cluster.obstacles import OBSTACLES, set_up_obstacles
from support.control_scripts import (
    in_pod,
    members,
    says,
    script_job,
    tell,
    wait_until_pods_end,
    working,
)


def stoker(namespace, *arguments):
    cluster = namespace.cluster
    place = [
        f"--kubeconfig={cluster.kubeconfig}",
        f"--context={cluster.context}",
        "-n",
        namespace.name,
    ]
    command = [sys.executable, "-m", "stoker_cli", *arguments, *place]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_whatever_keeps_a_pod_from_starting_is_in_the_status(namespace):
    jobs = {job.name: job for job in namespace.apply(*set_up_obstacles(namespace).values())}

    for name, (_, reason, words) in OBSTACLES.items():
        assert says(jobs[name], reason, words)["phase"] == "Pending"

    jobs["too-big"].patch(workers={"gpusPerNode": 0})
    namespace.create(core("Secret", "no-secret", stringData={"a": "b"}))
    for mended in ("too-big", "no-secret"):
        assert jobs[mended].wait_for_phase("Succeeded")["restarts"] == 0


def test_two_jobs_that_each_got_half_their_nodes_both_finish(namespace, local):
    def open_gates(job, most=None):
        gated = [pod for pod in job.pods() if pod["spec"].get("schedulingGates")]
        for pod in gated[:most]:
            patch = ("--type=merge", "--patch", '{"spec": {"schedulingGates": null}}')
            namespace.kubectl("patch", "pod", pod["metadata"]["name"], *patch)
        return gated

    def are_done():
        for job in jobs:
            open_gates(job)
        return all(job.status()["phase"] == "Succeeded" for job in jobs)

    # The cluster has two GPUs, and the gates let the test hand one to each job.
    workers = {"nodes": 2, "gpusPerNode": 1} | in_pod(schedulingGates=[{"name": "test/turn"}])
    jobs = namespace.apply(*(script_job(f"half-{name}", "", workers) for name in "ab"))
    for job in jobs:
        wait_for(lambda job=job: open_gates(job, most=1), "a pod")
        wait_for(lambda job=job: any("nodeName" in pod["spec"] for pod in job.pods()), "its node")
    for job in jobs:
        wait_for(lambda job=job: open_gates(job), "the other pod")
        says(job, "Unschedulable", "Insufficient nvidia.com/gpu")

    wait_for(are_done, "one job to yield, and both to finish", timeout=400, interval=1)
    assert [job.status()["restarts"] for job in jobs] == [0, 0]


def test_a_quota_holds_a_job_back_until_it_is_lifted(namespace):
    namespace.create(
        core("ResourceQuota", "no-gpus", spec={"hard": {"requests.nvidia.com/gpu": 0}})
    )
    try:
        job = namespace.apply(script_job("over-quota", "", {"gpusPerNode": 1}))
        says(job, "QuotaExceeded", "no-gpus")
    finally:
        namespace.kubectl("delete", "resourcequota", "no-gpus")
    job.wait_for_phase("Succeeded")


def test_a_sidecar_blocks_neither_completion_nor_the_pods_end(namespace):
    sidecar = {
        "name": "proxy",
        "image": namespace.cluster.image("operator"),
        "command": ["sh", "-c", "trap exit TERM; sleep 9999 & wait"],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    job, late = namespace.apply(
        script_job(
            "meshed", "import os; print(os.environ['HF_HOME'])", in_pod(containers=[sidecar])
        ),
        script_job("late", activeDeadlineSeconds=5, ttlSecondsAfterFinished=5),
    )

    assert late.wait_for_phase("Failed")["reason"] == "DeadlineExceeded"
    namespace.kubectl("wait", "--for=condition=Complete", job.reference, "--timeout=120s")
    wait_until_pods_end(job)
    assert "/data/.cache/huggingface" in job.logs(job.pods()[0])
    wait_for(lambda: "late" not in namespace.kubectl("get", "trjob,pods"), "the TTL to delete it")


def test_pods_that_are_deleted_as_they_start_do_not_wait_out_their_grace_period(namespace):
    job = namespace.apply(
        script_job("early", workers={"nodes": 2}, terminationGracePeriodSeconds=3600)
    )

    def is_starting():
        return any("startTime" in pod["status"] for pod in job.pods())

    wait_for(is_starting, "a kubelet to take up a pod")
    job.delete()

    wait_for(lambda: not job.pods(), "the pods to go", timeout=120)


def test_resize_watch_and_rerun(namespace):
    job = namespace.apply(script_job("resized", backoffLimit=0))
    (first,) = members(working(job, 1))

    job.patch(workers={"nodes": 3})
    assert members(working(job, 3))[0] == first
    job.patch(workers={"nodes": 2})
    smaller = working(job, 2)
    assert (members(smaller)[0], smaller["restarts"]) == (first, 0)
    assert "only a finished job" in stoker(namespace, "rerun", "resized").stderr

    tell(job, "finish")
    watched = stoker(namespace, "watch", "resized")
    assert (watched.returncode, "TrainJob resized: Succeeded" in watched.stdout) == (0, True)

    uid = job.get()["metadata"]["uid"]
    refused = stoker(namespace, "rerun", "resized", "--set", "workers.nodes=0")
    assert (refused.returncode, job.get()["metadata"]["uid"]) == (1, uid)
    assert "spec.workers.nodes" in refused.stderr
    assert stoker(namespace, "rerun", "trjob/resized", "--set", "workers.nodes=1").returncode == 0
    assert job.get()["metadata"]["uid"] != uid
    assert len(members(job.wait_for_phase("Succeeded"))) == 1
