"""What a runtime sees of one job. Times are Unix times."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from stoker_api.jobs import Job
from stoker_api.protocol import Assignment, Dismissal, Figures, Report


class Key(NamedTuple):
    kind: str
    namespace: str
    name: str


def key_of(job: Job) -> Key:
    return Key(job.kind, job.metadata.namespace or "", job.metadata.name)


class Problem(NamedTuple):
    reason: str
    message: str


class State(Enum):
    """The state of the agent's container. Sidecars do not matter to the job."""

    QUEUED = auto()  # behind a scheduling gate
    UNSCHEDULED = auto()
    STARTING = auto()
    RUNNING = auto()
    EXITED = auto()


@dataclass(frozen=True, slots=True)
class Pod:
    name: str
    uid: str
    template: str  # a digest of the spec that it was made from
    state: State
    node: str = ""
    ip: str = ""
    port: int = 0
    order: Assignment | Dismissal | None = None
    order_time: float | None = None  # when it was last sent, if an order can go unnoticed
    problem: Problem | None = None  # why it does not start, or why it exited
    disruption: str | None = None  # what the cluster did to it, through no fault of the job's
    deletion_deadline: float | None = None
    force_deleted: bool = False
    node_lost: bool = False
    unclaimed_since: float | None = None  # it has a node, whose kubelet has not taken it up
    exit_time: float = 0
    lingering: bool = False  # the agent has exited, but a sidecar keeps the pod's GPUs
    halted: bool = False

    @property
    def serial(self) -> int:
        return int(self.name.rpartition("-")[2])


@dataclass(frozen=True, slots=True)
class Sighting:
    """The last that was heard of an agent."""

    report: Report | None
    since: float  # when the report's state, or `answering`, last changed
    answering: bool = True
    figures: Figures | None = None


@dataclass(frozen=True)
class Observation:
    job: Job
    pods: list[Pod] = field(default_factory=list)
    sightings: Mapping[str, Sighting] = field(default_factory=dict)  # by uid, lost members' too
    vanished: frozenset[str] = frozenset()  # names of pods that were seen, and are gone
    encode_jobs: Mapping[str, Job] = field(default_factory=dict)  # the awaited ones that exist
    is_awaited: bool = False  # a TrainJob has yet to note where this job's output lies
    refusal: Problem | None = None  # why the last pod could not be created
    obstacles: tuple[Problem, ...] = ()  # what the pods' own status does not tell
    lost_output: Problem | None = None  # why the output would not outlive the pods
    is_local: bool = False
