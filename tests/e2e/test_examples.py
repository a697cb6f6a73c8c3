"""The API server takes every manifest that the project ships, and the network examples' pods."""

import json

import pytest

from stoker_api import manifests
from support.checks import wait_for
from support.cluster.namespace import new_namespace
from support.deploy import REPOSITORY, shipped_manifests


def first_pod(namespace, example):
    """No node here has the hardware, so the pods are admitted and stay pending."""
    job = namespace.apply(*manifests.read(REPOSITORY / "examples/networks" / example))
    pod = wait_for(job.pods, "a pod")[0]
    (worker,) = (each for each in pod["spec"]["containers"] if each["name"] == "worker")
    return job, pod, worker


@pytest.fixture
def privileged(cluster):
    with new_namespace(cluster, level="privileged") as namespace:
        values = {"watchNamespaces": [namespace.name], "operator": {"replicas": 1}}
        cluster.install(namespace.name, values)
        yield namespace


def test_the_api_server_accepts_every_example_and_every_manifest_in_the_docs(installed):
    for text in shipped_manifests().values():
        # `create` would trip over the namespace's own claim, and `apply` would try to change it.
        text = text.replace("\n  name: datasets\n", "\n  name: another\n")
        installed.kubectl("create", "--dry-run=server", "--filename=-", stdin=text)


def test_the_infiniband_example_gets_the_nodes_network_and_may_lock_memory(privileged):
    _, pod, worker = first_pod(privileged, "infiniband.yaml")
    assert pod["spec"]["hostNetwork"]
    assert (pod["spec"]["securityContext"] | worker["securityContext"])["runAsUser"] == 0
    assert worker["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"], "drop": ["ALL"]}
    limits = worker["resources"]["limits"]
    assert limits == {"nvidia.com/gpu": "8", "rdma/rdma_shared_device_a": "1"}
    assert {port["name"]: port["hostPort"] for port in worker["ports"]}["metrics"] == 9481


def test_the_efa_example_is_restricted_and_brings_its_own_shared_memory(namespace):
    _, pod, worker = first_pod(namespace, "efa.yaml")
    (mount,) = (each for each in worker["volumeMounts"] if each["mountPath"] == "/dev/shm")
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    assert volumes[mount["name"]]["emptyDir"] == {"medium": "Memory", "sizeLimit": "128Gi"}
    assert worker["resources"]["limits"]["vpc.amazonaws.com/efa"] == "32"
    assert pod["spec"]["automountServiceAccountToken"] is False


def test_a_network_policy_admits_others_only_to_the_metrics_port(namespace):
    job, pod, _ = first_pod(namespace, "efa.yaml")
    uid = job.get()["metadata"]["uid"]
    policies = json.loads(namespace.kubectl("get", "networkpolicies", "--output=json"))["items"]
    (policy,) = (each for each in policies if each["metadata"]["ownerReferences"][0]["uid"] == uid)
    own = policy["spec"]["podSelector"]
    assert own["matchLabels"]["stoker.dev/job-uid"] == uid
    assert own["matchLabels"].items() <= pod["metadata"]["labels"].items()
    inside, outside = sorted(policy["spec"]["ingress"], key=lambda rule: "ports" in rule)
    assert inside == {"from": [{"podSelector": own}]}
    assert [port["port"] for port in outside["ports"]] in ([9480], ["metrics"])
