"""Boils a Kubernetes pod down to what `decide` needs."""

from contextlib import suppress

from pydantic import TypeAdapter

from stoker_api.pod_template import CONTAINER
from stoker_api.protocol import MEMORY_CURE, PORT_ENV, Assignment, Dismissal, ExitCode, Report
from stoker_operator.draft import unix_time
from stoker_operator.kube import labels
from stoker_operator.kube.api import Object
from stoker_operator.observation import Pod, Problem, State
from stoker_operator.scrape import parse_report

_ORDER: TypeAdapter[Assignment | Dismissal] = TypeAdapter(Assignment | Dismissal)
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing", None)
_LOST_CONTAINERS = ("ContainerStatusUnknown", "Unknown")  # as after the node's reboot


def summarise(pod: Object) -> Pod:
    metadata, status = pod["metadata"], pod.get("status", {})
    annotations, state = metadata.get("annotations", {}), _state(pod)
    deadline, ended = metadata.get("deletionTimestamp"), _termination(pod) or {}
    order = order_time = None
    with suppress(ValueError):
        order = _ORDER.validate_json(annotations.get(labels.ORDER_ANNOTATION, ""))
        order_time = float(annotations.get(labels.ORDER_TIME_ANNOTATION, ""))
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        template=annotations.get(labels.TEMPLATE_ANNOTATION, ""),
        state=state,
        node=pod["spec"].get("nodeName", ""),
        ip=status.get("podIP", ""),
        port=_port(pod),
        order=order,
        order_time=order_time,
        problem=_exit_problem(pod) if state is State.EXITED else _start_problem(pod),
        disruption=_disruption(pod),
        deletion_deadline=unix_time(deadline) if deadline else None,
        force_deleted=metadata.get("deletionGracePeriodSeconds") == 0 and not _kueue_waits(pod),
        node_lost=state is State.RUNNING and _is_node_lost(pod),
        unclaimed_since=_unclaimed_since(pod) if state is State.STARTING else None,
        exit_time=unix_time(ended["finishedAt"]) if ended.get("finishedAt") else 0,
        lingering=state is State.EXITED and not _has_ended(pod),
        halted=pod["spec"].get("activeDeadlineSeconds") == 1,
    )


def last_words(pod: Object) -> Report | None:
    with suppress(ValueError):
        return parse_report((_termination(pod) or {}).get("message", ""))
    return None


def _worker_state(pod: Object) -> Object:
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return next((one.get("state", {}) for one in statuses if one["name"] == CONTAINER), {})


def _termination(pod: Object) -> Object | None:
    return _worker_state(pod).get("terminated")


def _container_states(pod: Object) -> list[tuple[str, Object]]:
    status = pod.get("status", {})
    every = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    return [(one["name"], one.get("state", {})) for one in every]


def _condition(pod: Object, type_: str, value: str) -> Object | None:
    conditions = pod.get("status", {}).get("conditions", [])
    return next((one for one in conditions if (one["type"], one["status"]) == (type_, value)), None)


def _has_ended(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def _kueue_waits(pod: Object) -> bool:
    """Deleted by force, it still holds its place until it has ended or lost Kueue's finalizer."""
    held = f"{labels.KUEUE}/managed" in pod["metadata"].get("finalizers", [])
    return held and pod.get("status", {}).get("phase") != "Failed" and "nodeName" in pod["spec"]


def _state(pod: Object) -> State:
    if _has_ended(pod) or _termination(pod):
        return State.EXITED
    if "running" in _worker_state(pod):
        return State.RUNNING
    if pod["spec"].get("nodeName"):
        return State.STARTING
    return State.QUEUED if pod["spec"].get("schedulingGates") else State.UNSCHEDULED


def _port(pod: Object) -> int:
    for container in pod["spec"]["containers"]:
        for variable in container.get("env", []) if container["name"] == CONTAINER else []:
            if variable["name"] == PORT_ENV and variable.get("value", "").isdecimal():
                return int(variable["value"])
    return 0


def _is_node_lost(pod: Object) -> bool:
    """The node controller marks a silent node's pods unready, but not their containers."""
    unready = _condition(pod, "Ready", "False")
    if unready is None or unready.get("reason") == "ReadinessGatesNotReady":
        return False
    return _condition(pod, "ContainersReady", "True") is not None


def _unclaimed_since(pod: Object) -> float | None:
    placed = _condition(pod, "PodScheduled", "True")
    if placed is None or "startTime" in pod["status"] or not placed.get("lastTransitionTime"):
        return None
    return unix_time(placed["lastTransitionTime"])


def _start_problem(pod: Object) -> Problem | None:
    unplaced = _condition(pod, "PodScheduled", "False")
    if unplaced and unplaced.get("reason") == "Unschedulable":
        return Problem("Unschedulable", f"unschedulable: {unplaced.get('message', '')}")
    if "running" in _worker_state(pod):
        return None
    for _, state in _container_states(pod):
        waiting = state.get("waiting", {})
        if (reason := waiting.get("reason")) not in _ORDINARY_WAITS:
            return Problem(reason, f"{reason}: {waiting.get('message', '')}")
    return None


def _exit_problem(pod: Object) -> Problem | None:
    status = pod.get("status", {})
    if status.get("message"):
        return Problem("Crashed", status["message"])
    for name, state in _container_states(pod):
        ended = state.get("terminated", {})
        if not ended.get("exitCode") or (_termination(pod) and name != CONTAINER):
            continue
        if ended.get("reason") == "OOMKilled":
            return Problem("OOMKilled", f"OOMKilled: it ran out of memory. {MEMORY_CURE}")
        last_lines = [] if last_words(pod) else ended.get("message", "").strip().splitlines()[-1:]
        message = f"container {name} exited with code {ended['exitCode']}"
        return Problem("Crashed", ": ".join([message, *last_lines]))
    return Problem("Crashed", "it failed") if status.get("phase") == "Failed" else None


def _disruption(pod: Object) -> str | None:
    status, ended = pod.get("status", {}), _termination(pod) or {}
    if target := _condition(pod, "DisruptionTarget", "True"):
        return "Preempted" if target.get("reason") == "PreemptionByScheduler" else "Evicted"
    if _condition(pod, "TerminationTarget", "True"):  # Kueue's
        return "Preempted"
    reason = status.get("reason")
    if reason in ("Evicted", "DeadlineExceeded"):
        # With no DisruptionTarget, it overran a limit of its own, and would again.
        return None
    if reason and status.get("phase") == "Failed":
        return "Rejected"  # by the kubelet
    if ended.get("exitCode") == ExitCode.INTERRUPTED or ended.get("reason") in _LOST_CONTAINERS:
        return None if "deletionTimestamp" in pod["metadata"] else "Interrupted"
    return None
