"""One process's place in its job."""

import logging
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stoker_agent.reporting import Reporter
from stoker_api.protocol import Interrupted

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Process:
    job_uid: str
    device: "torch.device"
    attempt: int = 1
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    cores: int = 1  # this process's share of its node's CPUs
    stop: threading.Event = field(default_factory=threading.Event)  # set on SIGTERM
    reporter: Reporter = field(default_factory=Reporter)

    @property
    def is_leader(self) -> bool:
        """The leader owns the output, and reports the figures of the whole job."""
        return self.rank == 0

    def note(self, topic: str, text: str) -> None:
        """Tell the user, in the log and in the job's status. Only the leader's notes count."""
        if self.is_leader:
            log.warning("%s", text)
            self.reporter.note(topic, text)

    def pause(self, seconds: float) -> None:
        """Sleep, unless told to stop."""
        if self.stop.wait(seconds):
            raise Interrupted
