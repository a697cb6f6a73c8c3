"""Finds out, without a pod, whether a job's output would outlive its pods."""

import posixpath
from pathlib import PurePosixPath

from stoker_api.jobs import Job
from stoker_api.protocol import FIRST_VOLUME_ENV
from stoker_operator.kube.api import Object
from stoker_operator.kube.mounts import mounts_of
from stoker_operator.kube.pods import merged_pod
from stoker_operator.kube.settings import Settings
from stoker_operator.observation import Problem

_DIE_WITH_POD = ("emptyDir", "ephemeral", "gitRepo")
_NEVER_WRITABLE = ("configMap", "secret", "downwardAPI", "projected", "image")
_CURE = "Put it on a writable claim in workers.volumes, or give an s3://, gs:// or az:// address."


def lost_output(job: Job, settings: Settings) -> Problem | None:
    """Judged on the merged pod, since a template, the job's or the chart's, may mount volumes."""
    output = job.spec.output
    if output is None or "://" in output.path:
        return None
    try:
        with merged_pod(job, settings) as (pod, worker):
            fault = _fault(_in_pod(output.path, worker), mounts_of(pod["spec"], worker))
    except ValueError:
        return None  # no pod can be made, and trying to make one says why
    if fault is None:
        return None
    return Problem(fault.reason, f"output.path {output.path} {fault.message}. {_CURE}")


def _in_pod(path: str, worker: Object) -> PurePosixPath | None:
    """The absolute path, unless that depends on the image."""
    variables = {one["name"]: one.get("value") for one in worker["env"]}
    start = variables.get(FIRST_VOLUME_ENV) or worker.get("workingDir")
    if path.startswith("~"):
        user, _, path = path.partition("/")
        start, path = variables.get("HOME") if user == "~" else None, path.lstrip("/")
    whole = posixpath.join(start or "", path)
    return _normal(whole) if whole.startswith("/") else None


def _normal(path: str) -> PurePosixPath:
    return PurePosixPath(posixpath.normpath("/" + path.lstrip("/")))


def _fault(path: PurePosixPath | None, mounts: list[tuple[Object, Object]]) -> Problem | None:
    by_folder = {_normal(mount["mountPath"]): (mount, volume) for mount, volume in mounts}
    holders = [path, *path.parents] if path else []
    folder = next((one for one in holders if one in by_folder), None)
    if folder is None:
        return Problem("OutputNotLasting", "is on no volume, so it would be lost with the pod")
    mount, volume = by_folder[folder]
    if not volume:
        return None  # the API server refuses a mount without a volume, by name
    # A volume that names no source is an emptyDir.
    kind = next((key for key in volume if key != "name"), "emptyDir")
    if kind in _DIE_WITH_POD:
        where = f"is on the {kind} volume at {folder}, so it would be lost with the pod"
        return Problem("OutputNotLasting", where)
    if kind in _NEVER_WRITABLE or mount.get("readOnly") or volume[kind].get("readOnly"):
        word = kind if kind in _NEVER_WRITABLE else "readOnly"
        where = f"is on the {word} volume at {folder}, which cannot be written"
        return Problem("OutputNotWritable", where)
    return None
