"""What goes wrong on a cluster. A fault strikes a list of (job, pod), and lasts for a block."""

import json
import re
from contextlib import contextmanager, suppress

from support.cluster.commands import CommandError


def signal_rank(job, pod, signal):
    """Signals the pod's newest rank, unless the job has just ended."""
    pid = re.findall(r"Rank \d+ is process (\d+)", job.logs(pod))[-1]
    name = pod["metadata"]["name"]
    with suppress(CommandError):
        job.namespace.kubectl(
            "exec", name, "-c", "worker", "--", "sh", "-c", f"kill -{signal} {pid}"
        )


def delete_pod(job, pod, *options):
    job.namespace.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false", *options)


@contextmanager
def kill_process(victims):
    for job, pod in victims:
        signal_rank(job, pod, "KILL")
    yield


@contextmanager
def freeze_process(victims):
    for job, pod in victims:
        signal_rank(job, pod, "STOP")
    yield


@contextmanager
def kill_pod(victims):
    """The pod's object goes at once, and its processes get no time to save."""
    for job, pod in victims:
        delete_pod(job, pod, "--grace-period=0", "--force")
    yield


@contextmanager
def evict_pod(victims):
    for job, pod in victims:
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{job.namespace.name}/pods/{name}/eviction"
        job.namespace.kubectl("create", "--raw", path, "--filename=-", stdin=json.dumps(eviction))
    yield


@contextmanager
def kill_operator(victims):
    """Every replica dies, and then a process, whose recovery falls to a new operator."""
    job, _ = victims[0]
    operators = "--selector=app.kubernetes.io/component=operator"
    job.namespace.kubectl("delete", "pods", operators, "--grace-period=0", "--force")
    with kill_process(victims):
        yield


@contextmanager
def restart_api_server(victims):
    """A process dies too, so that the outage falls in the middle of a recovery."""
    job, _ = victims[0]
    with kill_process(victims), job.namespace.cluster.local.api_server_down():
        pass
    yield


@contextmanager
def cut_off_node(victims):
    """A node's pods go on writing to the volume, unheard, until the block ends."""
    job, pod = victims[0]
    namespace = job.namespace
    # Some operator must stay in touch: Kubernetes would take five minutes to replace them all.
    operators = {each["spec"].get("nodeName") for each in namespace.operator_pods()} - {None}
    nodes = [each["spec"]["nodeName"] for each in (pod, *job.pods())]
    node = next((name for name in nodes if operators - {name}), nodes[0])
    # Until the node is known to be lost, replacements would go there, and wait a minute more.
    with namespace.cluster.local.node_cut_off(node):
        namespace.kubectl("cordon", node)
        try:
            yield
        finally:
            namespace.kubectl("uncordon", node)
