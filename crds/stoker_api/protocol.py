"""What the operator, the agent and the worker say to each other.

Standard library only, and Python 3.10: the agent carries this file into users' own images.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum

# A folder with the job's files: a downward-API volume in a pod, a plain folder in a local run.
JOB_DIR_ENV = "STOKER_JOB_DIR"
JOB_FILE = "job.json"  # the job's kind, metadata (with its uid) and spec
ASSIGNMENT_FILE = "assignment.json"  # empty, an Assignment or a Dismissal

# Set by the runtime for the agent.
POD_ENV = "STOKER_POD"
NODE_ENV = "STOKER_NODE"
PORT_ENV = "STOKER_METRICS_PORT"
TERMINATION_LOG_ENV = "STOKER_TERMINATION_LOG"
TERMINATION_BYTES_ENV = "STOKER_TERMINATION_BYTES"  # how much of that log the kubelet keeps
FIRST_VOLUME_ENV = "STOKER_FIRST_VOLUME"
MODEL_CACHE_ENV = "STOKER_MODEL_CACHES"  # folders for HF_HOME, of which the first writable is used
SECRET_NAMES_ENV = "STOKER_SECRET_NAMES"  # variables whose values must never be shown
SECRET_DIR_ENV = "STOKER_SECRET_DIR"  # the same for envFrom, whose names only the kubelet knows
SECRET_PATHS_ENV = "STOKER_SECRET_PATHS"  # the files and folders at which Secrets are mounted
SHARED_MEMORY_ENV = "STOKER_SHARED_MEMORY"  # /dev/shm, if only the worker writes to it
LOCAL_ENV = "STOKER_LOCAL"  # listen on loopback only, and die when standard input closes

# Set by the agent for each process, beside torchrun's variables.
ATTEMPT_ENV = "STOKER_ATTEMPT"
REPORT_DIR_ENV = "STOKER_REPORT_DIR"


class ExitCode(IntEnum):
    SUCCEEDED = 0
    CRASHED = 1
    BAD_INPUT = 65
    INTERRUPTED = 143


class Phase(str, Enum):
    """What a process is doing. Each phase has its own deadline between heartbeats."""

    START = "start"
    WAIT = "wait"  # on another process or another owner of the output
    DOWNLOAD = "download"
    PLAN = "plan"
    LOAD = "load"
    COMPILE = "compile"
    STEP = "step"  # training steps, or encoding samples
    EVALUATE = "evaluate"
    SAVE = "save"


class BadInput(Exception):
    """A fault that no retry can mend. It fails the job at once.

    `reason` is one CamelCase word for `status.reason`; `message` names the cause and the cure.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


# The agent sees a killed process, and the operator a killed container.
MEMORY_CURE = "Give it more memory in workers.resourcesPerNode"


class Interrupted(Exception):
    """The process was told to stop, and has saved what it could."""


class Handover(str, Enum):
    """How an agent ends the processes of the attempt before."""

    SAVE = "save"  # all ranks are well, so let them agree on a step and commit it
    KILL = "kill"  # a peer is gone, so waiting would only waste GPU time
    DUMP = "dump"  # a rank is stalled: log every rank's stacks, then kill


@dataclass(frozen=True)
class Assignment:
    """A pod's place in one attempt."""

    attempt: int
    node_rank: int
    node_count: int
    leader_ip: str
    leader_port: int
    handover: Handover = Handover.KILL


@dataclass(frozen=True)
class Dismissal:
    """The job is over. The agent exits, which frees the GPUs and keeps the pod's logs."""

    succeeded: bool
    handover: Handover = Handover.KILL


class Outcome(str, Enum):
    """How one pod's share of an attempt ended."""

    SUCCEEDED = "succeeded"
    SAVED = "saved"  # told to stop, and every process saved first
    INTERRUPTED = "interrupted"  # told to stop, and did not save
    RETRY = "retry"  # a process mended the cause of its failure, and asks for a new attempt
    BAD_INPUT = "badInput"
    CRASHED = "crashed"
    BROKEN_PEER = "brokenPeer"  # lost its connection to another rank, so the cause lies there
    STALLED = "stalled"
    STUCK = "stuck"  # a process outlived SIGKILL, so the pod is of no further use


@dataclass(frozen=True)
class Failure:
    reason: str
    message: str
    rank: int
    time: float
    hardware: bool = False  # it points at the node, not at the job


@dataclass(frozen=True)
class Figures:
    """What rank 0 knows about the whole job."""

    done: float | None = None
    total: float | None = None
    rate: float | None = None
    loss: float | None = None
    learning_rate: float | None = None
    grad_norm: float | None = None
    best_step: float | None = None
    best_score: float | None = None
    checkpoint_step: float | None = None
    samples: dict[str, float] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)

    @property
    def eta_seconds(self) -> float | None:
        if self.done is None or not self.total or not self.rate:
            return None
        return max(0, self.total - self.done) / self.rate


@dataclass(frozen=True)
class Report:
    """What an agent serves at REPORT_PATH, and leaves as its termination message."""

    pod: str
    attempt: int = 0  # 0 before the first assignment
    activity: str = ""
    outcome: Outcome | None = None
    failure: Failure | None = None
    figures: Figures | None = None  # only beside an outcome: until then they travel as metrics
    notes: tuple[str, ...] = ()  # rank 0's, on what was left out, altered or not done
    idle: bool = False  # its script has shown no progress for stallTimeoutSeconds

    @property
    def state(self) -> str:
        """A request with `?since=<state>&wait=<seconds>` is answered as soon as this changes."""
        return f"{self.attempt}-{self.outcome.value if self.outcome else 'running'}"


LONGEST_TERMINATION_BYTES = 4096
NOTES_CUT = "Some notes do not fit here: rank 0's log has them all."


def fit_notes(notes: Sequence[str], fits: Callable[[tuple[str, ...]], bool]) -> tuple[str, ...]:
    """The notes that fit, whole and in order. If any is left out, a last one says so."""
    if not notes or fits(tuple(notes)):
        return tuple(notes)
    kept: tuple[str, ...] = ()
    for note in notes:
        if note != NOTES_CUT and fits((*kept, note, NOTES_CUT)):
            kept += (note,)
    return (*kept, NOTES_CUT)


REPORT_PATH = "/report"
METRICS_PATH = "/metrics"
HEALTH_PATH = "/healthz"


@dataclass(frozen=True)
class Metric:
    name: str
    help: str
    labels: tuple[str, ...] = ()


# On every series about a job. Prometheus takes `job` and `namespace` for the scraped target.
JOB_LABELS = ("job_namespace", "job_kind", "job_name")

# Each field of Figures, as a gauge. The operator scrapes these alone.
FIGURE_METRICS = {
    "done": Metric("stoker_progress_done", "Samples or steps finished."),
    "total": Metric("stoker_progress_target", "Samples or steps in the whole job."),
    "rate": Metric("stoker_progress_rate", "Samples or steps a second, over the last minute."),
    "loss": Metric("stoker_train_loss", "The latest step's loss."),
    "learning_rate": Metric("stoker_train_learning_rate", "The latest step's learning rate."),
    "grad_norm": Metric("stoker_train_gradient_norm", "The gradient's norm before clipping."),
    "best_step": Metric("stoker_best_step", "The step with the best score."),
    "best_score": Metric("stoker_best_score", "The best score."),
    "checkpoint_step": Metric("stoker_checkpoint_step", "The latest committed checkpoint."),
    "samples": Metric("stoker_samples", "Samples finished, by outcome.", ("outcome",)),
    "scores": Metric("stoker_evaluation_score", "The latest evaluation's scores.", ("metric",)),
}
ETA = Metric("stoker_progress_eta_seconds", "The time left at the present rate.")
CHECKPOINT_AGE = Metric(
    "stoker_checkpoint_age_seconds", "Time since the last checkpoint, or since the attempt began."
)
ATTEMPT = Metric("stoker_attempt", "The attempt that this pod is in.", ("node",))
STAGE_SECONDS = Metric(
    "stoker_stage_seconds_total", "A rank's time in each stage.", ("node", "rank", "stage")
)
WORK_ITEMS = Metric("stoker_work_items_total", "Samples that a rank worked on.", ("node", "rank"))
RANK_PHASE = Metric("stoker_rank_phase", "1 for a rank's phase.", ("node", "rank", "phase"))
HEARTBEAT_AGE = Metric(
    "stoker_heartbeat_age_seconds", "Time since a rank last moved on.", ("node", "rank")
)
GPU_UTILIZATION = Metric(
    "stoker_gpu_utilization_ratio", "The share of time that a GPU is busy.", ("node", "gpu")
)
GPU_MEMORY_USED = Metric("stoker_gpu_memory_used_bytes", "GPU memory in use.", ("node", "gpu"))
GPU_MEMORY_CAPACITY = Metric(
    "stoker_gpu_memory_capacity_bytes", "All of a GPU's memory.", ("node", "gpu")
)
