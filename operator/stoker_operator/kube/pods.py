"""Builds a job's pod: Stoker's own, under the operator's defaults, under the job's settings."""

import copy
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager

from stoker_api import protocol
from stoker_api.base import GROUP
from stoker_api.jobs import Job
from stoker_api.pod_template import CONTAINER
from stoker_api.status import Run
from stoker_api.workers import Volume, Workers
from stoker_operator import datasets, identity
from stoker_operator.failures import STRIKES_TO_AVOID
from stoker_operator.kube import agent_settings, companions, labels
from stoker_operator.kube.api import Object
from stoker_operator.kube.merge import merge
from stoker_operator.kube.mounts import SHARED_MEMORY, add_mount
from stoker_operator.kube.settings import Settings

_GPU = "nvidia.com/gpu"
_USER = 1000
_HOME = "/home/stoker"
_JOB_DIR = "/stoker/job"
_LENT_DIR = "/stoker/lent"
_AGENT = ["python", "-P", "-m", "stoker_agent"]
_EXIT_SECONDS = 5  # beyond the workers' grace, for the agent to kill them and say so
_DEAD_NODE_SECONDS = 60  # Kubernetes' default is 300
_RESTRICTED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def build_pod(job: Job, run: Run, settings: Settings) -> Object:
    """All but its name. Raises ValueError for a template that cannot be merged or take effect."""
    for_queue = companions.queue_patch(job, run)
    if template := job.spec.workers.pod_template:
        overruled = _overruled_keys(template.to_dict(), for_queue)
        if problems := [*template.ineffective_keys(), *overruled]:
            raise ValueError("; ".join(problems))
    with merged_pod(job, settings) as (pod, worker):
        runs_agent = worker.get("command") == _AGENT
        if identity.is_custom(job) and worker["image"] != settings.worker_image:
            _lend_agent(job, pod["spec"], worker, settings)
        if runs_agent:
            agent_settings.hold_back_sigterm(worker)
        agent_settings.tell_agent(pod["spec"], worker)
        _settle_security(pod["spec"], worker)
        if not identity.kueue_queue(job):  # whose replacements must be like the pods they replace
            _avoid_nodes(pod["spec"], run)
        spec = pod["spec"] | {"restartPolicy": "Never"}
        metadata = _metadata(job, run, pod.get("metadata", {}), settings)
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    return dict(merge(pod, for_queue))


@contextmanager
def merged_pod(job: Job, settings: Settings) -> Iterator[tuple[Object, Object]]:
    """The pod with every layer merged, and its worker. A template may have any shape at all, so
    whatever that breaks inside the block becomes a ValueError."""
    workers, defaults = job.spec.workers, settings.worker_defaults
    from_defaults = _patch(
        {"imagePullSecrets": defaults.image_pull_secrets or None},
        {"env": defaults.env, "imagePullPolicy": defaults.image_pull_policy},
    )
    template = workers.pod_template.to_dict() if workers.pod_template else {}
    pod = _base(job, settings)
    try:
        for layer in (from_defaults, defaults.pod_template, _from_job(workers), template):
            pod = merge(pod, layer)
        pod = copy.deepcopy(pod)
        yield pod, next(one for one in pod["spec"]["containers"] if one["name"] == CONTAINER)
    except (StopIteration, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"it is not a pod with a container named worker ({error!r})") from None


def _overruled_keys(template: Object, for_queue: Object, path: str = "") -> Iterator[str]:
    for key in sorted(template.keys() & for_queue.keys()):
        if isinstance(for_queue[key], dict):
            yield from _overruled_keys(template[key], for_queue[key], f"{path}{key}.")
        elif template[key] != for_queue[key]:
            yield f"{path}{key}: the job's queue sets this, so remove it"


def _patch(spec: Object, container: Object) -> Object:
    def given(values: Object) -> Object:
        return {key: value for key, value in values.items() if value is not None}

    return {"spec": given(spec) | {"containers": [{"name": CONTAINER, **given(container)}]}}


def _base(job: Job, settings: Settings) -> Object:
    port = job.spec.workers.ports.metrics
    files = {
        protocol.JOB_FILE: labels.JOB_ANNOTATION,
        protocol.ASSIGNMENT_FILE: labels.ORDER_ANNOTATION,
    }
    items = [
        {"path": path, "fieldRef": {"fieldPath": f"metadata.annotations['{annotation}']"}}
        for path, annotation in files.items()
    ]
    paths = {"stoker-job": _JOB_DIR, "stoker-home": _HOME, "stoker-shm": SHARED_MEMORY}
    spec = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": job.spec.termination_grace_period_seconds + _EXIT_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "tolerations": _tolerations(job.spec.workers),
        "volumes": [
            {"name": "stoker-job", "downwardAPI": {"items": items}},
            {"name": "stoker-home", "emptyDir": {}},
            {"name": "stoker-shm", "emptyDir": {"medium": "Memory"}},
        ],
    }
    container = {
        "image": settings.worker_image,
        "command": _AGENT,
        "env": _environment(job.spec.workers),
        "ports": [{"name": "metrics", "containerPort": port}],
        "securityContext": _RESTRICTED,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in paths.items()],
        "livenessProbe": {
            "httpGet": {"path": protocol.HEALTH_PATH, "port": port},
            "periodSeconds": 20,
            "timeoutSeconds": 10,
            "failureThreshold": 6,
            "terminationGracePeriodSeconds": 10,
        },
    }
    scraping = {"scrape": "true", "port": str(port), "path": protocol.METRICS_PATH}
    annotations = {f"prometheus.io/{name}": value for name, value in scraping.items()}
    annotations["kubectl.kubernetes.io/default-container"] = CONTAINER
    return {"metadata": {"annotations": annotations}, **_patch(spec, container)}


def _tolerations(workers: Workers) -> list[Object]:
    for_a_while = {"effect": "NoExecute", "tolerationSeconds": _DEAD_NODE_SECONDS}
    tolerations = [
        {"key": f"node.kubernetes.io/{state}", "operator": "Exists", **for_a_while}
        for state in ("not-ready", "unreachable")
    ]
    if workers.gpus_per_node:
        tolerations.append({"key": _GPU, "operator": "Exists", "effect": "NoSchedule"})
    return tolerations


def _environment(workers: Workers) -> list[Object]:
    writable = [one for one in workers.volumes if not one.read_only and not one.config_map]
    caches = [posixpath.join(volume.mount_path, ".cache/huggingface") for volume in writable]
    values = {
        "HOME": _HOME,
        "USER": "stoker",  # torch asks for a name, which an image built for root lacks
        protocol.JOB_DIR_ENV: _JOB_DIR,
        protocol.PORT_ENV: str(workers.ports.metrics),
        protocol.TERMINATION_LOG_ENV: "/dev/termination-log",
        protocol.FIRST_VOLUME_ENV: workers.volumes[0].mount_path if workers.volumes else "",
        protocol.MODEL_CACHE_ENV: ":".join(caches),
    }
    fields = {protocol.POD_ENV: "metadata.name", protocol.NODE_ENV: "spec.nodeName"}
    return [
        *({"name": name, "value": value} for name, value in values.items() if value),
        *({"name": n, "valueFrom": {"fieldRef": {"fieldPath": at}}} for n, at in fields.items()),
    ]


def _from_job(workers: Workers) -> Object:
    resources = workers.resources_per_node.to_dict() if workers.resources_per_node else {}
    if workers.gpus_per_node:
        resources = merge(resources, {"limits": {_GPU: workers.gpus_per_node}})
    # One volume for each source: a pod that names a claim twice never starts.
    sources = {identity.digest(source): source for source in map(_source, workers.volumes)}
    data_mounts = [
        {
            "name": f"data-{identity.digest(_source(volume))}",
            **volume.model_dump(include={"mount_path", "sub_path", "read_only"}, exclude_none=True),
        }
        for volume in workers.volumes
    ]
    spec = {
        "serviceAccountName": workers.service_account_name,
        "securityContext": workers.security_context,
        "volumes": [{"name": f"data-{digest}", **source} for digest, source in sources.items()],
    }
    container = {
        "image": workers.image,
        "env": [variable.to_dict() for variable in workers.env],
        "envFrom": workers.env_from or None,
        "resources": resources or None,
        "volumeMounts": data_mounts,
    }
    return _patch(spec, container)


def _source(volume: Volume) -> Object:
    if volume.claim_name:
        return {"persistentVolumeClaim": {"claimName": volume.claim_name}}
    if volume.config_map:
        return {"configMap": {"name": volume.config_map}}
    return {"hostPath": {"path": volume.host_path}}


def _lend_agent(job: Job, spec: Object, worker: Object, settings: Settings) -> None:
    add_mount(spec, worker, _LENT_DIR, {"name": "stoker-lent", "emptyDir": {}})
    small = {"cpu": "250m", "memory": "128Mi"}
    lender = {
        "name": "stoker-agent",
        "image": settings.agent_image or settings.worker_image,
        "command": ["python", "-m", "stoker_agent.lend", _LENT_DIR],
        "resources": {"requests": small, "limits": small},
        "securityContext": _RESTRICTED,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": worker["volumeMounts"][-1:],
    }
    if policy := settings.worker_defaults.image_pull_policy:
        lender["imagePullPolicy"] = policy
    spec["initContainers"] = [lender, *spec.get("initContainers", [])]
    if worker.get("command") == _AGENT:
        program = job.spec.custom.command[0]  # type: ignore[union-attr]
        is_python = re.fullmatch(r"(/.*/)?python[\d.]*", program)
        worker["command"] = [program if is_python else "python3", f"{_LENT_DIR}/agent"]


def _settle_security(spec: Object, worker: Object) -> None:
    """Drop those of our defaults that contradict what the user asked for."""
    for context in (spec.get("securityContext", {}), worker.get("securityContext", {})):
        if context.get("runAsUser") == 0:
            context["runAsNonRoot"] = False
        if context.get("privileged"):
            context.pop("allowPrivilegeEscalation", None)


def _avoid_nodes(spec: Object, run: Run) -> None:
    """Only a preference: the fault may be the job's own, and the cluster may have no other node."""
    if nodes := [node for node, strikes in run.strikes.items() if strikes >= STRIKES_TO_AVOID]:
        fields = [{"key": "metadata.name", "operator": "NotIn", "values": [one]} for one in nodes]
        affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        preferred = affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", [])
        preferred.append({"weight": 100, "preference": {"matchFields": fields}})


def _metadata(job: Job, run: Run, given: Object, settings: Settings) -> Object:
    """A template adds labels and annotations. It cannot touch ours, nor anything else here."""

    def foreign(field: str) -> Object:
        return {k: v for k, v in given.get(field, {}).items() if not k.startswith(f"{GROUP}/")}

    metadata = labels.metadata_for(job)
    annotations = {
        labels.JOB_ANNOTATION: datasets.job_file(job, run),
        labels.TEMPLATE_ANNOTATION: identity.template_digest(job),
        labels.DEFAULT_IMAGE_ANNOTATION: settings.worker_image,
    }
    return metadata | {
        "labels": foreign("labels") | metadata["labels"],
        "annotations": foreign("annotations") | annotations,
    }
