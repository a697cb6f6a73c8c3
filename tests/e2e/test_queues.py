"""Kueue's and Volcano's controllers do not run here: the tests play their parts."""

import json

from support.checks import wait_for
from support.control_scripts import members, says, script_job, working

KUEUE = "kueue.x-k8s.io"
# What Kueue's webhook adds to each pod.
ADMISSION = {
    "metadata": {"labels": {f"{KUEUE}/managed": "true"}},
    "spec": {"schedulingGates": [{"name": f"{KUEUE}/admission"}]},
}


def queued(name, label, workers):
    job = script_job(name, workers=workers, backoffLimit=0)
    job["metadata"]["labels"] = {label: "research"}
    return job


def patch(job, pod, change, *options):
    job.namespace.kubectl("patch", "pod", pod, "--patch", json.dumps(change), *options)


def admit(job, count):
    """Waits for a whole gated group, lets it in, and returns its name."""

    def gated():
        pods = [pod["metadata"] for pod in job.pods() if pod["spec"].get("schedulingGates")]
        return pods if len(pods) == count else None

    pods = wait_for(gated, f"{count} gated pods")
    says(job, "Queued", "research")
    for pod in pods:
        assert pod["labels"][f"{KUEUE}/queue-name"] == "research"
        assert pod["annotations"][f"{KUEUE}/retriable-in-group"] == "false"
        total = int(pod["annotations"][f"{KUEUE}/pod-group-total-count"])
        assert total == job.get()["spec"]["workers"]["nodes"]
        patch(job, pod["name"], {"spec": {"schedulingGates": None}}, "--type=merge")
    (group,) = {pod["labels"][f"{KUEUE}/pod-group-name"] for pod in pods}
    return group


def test_kueue_admits_preempts_and_gets_a_new_group_after_a_resize(namespace):
    label = f"{KUEUE}/queue-name"
    job, elastic = namespace.apply(
        queued("queued", label, {"nodes": 2, "podTemplate": ADMISSION}),
        queued("elastic-queued", label, {"nodes": 2, "minNodes": 1}),
    )
    assert "minNodes" in elastic.wait_for_phase("Failed")["message"]
    assert not elastic.pods()

    group = admit(job, 2)
    namespace.kubectl("delete", "pod", members(working(job, 2))[1], "--wait=false")
    assert admit(job, 1) == group

    pods = members(working(job, 2, after_attempt=1))
    target = {
        "type": "TerminationTarget",
        "status": "True",
        "reason": "WorkloadEvictedDueToPreempted",
    }
    for pod in pods:
        patch(job, pod, {"status": {"conditions": [target]}}, "--subresource=status")
    namespace.kubectl("delete", "pod", *pods, "--wait=false")
    requeued = admit(job, 2)
    assert working(job, 2, after_attempt=2)["lastFault"]["reason"] == "Preempted"

    job.patch(workers={"nodes": 1})
    assert admit(job, 1) not in (group, requeued)
    working(job, 1)


def test_volcano_gets_a_pod_group_before_any_pod(namespace):
    group = "scheduling.volcano.sh"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"podgroups.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}],
        },
    }
    job = namespace.apply(queued("gang", f"{group}/queue-name", {"nodes": 3, "minNodes": 2}))
    if not namespace.kubectl("get", "crd", f"podgroups.{group}", "--ignore-not-found"):
        says(job, "PodRefused", "PodGroup is not installed")
        assert not job.pods()
        namespace.create(definition)

    pods = wait_for(lambda: len(job.pods()) == 3 and job.pods(), "three pods")
    (name,) = {pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] for pod in pods}
    made = json.loads(namespace.kubectl("get", f"podgroups.{group}", name, "--output=json"))
    assert made["spec"] == {"minMember": 2, "queue": "research"}
    assert made["metadata"]["ownerReferences"][0]["uid"] == job.get()["metadata"]["uid"]
    assert {pod["spec"]["schedulerName"] for pod in pods} == {"volcano"}
