"""What a job says about itself. Its size does not grow with the dataset."""

from typing import Literal

from pydantic import Field

from stoker_api.base import Model


class Progress(Model):
    """How far the job is: in samples for an EncodeJob, in steps for a TrainJob."""

    done: int = 0
    """Samples or steps finished."""
    total: int | None = None
    """Samples or steps in all."""
    percent: int | None = None
    """The share that is done."""
    rate: str | None = None
    """Samples or steps a second, lately."""
    eta: str | None = None
    """The time left at that rate."""


class Condition(Model):
    """As on a batch Job."""

    type: Literal["Complete", "Failed", "Suspended"]
    """What the condition is about."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, for people."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When it last changed."""


class LastFault(Model):
    """The first cause of the latest restart."""

    reason: str
    """The cause, in one word."""
    message: str
    """The rank, the node and the error."""
    time: str = Field(json_schema_extra={"format": "date-time"})
    """When the operator saw it."""


class Member(Model):
    """A pod in an attempt."""

    pod: str
    """The pod's name."""
    uid: str
    """The pod's UID."""
    node: str
    """The node that it runs on."""


class Run(Model):
    """The operator's own records, from which a new operator carries on."""

    attempt: int = 0
    """How often the processes were started."""
    members: list[Member] = Field([])
    """The pods of the latest attempt, by node rank."""
    active: bool = False
    """Whether that attempt is still going."""
    attempt_time: float = 0
    """When it began, in Unix time."""
    leader_ip: str = ""
    """The address of its first pod."""
    handover: Literal["save", "kill", "dump"] = "kill"
    """How running processes are ended, to make way for the next attempt."""
    content: str = ""
    """A digest of the spec that the attempt was given."""
    pods: list[str] = Field([])
    """The pods that should exist."""
    serial: int = 0
    """How many pod names were issued."""
    group: str = ""
    """The Kueue pod group that those pods form."""
    failures: int = 0
    """Crashes since the last lasting progress."""
    saved: int = 0
    """The furthest progress that a crash cannot undo."""
    not_before: float = 0
    """The end of the back-off, in Unix time."""
    waiting_since: float | None = None
    """Since when some pods have been ready and others not, in Unix time."""
    strikes: dict[str, int] = Field({})
    """Failures by node. A node with three is avoided."""
    datasets: dict[str, str] = Field({})
    """Where the output of each awaited EncodeJob lies."""


class JobStatus(Model):
    """The state of the job."""

    phase: Literal["Pending", "Running", "Suspended", "Succeeded", "Failed"] | None = None
    """Where the job is in its life."""
    reason: str | None = None
    """Why, in one word."""
    message: str | None = None
    """What the job is doing or waiting for, or why it failed."""
    conditions: list[Condition] = Field([])
    """Complete, Failed and Suspended, for `kubectl wait`."""
    observed_generation: int | None = None
    """The generation of the spec that this status answers."""
    start_time: str | None = Field(None, json_schema_extra={"format": "date-time"})
    """When the job started, or was last resumed."""
    completion_time: str | None = Field(None, json_schema_extra={"format": "date-time"})
    """When it succeeded or failed."""
    nodes: int = 0
    """How many pods are working now."""
    restarts: int = 0
    """How often a fault made the workers start again."""
    last_fault: LastFault | None = None
    """The first cause of the latest restart."""
    progress: Progress | None = None
    """How far the job is."""
    run: Run = Run()
    """The operator's own records."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


class Samples(Model):
    """Samples by outcome. They add up to progress.done."""

    written: int = 0
    """Encoded by this job."""
    reused: int = 0
    """Already in the output, and unchanged."""
    skipped: int = 0
    """Left out by the job's own rules."""
    failed: int = 0
    """Could not be encoded."""


class EncodeJobStatus(JobStatus):
    """The state of the job."""

    samples: Samples | None = None
    """Samples by outcome. The output's report.jsonl names those skipped or failed."""


class Best(Model):
    """The best evaluation so far."""

    step: int
    """Its step."""
    value: float
    """Its score."""


class TrainJobStatus(JobStatus):
    """The state of the job."""

    metrics: dict[str, float] | None = None
    """The latest loss, gradNorm and learningRate, and the latest scores, with evalLoss."""
    best: Best | None = None
    """The best evaluation so far."""
