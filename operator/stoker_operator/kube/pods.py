"""Builds a job's pod: Stoker's own, under the operator's defaults, under the job's settings."""

import copy
import posixpath
import re

from stoker_api import protocol
from stoker_api.base import GROUP
from stoker_api.jobs import Job
from stoker_api.status import Run
from stoker_api.workers import Volume, Workers
from stoker_operator import datasets, identity
from stoker_operator.failures import STRIKES_TO_AVOID
from stoker_operator.kube import companions, labels
from stoker_operator.kube.api import Object
from stoker_operator.kube.merge import merge
from stoker_operator.kube.settings import Settings

_GPU = "nvidia.com/gpu"
_USER = 1000
_HOME = "/home/stoker"
_SHARED_MEMORY = "/dev/shm"
_JOB_DIR = "/stoker/job"
_LENT_DIR = "/stoker/lent"
_SECRET_DIR = "/stoker/secrets"
_API_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
_AGENT = ["python", "-P", "-m", "stoker_agent"]
# Returns once process 1 has a handler for signal 15, or after 30 s.
_AWAIT_HANDLER = """\
import time
for _ in range(600):
    caught = open("/proc/1/status").read().split("SigCgt:")[1].split()[0]
    if int(caught, 16) >> 14 & 1:
        break
    time.sleep(0.05)
"""
_EXIT_SECONDS = 5  # beyond the workers' grace, for the agent to kill them and say so
_DEAD_NODE_SECONDS = 60  # Kubernetes' default is 300
_POD_TERMINATION_BYTES = 12 * 1024  # the kubelet shares these equally among a pod's containers
_INJECTED_CONTAINERS = 2  # as by a service mesh, after we have built the pod
_RESTRICTED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def build_pod(job: Job, run: Run, settings: Settings) -> Object:
    """All but its name. Raises ValueError for a template that cannot be merged."""
    workers, defaults = job.spec.workers, settings.worker_defaults
    from_defaults = _patch(
        {"imagePullSecrets": defaults.image_pull_secrets or None},
        {"env": defaults.env, "imagePullPolicy": defaults.image_pull_policy},
    )
    pod = _base(job, settings)
    for layer in (from_defaults, defaults.pod_template, _from_job(workers), workers.pod_template):
        pod = merge(pod, layer or {})
    pod = copy.deepcopy(pod)
    try:
        worker = next(one for one in pod["spec"]["containers"] if one["name"] == labels.CONTAINER)
        runs_agent = worker.get("command") == _AGENT
        if identity.is_custom(job) and worker["image"] != settings.worker_image:
            _lend_agent(job, pod["spec"], worker, settings)
        if runs_agent:
            _hold_back_sigterm(worker)
        _name_secrets(pod["spec"], worker)
        _name_own_shared_memory(pod["spec"], worker)
        _limit_last_words(pod["spec"], worker)
        _settle_security(pod["spec"], worker)
        if not identity.kueue_queue(job):  # whose replacements must be like the pods they replace
            _avoid_nodes(pod["spec"], run)
        spec = pod["spec"] | {"restartPolicy": "Never"}
        metadata = _metadata(job, run, pod.get("metadata", {}), settings)
    except (StopIteration, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"it is not a pod with a container named worker ({error!r})") from None
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    return dict(merge(pod, companions.queue_patch(job, run)))


def mounts(spec: Object, container: Object) -> list[tuple[Object, Object]]:
    """Each of the container's mounts, with its volume."""
    volumes = {volume["name"]: volume for volume in spec.get("volumes", [])}
    return [(one, volumes.get(one.get("name"), {})) for one in container.get("volumeMounts", [])]


def _patch(spec: Object, container: Object) -> Object:
    def given(values: Object) -> Object:
        return {key: value for key, value in values.items() if value is not None}

    return {"spec": given(spec) | {"containers": [{"name": labels.CONTAINER, **given(container)}]}}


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
    paths = {"stoker-job": _JOB_DIR, "stoker-home": _HOME, "stoker-shm": _SHARED_MEMORY}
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
    annotations["kubectl.kubernetes.io/default-container"] = labels.CONTAINER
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


def _mount(spec: Object, container: Object, path: str, volume: Object) -> None:
    spec["volumes"].append(volume)
    container["volumeMounts"].append({"name": volume["name"], "mountPath": path})


def _lend_agent(job: Job, spec: Object, worker: Object, settings: Settings) -> None:
    _mount(spec, worker, _LENT_DIR, {"name": "stoker-lent", "emptyDir": {}})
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


def _hold_back_sigterm(worker: Object) -> None:
    """A pod that is deleted as it starts is signalled before Python can set a handler. The kernel
    drops that signal, and the pod would keep its GPUs for the whole grace period."""
    command = [worker["command"][0], "-I", "-S", "-c", _AWAIT_HANDLER]
    worker.setdefault("lifecycle", {}).setdefault("preStop", {"exec": {"command": command}})


def _name_secrets(spec: Object, worker: Object) -> None:
    """Tell the agent which values to keep out of logs and reports."""
    env = worker["env"]
    if names := [one["name"] for one in env if "secretKeyRef" in one.get("valueFrom", {})]:
        env.append({"name": protocol.SECRET_NAMES_ENV, "value": ",".join(names)})
    paths = [mount["mountPath"] for mount, volume in mounts(spec, worker) if _is_secret(volume)]
    if spec.get("automountServiceAccountToken", True):
        paths.append(_API_TOKEN)
    secrets = [one["secretRef"]["name"] for one in worker.get("envFrom", []) if "secretRef" in one]
    if secrets:
        sources = [{"secret": {"name": name, "optional": True}} for name in secrets]
        volume = {"name": "stoker-secrets", "projected": {"sources": sources}}
        _mount(spec, worker, _SECRET_DIR, volume)
        env.append({"name": protocol.SECRET_DIR_ENV, "value": _SECRET_DIR})
    # In that one folder, a later Secret's key hides an earlier Secret's key of the same name.
    for number, name in enumerate(secrets[:-1]):
        paths.append(f"{_SECRET_DIR}-{number}")
        source = {"secretName": name, "optional": True}
        _mount(spec, worker, paths[-1], {"name": f"stoker-secrets-{number}", "secret": source})
    if paths:
        env.append({"name": protocol.SECRET_PATHS_ENV, "value": ":".join(paths)})


def _is_secret(volume: Object) -> bool:
    projected = volume.get("projected", {}).get("sources", [])
    return (
        "secret" in volume
        or any("secret" in source or "serviceAccountToken" in source for source in projected)
        or volume.get("csi", {}).get("driver") == "secrets-store.csi.k8s.io"
    )


def _name_own_shared_memory(spec: Object, worker: Object) -> None:
    """The agent empties it between attempts, which it must not do to a node's or a sidecar's."""
    restarted = [one for one in spec.get("initContainers", []) if one.get("restartPolicy")]
    sidecars = [one for one in [*spec["containers"], *restarted] if one is not worker]
    theirs = [volume for sidecar in sidecars for _, volume in mounts(spec, sidecar)]
    for mount, volume in mounts(spec, worker):
        is_own = "emptyDir" in volume and volume not in theirs
        if is_own and posixpath.normpath(mount["mountPath"]) == _SHARED_MEMORY:
            worker["env"].append({"name": protocol.SHARED_MEMORY_ENV, "value": _SHARED_MEMORY})


def _limit_last_words(spec: Object, worker: Object) -> None:
    count = len(spec["containers"]) + len(spec.get("initContainers", [])) + _INJECTED_CONTAINERS
    if (share := _POD_TERMINATION_BYTES // count) < protocol.LONGEST_TERMINATION_BYTES:
        worker["env"].append({"name": protocol.TERMINATION_BYTES_ENV, "value": str(share)})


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
