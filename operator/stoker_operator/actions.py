"""What a runtime is asked to do. Each action is safe to repeat."""

from dataclasses import dataclass

from stoker_api.protocol import Assignment, Dismissal
from stoker_api.status import JobStatus
from stoker_operator.observation import Pod


@dataclass(frozen=True)
class CreatePods:
    names: tuple[str, ...]


@dataclass(frozen=True)
class Order:
    pod: Pod
    order: Assignment | Dismissal


@dataclass(frozen=True)
class DeletePod:
    pod: Pod
    force: bool = False


@dataclass(frozen=True)
class HaltPod:
    """End the pod's remaining containers, but keep it for its logs."""

    pod: Pod


@dataclass(frozen=True)
class DeleteJob:
    pass


Action = CreatePods | Order | DeletePod | HaltPod | DeleteJob


@dataclass(frozen=True)
class Decision:
    """The status is written first. The actions follow only if that write succeeds."""

    status: JobStatus
    actions: list[Action]
    wake_time: float | None  # when to decide again, even if nothing is seen to change
