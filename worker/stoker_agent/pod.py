"""What the runtime tells the agent: the job, the pod's identity, and its latest order."""

import json
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from stoker_api.protocol import (
    ASSIGNMENT_FILE,
    JOB_DIR_ENV,
    JOB_FILE,
    LOCAL_ENV,
    NODE_ENV,
    POD_ENV,
    Assignment,
    Dismissal,
    Handover,
)


def is_local() -> bool:
    """Whether `stoker run` started the agent. Then there is no image, volume or resource limit."""
    return LOCAL_ENV in os.environ


@dataclass(frozen=True)
class JobOutline:
    """The part of a job that concerns the agent."""

    namespace: str
    kind: str
    name: str
    uid: str
    task: str  # encode, seq2seq, diffusion or custom
    processes: int
    uses_gpus: bool
    command: list[str]
    per_node: bool
    stall_seconds: float | None
    grace_seconds: float

    @property
    def is_custom(self) -> bool:
        return self.task == "custom"


@dataclass(frozen=True)
class OwnPod:
    name: str
    node: str
    folder: Path

    @classmethod
    def from_environment(cls) -> "OwnPod":
        return cls(os.environ[POD_ENV], os.environ[NODE_ENV], Path(os.environ[JOB_DIR_ENV]))

    def job(self) -> JobOutline:
        """Read anew for each attempt, since some of a spec may change."""
        document = json.loads((self.folder / JOB_FILE).read_bytes())
        metadata, spec = document["metadata"], document["spec"]
        workers, custom = spec["workers"], spec.get("custom", {})
        return JobOutline(
            namespace=metadata.get("namespace", ""),
            kind=document["kind"],
            name=metadata["name"],
            uid=metadata["uid"],
            task=next((key for key in ("custom", "seq2seq", "diffusion") if key in spec), "encode"),
            processes=workers.get("processesPerNode") or workers["gpusPerNode"] or 1,
            uses_gpus=workers["gpusPerNode"] > 0,
            command=custom.get("command", []),
            per_node=custom.get("launch") == "perNode",
            stall_seconds=spec.get("stallTimeoutSeconds"),
            grace_seconds=spec["terminationGracePeriodSeconds"],
        )

    def order(self) -> Assignment | Dismissal | None:
        try:
            given: dict[str, Any] = json.loads((self.folder / ASSIGNMENT_FILE).read_bytes())
        except (FileNotFoundError, ValueError):
            return None  # none yet, or the kubelet is replacing the folder
        given["handover"] = Handover(given["handover"])
        kind = Dismissal if "succeeded" in given else Assignment
        # The operator may be upgraded under a running pod, and then say more than we know.
        return kind(**{field.name: given[field.name] for field in fields(kind)})
