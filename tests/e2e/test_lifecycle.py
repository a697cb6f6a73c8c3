import subprocess
import sys

from support.cluster.commands import wait_for
from support.control_scripts import members, says, script_job, tell, wait_until_pods_end, working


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


def core(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


def in_pod(**spec):
    return {"podTemplate": {"spec": spec}}


def test_whatever_keeps_a_pod_from_starting_is_in_the_status(namespace):
    one_node = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    namespace.create(core("PersistentVolumeClaim", "one-node", spec=one_node))
    secret = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "no-secret", "key": "a"}}}
    image = [{"name": "worker", "image": "localhost/absent:1", "imagePullPolicy": "Never"}]

    def volume(**source):
        return {"volumes": [{**source, "mountPath": "/data"}]}

    cases = {
        "too-big": ({"gpusPerNode": 64}, "Unschedulable", "Insufficient nvidia.com/gpu"),
        "bad-image": (in_pod(containers=image), "ErrImageNeverPull", "localhost/absent:1"),
        "no-claim": (volume(claimName="absent"), "ClaimNotFound", "PersistentVolumeClaim absent"),
        "no-secret": ({"env": [secret]}, "CreateContainerConfigError", '"no-secret" not found'),
        "no-map": (volume(configMap="no-map"), "FailedMount", '"no-map" not found'),
        "one-node": (
            volume(claimName="one-node") | {"nodes": 2},
            "SingleNodeClaim",
            "ReadWriteOnce",
        ),
        "as-root": ({"securityContext": {"runAsUser": 0}}, "PodRefused", "violates PodSecurity"),
        "mistyped": (in_pod(nodeSelectr={"a": "b"}), "PodRefused", "nodeSelectr"),
        "malformed": (in_pod(containers=[{"image": "a"}]), "InvalidSpec", "needs a name"),
    }
    jobs = namespace.apply(*(script_job(name, "", case[0]) for name, case in cases.items()))

    for job, (_, reason, words) in zip(jobs, cases.values(), strict=True):
        assert says(job, reason, words)["phase"] == "Pending"

    jobs[0].patch(workers={"gpusPerNode": 0})
    namespace.create(core("Secret", "no-secret", stringData={"a": "b"}))
    for mended in (jobs[0], jobs[3]):
        assert mended.wait_for_phase("Succeeded")["restarts"] == 0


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
