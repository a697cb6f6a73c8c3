"""What both kinds of job say about their pods and their lifecycle."""

from typing import Annotated, Literal

from pydantic import Field

from stoker_api.base import FreeForm, Location, Model, Name, Rule
from stoker_api.pod_template import PodTemplate

_MAX_SECONDS = 2**31 - 1
_DISTINCT_MOUNTS = Rule(
    "self.all(one, self.exists_one(other, other.mountPath == one.mountPath))",
    "two volumes have the same mountPath",
)


class Volume(Model):
    """Storage mounted in every worker."""

    rules = (
        Rule(
            "[has(self.claimName), has(self.hostPath), has(self.configMap)]"
            ".filter(given, given).size() == 1",
            "set exactly one of claimName, hostPath and configMap",
        ),
    )

    claim_name: Name | None = None
    """A PersistentVolumeClaim in the job's namespace."""
    host_path: Location | None = None
    """A folder on the node."""
    config_map: Name | None = None
    """A ConfigMap in the job's namespace."""
    mount_path: Location = Field(pattern="^/")
    """Where the workers see it."""
    sub_path: Location | None = None
    """Mount only this folder of it."""
    read_only: bool = False
    """Mount it read-only."""


class Variable(Model):
    """An environment variable, as on a container."""

    rules = (Rule("!(has(self.value) && has(self.valueFrom))", "set value or valueFrom, not both"),)

    name: Name = Field(pattern="^[ -<>-~]+$")
    """Its name."""
    value: str | None = None
    """Its value, which must be text: quote numbers."""
    value_from: FreeForm | None = None
    """Where its value comes from, such as `secretKeyRef: {name: huggingface, key: token}`."""


class Ports(Model):
    """The ports that the pods listen on. Two jobs on one node's own network need different ones."""

    metrics: int = Field(9480, ge=1024, le=65535)
    """Where Prometheus and the operator read progress."""
    rendezvous: int = Field(29500, ge=1024, le=65500)
    """The first of 16 ports on which the ranks meet. Each attempt takes the next."""


class Resources(Model):
    """CPU, memory and devices other than GPUs, as on a container."""

    requests: FreeForm | None = None
    """What the scheduler reserves: `{cpu: 16, memory: 64Gi}`."""
    limits: FreeForm | None = None
    """What the pod may use at most."""


class Workers(Model):
    """The machines that run the job: one pod for each node."""

    rules = (
        Rule(
            "!has(self.minNodes) || self.minNodes <= self.nodes",
            "minNodes must not be above nodes",
        ),
    )

    nodes: int = Field(1, ge=1, le=4096)
    """How many pods to run. Changing it resizes a running job."""
    min_nodes: int | None = Field(None, ge=1)
    """Start and go on with as few pods as this, and grow when more can be had."""
    gpus_per_node: int = Field(0, ge=0, le=64)
    """GPUs for each pod."""
    processes_per_node: int | None = Field(None, ge=1, le=256)
    """Processes in each pod. By default one for each GPU, or one without GPUs."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """What to compute on. `auto` is `cuda` when gpusPerNode is above 0, and `cpu` otherwise."""
    volumes: Annotated[list[Volume], _DISTINCT_MOUNTS] = Field([], max_length=64)
    """Storage for the workers. Relative paths start at the first one's mountPath."""
    env: list[Variable] = Field([], max_length=1024)
    """Environment variables, as on a container."""
    env_from: list[FreeForm] = Field([])
    """Secrets and ConfigMaps to take variables from, as on a container."""
    image: Location | None = None
    """The pods' image. By default the operator's worker image."""
    resources_per_node: Resources | None = None
    """CPU, memory and other resources for each pod."""
    service_account_name: Name | None = None
    """The pods' service account. They get no API token unless podTemplate asks for one."""
    security_context: FreeForm | None = None
    """Merged over the pod's security context, which runs as user and group 1000."""
    pod_template: PodTemplate | None = None
    """A strategic merge over the generated pod, whose container is named `worker`."""
    ports: Ports = Ports()
    """The ports that the pods listen on."""

    @property
    def processes(self) -> int:
        return self.processes_per_node or self.gpus_per_node or 1

    @property
    def uses_cuda(self) -> bool:
        return self.device == "cuda" or (self.device == "auto" and self.gpus_per_node > 0)


class JobSpec(Model):
    """The fields that EncodeJob and TrainJob share."""

    workers: Workers = Workers()
    """The machines that run the job."""
    backoff_limit: int = Field(6, ge=0)
    """How many crashes in a row the job survives. Evictions do not count; progress resets it."""
    suspend: bool = False
    """Save, and give up every pod until this is false again."""
    active_deadline_seconds: int | None = Field(None, ge=1, le=_MAX_SECONDS)
    """Save and fail this long after the job started or was last resumed."""
    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=_MAX_SECONDS)
    """Delete the job and its pods this long after it ends. Its output stays."""
    stall_timeout_seconds: int | None = Field(None, ge=1, le=_MAX_SECONDS)
    """Restart when a step takes longer. By default 600, and never for your own script."""
    termination_grace_period_seconds: int = Field(300, ge=0, le=_MAX_SECONDS)
    """How long the workers may take to save when they are told to stop."""
