"""What a manifest's pod settings come to on this machine."""

import os
import re
import sys
from pathlib import Path

from stoker_api.jobs import Job
from stoker_api.protocol import SECRET_NAMES_ENV
from stoker_operator import identity

_IGNORED_WORKER_FIELDS = [
    "image",
    "volumes",
    "resourcesPerNode",
    "serviceAccountName",
    "securityContext",
    "podTemplate",
    "ports",
]


def notices(job: Job) -> list[str]:
    """What differs from a run on a cluster."""
    workers = job.spec.workers
    given = workers.model_dump(exclude_defaults=True)
    ignored = [f"workers.{name}" for name in _IGNORED_WORKER_FIELDS if name in given]
    if job.spec.ttl_seconds_after_finished is not None:
        ignored.append("ttlSecondsAfterFinished")
    if job.spec.suspend:
        ignored.append("suspend")
    queues = (identity.KUEUE_QUEUE_LABEL, identity.VOLCANO_QUEUE_LABEL)
    ignored += [f"the label {name}" for name in queues if name in (job.metadata.labels or {})]
    lines = [f"a local run ignores {', '.join(ignored)}"] if ignored else []
    if workers.env_from:
        lines.append("workers.envFrom is ignored: the workers get this shell's variables")
    for name in _from_shell(job):
        state = "is read from this shell" if name in os.environ else "is not set in this shell"
        lines.append(f"{name} {state}")
    return lines


def agent_environment(job: Job, slot: int) -> dict[str, str]:
    """`slot` numbers the job's nodes from 0. They share this machine's cores and GPUs."""
    workers = job.spec.workers
    variables = dict(os.environ)
    if not {"VIRTUAL_ENV", "CONDA_PREFIX"} & variables.keys():
        # A script's `python` should be one that has torch, as ours does.
        variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables.get('PATH', '')}"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = max(1, (cores or 1) // (workers.nodes * workers.processes))
    variables.setdefault("OMP_NUM_THREADS", str(threads))
    variables.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    if count := workers.gpus_per_node:
        visible = variables.get("CUDA_VISIBLE_DEVICES")
        every = range(workers.nodes * count) if visible is None else visible.split(",")
        own = every[slot * count : (slot + 1) * count]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, own))
    variables[SECRET_NAMES_ENV] = ",".join(_from_shell(job))
    for variable in workers.env:
        if not variable.value_from:
            variables[variable.name] = _expand(variable.value or "", variables)
    return variables


def _from_shell(job: Job) -> list[str]:
    return [variable.name for variable in job.spec.workers.env if variable.value_from]


def _expand(value: str, variables: dict[str, str]) -> str:
    """As the kubelet does: `$(NAME)` is an earlier variable, and `$$` a dollar sign."""

    def replacement(match: re.Match[str]) -> str:
        return "$" if match[1] is None else variables.get(match[1], match[0])

    return re.sub(r"\$\$|\$\(([^)]*)\)", replacement, value)
