"""What the agent needs that can be known only once every template is merged into the pod."""

import posixpath

from stoker_api import protocol
from stoker_operator.kube.api import Object
from stoker_operator.kube.mounts import SHARED_MEMORY, add_mount, mounts_of

_SECRET_DIR = "/stoker/secrets"
_API_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
_POD_TERMINATION_BYTES = 12 * 1024  # the kubelet shares these equally among a pod's containers
_INJECTED_CONTAINERS = 2  # as by a service mesh, after we have built the pod
# Returns once process 1 has a handler for signal 15, or after 30 s.
_AWAIT_HANDLER = """\
import time
for _ in range(600):
    caught = open("/proc/1/status").read().split("SigCgt:")[1].split()[0]
    if int(caught, 16) >> 14 & 1:
        break
    time.sleep(0.05)
"""


def tell_agent(spec: Object, worker: Object) -> None:
    _name_secrets(spec, worker)
    _name_own_shared_memory(spec, worker)
    _limit_last_words(spec, worker)


def hold_back_sigterm(worker: Object) -> None:
    """A pod that is deleted as it starts is signalled before Python can set a handler. The kernel
    drops that signal, and the pod would keep its GPUs for the whole grace period."""
    command = [worker["command"][0], "-I", "-S", "-c", _AWAIT_HANDLER]
    worker.setdefault("lifecycle", {}).setdefault("preStop", {"exec": {"command": command}})


def _name_secrets(spec: Object, worker: Object) -> None:
    """Tell the agent which values to keep out of logs and reports."""
    env = worker["env"]
    if names := [one["name"] for one in env if "secretKeyRef" in one.get("valueFrom", {})]:
        env.append({"name": protocol.SECRET_NAMES_ENV, "value": ",".join(names)})
    paths = [mount["mountPath"] for mount, volume in mounts_of(spec, worker) if _is_secret(volume)]
    if spec.get("automountServiceAccountToken", True):
        paths.append(_API_TOKEN)
    secrets = [one["secretRef"]["name"] for one in worker.get("envFrom", []) if "secretRef" in one]
    if secrets:
        sources = [{"secret": {"name": name, "optional": True}} for name in secrets]
        volume = {"name": "stoker-secrets", "projected": {"sources": sources}}
        add_mount(spec, worker, _SECRET_DIR, volume)
        env.append({"name": protocol.SECRET_DIR_ENV, "value": _SECRET_DIR})
    # In that one folder, a later Secret's key hides an earlier Secret's key of the same name.
    for number, name in enumerate(secrets[:-1]):
        paths.append(f"{_SECRET_DIR}-{number}")
        source = {"secretName": name, "optional": True}
        add_mount(spec, worker, paths[-1], {"name": f"stoker-secrets-{number}", "secret": source})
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
    theirs = [volume for sidecar in sidecars for _, volume in mounts_of(spec, sidecar)]
    for mount, volume in mounts_of(spec, worker):
        is_own = "emptyDir" in volume and volume not in theirs
        if is_own and posixpath.normpath(mount["mountPath"]) == SHARED_MEMORY:
            worker["env"].append({"name": protocol.SHARED_MEMORY_ENV, "value": SHARED_MEMORY})


def _limit_last_words(spec: Object, worker: Object) -> None:
    count = len(spec["containers"]) + len(spec.get("initContainers", [])) + _INJECTED_CONTAINERS
    if (share := _POD_TERMINATION_BYTES // count) < protocol.LONGEST_TERMINATION_BYTES:
        worker["env"].append({"name": protocol.TERMINATION_BYTES_ENV, "value": str(share)})
