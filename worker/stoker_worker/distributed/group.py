"""The job's ranks, as a torch.distributed group. One process alone needs none."""

import logging
import os
import re
import socket
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stoker_api.protocol import Interrupted, Phase
from stoker_worker.runtime.process import Process

log = logging.getLogger(__name__)
T = TypeVar("T")

# The agent judges stalls, by phase. A timeout here would only kill slow and healthy work.
_TIMEOUT = timedelta(days=1)


class Group:
    def __init__(self, process: Process, sharded: bool = False) -> None:
        self.process = process
        self.rank, self.size = process.rank, process.world_size
        self._sharded = sharded
        self._foreground: Any = None
        self._background: Any = None

    def connect(self) -> None:
        if self.size == 1:
            return
        # torch's own retries back off, to a minute apart when the leader is late.
        while not self.process.is_leader and not _leader_listens():
            self.process.pause(0.05)
        # In a thread, so that a request to stop is heard while a peer is still missing.
        connecting = ThreadPoolExecutor(1).submit(self._connect)
        while wait([connecting], timeout=0.2).not_done:
            self.process.pause(0)
        connecting.result()

    def _connect(self) -> None:
        device = self.process.device
        if device.type == "cuda":
            torch.cuda.set_device(device)
            nccl_log = _capture_nccl_log()
            dist.init_process_group("nccl", timeout=_TIMEOUT)
            self._foreground = dist.new_group(backend="gloo", timeout=_TIMEOUT)
            dist.all_reduce(torch.zeros(1, device=device))  # NCCL connects on first use
            torch.cuda.synchronize(device)
            if nccl_log:
                log.info("NCCL connected over %s", nccl_transports(_take_text(nccl_log)))
        else:
            dist.init_process_group("gloo", timeout=_TIMEOUT)
        # Two threads that share a group can pair up the wrong calls, and deadlock.
        self._background = dist.new_group(backend="gloo", timeout=_TIMEOUT)

    def gather(self, value: T, *, background: bool = False) -> list[T]:
        """Every rank's value, on every rank. Only the checkpoint writer sets `background`."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        group = self._background if background else self._foreground
        dist.all_gather_object(values, value, group=group)
        return values

    def meet(self, value: T, waiting_for: str) -> list[T]:
        """`gather`, where a rank may be long in coming. The late rank's own deadline judges it."""
        if self.size == 1:
            return [value]
        with ThreadPoolExecutor(1) as pool:
            gathering = pool.submit(self.gather, value)
            while wait([gathering], timeout=1).not_done:
                self.process.reporter.phase(Phase.WAIT, f"Waiting for {waiting_for}")
        return gathering.result()

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add a tensor up over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def rounds(self, items: Sequence[T]) -> Iterator[tuple[T, bool]]:
        """This rank's share of an evaluation's work, as (item, whether its result counts).

        Under FSDP2 all ranks must make the same calls of the model, so a rank that has run out
        repeats another's item. Items whose number of calls differs need separate `rounds`.
        Raises Interrupted, on all ranks, when one is told to stop.
        """
        for start in range(0, len(items), self.size):
            if self.is_stopping():
                break
            self.process.reporter.beat()
            if start + self.rank < len(items):
                yield items[start + self.rank], True
            elif self._sharded:
                yield items[start], False
        self.require_all_running()

    def is_stopping(self) -> bool:
        """Between two calls of the model. Under FSDP2 no rank can stop alone, so they vote."""
        stopping = self.process.stop.is_set()
        return any(self.gather(stopping)) if self._sharded else stopping

    def require_all_running(self, out_of_memory: bool = False) -> None:
        """Where the ranks of an evaluation meet, to learn whether one of them gave up."""
        mine = self.process.stop.is_set(), out_of_memory
        states = self.meet(mine, "the other ranks to evaluate")
        self.process.reporter.phase(Phase.EVALUATE, "Evaluating")
        if any(stopping for stopping, _ in states):
            raise Interrupted
        if any(exhausted for _, exhausted in states):
            raise PeerOutOfMemory


class PeerOutOfMemory(Exception):
    """All ranks have heard that one ran out of memory."""


def nccl_transports(nccl_log: str) -> str:
    """Such as "NET/IB/GDRDMA, P2P/CUMEM". NET/Socket between nodes is the slow fallback."""
    channels = re.findall(r" via (\w+(?:/\S+)?)", nccl_log)
    names = {re.sub(r"/\d+(\(\d+\))?", "", channel) for channel in channels}
    return ", ".join(sorted(names or re.findall(r"Using network (.+)", nccl_log))) or "unknown"


def _leader_listens() -> bool:
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    with suppress(OSError), socket.create_connection(address, timeout=1) as probe:
        # With no listener, a loopback socket can be given the very port that it calls.
        return probe.getsockname() != probe.getpeername()
    return False


def _capture_nccl_log() -> Path | None:
    """NCCL names its transports only in its log. A user who asked for that log gets it whole."""
    if os.environ.get("NCCL_DEBUG", "VERSION").upper() != "VERSION":
        return None
    descriptor, name = tempfile.mkstemp(prefix="nccl-", suffix=".log")
    os.close(descriptor)
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET,P2P,SHM", NCCL_DEBUG_FILE=name)
    return Path(name)


def _take_text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace")
    return ""
