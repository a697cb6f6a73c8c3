"""What queues, gang schedulers and network policy need beside the pods."""

from stoker_api.jobs import Job
from stoker_api.status import Run
from stoker_operator import identity
from stoker_operator.kube import labels
from stoker_operator.kube.api import Object
from stoker_operator.kube.labels import KUEUE
from stoker_operator.kube.settings import Settings


def queue_patch(job: Job, run: Run) -> Object:
    """What makes a pod part of its job's group."""
    pod_labels, annotations, spec = {}, {}, {}
    if identity.kueue_queue(job):
        own = job.metadata.labels or {}
        pod_labels = {name: value for name, value in own.items() if name.startswith(f"{KUEUE}/")}
        pod_labels[f"{KUEUE}/pod-group-name"] = run.group
        annotations[f"{KUEUE}/pod-group-total-count"] = str(job.spec.workers.nodes)
        # Kueue then frees the quota once no pod is left, so the job needs no finalizer of ours.
        annotations[f"{KUEUE}/retriable-in-group"] = "false"
    if identity.volcano_queue(job):
        annotations["scheduling.k8s.io/group-name"] = identity.prefix(job)
        spec["schedulerName"] = "volcano"
    return {"metadata": {"labels": pod_labels, "annotations": annotations}, "spec": spec}


def companions(job: Job, pod: Object, settings: Settings) -> dict[str, Object]:
    """The objects that must exist before the pods do, by their plural."""
    objects = {}
    if queue := identity.volcano_queue(job):
        objects["podgroups"] = _pod_group(job, pod, queue)
    if settings.network_policy:
        objects["networkpolicies"] = _network_policy(job)
    return objects


def _pod_group(job: Job, pod: Object, queue: str) -> Object:
    workers = job.spec.workers
    spec = {"minMember": workers.min_nodes or workers.nodes, "queue": queue}
    if priority := pod["spec"].get("priorityClassName"):
        spec["priorityClassName"] = priority
    kind = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup"}
    return kind | {"metadata": labels.metadata_for(job), "spec": spec}


def _network_policy(job: Job) -> Object:
    """Ranks talk on ports that they choose as they meet, so each other's pods get every port."""
    own_pods = {"podSelector": {"matchLabels": {labels.JOB_UID: job.metadata.uid}}}
    metrics = {"ports": [{"protocol": "TCP", "port": job.spec.workers.ports.metrics}]}
    spec = own_pods | {"policyTypes": ["Ingress"], "ingress": [{"from": [own_pods]}, metrics]}
    kind = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"}
    return kind | {"metadata": labels.metadata_for(job), "spec": spec}
