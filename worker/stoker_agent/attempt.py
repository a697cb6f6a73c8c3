"""One pod's processes in one attempt, from their start until the last is gone."""

import logging
import math
import os
import signal
import threading
import time
import uuid
from functools import partial
from pathlib import Path

from stoker_agent import causes, launch, system
from stoker_agent.launch import Child
from stoker_agent.lines import LastWords, Lines, follow, write_line
from stoker_agent.pod import JobOutline, OwnPod
from stoker_agent.progress import ProgressMonitor
from stoker_api.protocol import (
    REPORT_DIR_ENV,
    Assignment,
    BadInput,
    ExitCode,
    Failure,
    Handover,
    Outcome,
    Phase,
)

log = logging.getLogger(__name__)

_MARK_ENV = "STOKER_ATTEMPT_ID"
_DUMP_SECONDS = 1
_UNSTARTED_STOP_SECONDS = 5  # enough to give up the output, with no work to save
_SCRIPT_STOP_SECONDS = 30  # what torchrun gives a failed rank's peers
UNKILLABLE_SECONDS = 60


class Attempt:
    def __init__(self, pod: OwnPod, assignment: Assignment, scratch: Path) -> None:
        self.job: JobOutline = pod.job()
        self.assignment = assignment
        self.outcome: Outcome | None = None
        self.failure: Failure | None = None
        self.progress = ProgressMonitor(self.job, scratch, launch.ranks_of(self.job, assignment))
        self._pod = pod
        self._scratch = scratch
        self._mark = uuid.uuid4().hex
        self._children: list[Child] = []
        self._readers: dict[int, list[threading.Thread]] = {}
        self._words: dict[int, LastWords] = {}
        self._oom_kills = system.oom_kills()
        self._told_to_stop = False
        self._saving = False
        self._kill_time = math.inf
        self._swept = False
        # Only NCCL's chatty level names its transport. For a script we ask, and keep that line.
        self._hushes_nccl = self.job.is_custom and "NCCL_DEBUG" not in os.environ

    def start(self, entry_point: str) -> None:
        own = {REPORT_DIR_ENV: str(self._scratch), _MARK_ENV: self._mark}
        if self._hushes_nccl:
            own |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}
        envs = {k: v | own for k, v in launch.environments(self.job, self.assignment).items()}
        try:
            self._children = self._launch(entry_point, envs)
        except BadInput as error:
            self._end(Outcome.BAD_INPUT, causes.failure(error.reason, error.message, min(envs)))
        for child in self._children:
            log.info("Rank %d is process %d", child.rank, child.pid)
            self._words[child.rank] = LastWords()
            on_bar = partial(self.progress.saw_bar, child.rank)
            self._readers[child.rank] = [
                follow(pipe, Lines(partial(self._pass_on, child.rank, to), on_bar))
                for to, pipe in enumerate([child.stdout, child.stderr], start=1)
            ]

    @property
    def is_over(self) -> bool:
        """Nothing of it runs any more, or what does will never end."""
        return self._swept or self.outcome is Outcome.STUCK

    def poll(self) -> None:
        if self.is_over:
            return
        codes = {child.rank: child.exit_code() for child in self._children}
        running = [child for child in self._children if codes[child.rank] is None]
        if not running:
            # A shell dies of SIGTERM at once, while the script that it started may be saving.
            if not (self.job.is_custom and self._told_to_stop):
                self._kill()
            self._drain(list(codes))
        self.progress.read()
        self.progress.saw_exits(len(self._children) - len(running))
        if self.outcome is None:
            self._judge({rank: code for rank, code in codes.items() if code is not None}, running)
        cannot_save = self._saving and any(system.is_frozen(child.pid) for child in running)
        if cannot_save or time.monotonic() >= self._kill_time:
            self._kill()
        self._swept = not running and not system.marked(_MARK_ENV, self._mark)
        if not self._swept and time.monotonic() > self._kill_time + UNKILLABLE_SECONDS:
            rank = (running or self._children)[0].rank
            self._end(Outcome.STUCK, causes.failure("Stuck", "it outlived SIGKILL", rank))

    def stop(self, handover: Handover) -> None:
        """Begin to end the processes. A later call can only hurry them."""
        if self.is_over:
            return
        if handover is Handover.DUMP:
            patience = self._dump_stacks()
        elif handover is Handover.SAVE:
            patience = self.job.grace_seconds
            if not self.progress.has_worked:
                patience = min(patience, _UNSTARTED_STOP_SECONDS)
        else:
            patience = _SCRIPT_STOP_SECONDS if self.job.is_custom else 0
        if not self._told_to_stop and handover is not Handover.DUMP:
            for child in self._running():
                # A shell does not pass SIGTERM on. Our own workers end their decoders themselves.
                is_shell = self.job.is_custom and self.job.command[0].endswith("sh")
                system.send(-child.pid if is_shell else child.pid, signal.SIGTERM)
        self._told_to_stop = True
        self._saving = handover is Handover.SAVE
        self._kill_time = min(self._kill_time, time.monotonic() + patience)

    def _launch(self, entry_point: str, envs: dict[int, dict[str, str]]) -> list[Child]:
        if self.job.is_custom:
            return launch.start_script(self.job.command, envs)
        return launch.start_workers(entry_point, envs)

    def _judge(self, exits: dict[int, int], running: list[Child]) -> None:
        failed = {
            rank: code for rank, code in exits.items() if code and not self._saved(rank, code)
        }
        if failed and not self._told_to_stop:
            self._blame(failed)
            self.stop(Handover.KILL)
        elif not running and not self._told_to_stop and not any(exits.values()):
            self._end(Outcome.SUCCEEDED)
        elif not running:
            self._end(Outcome.INTERRUPTED if failed or self.job.is_custom else Outcome.SAVED)
        elif any(exits.values()) and not self._told_to_stop:
            self.stop(Handover.SAVE)
        elif not self._told_to_stop and (stall := self._stall(running)):
            self._end(Outcome.STALLED, causes.failure("Stalled", stall[1], stall[0]))
            self.stop(Handover.DUMP)

    def _saved(self, rank: int, code: int) -> bool:
        """Built-in ranks all stop when one is told to, as on another pod's eviction."""
        complains = "failure" in self.progress.ranks[rank].state
        return code == ExitCode.INTERRUPTED and not complains and not self.job.is_custom

    def _blame(self, failed: dict[int, int]) -> None:
        self._drain(list(failed))
        self.progress.read()
        out_of_memory = system.oom_kills() > self._oom_kills
        explained = [
            causes.explain_exit(
                rank,
                code,
                self.progress.ranks[rank].state.get("failure"),
                self._words[rank],
                out_of_memory and (self.job.is_custom or code == -signal.SIGKILL),
            )
            for rank, code in failed.items()
        ]
        self._end(*min(explained, key=lambda one: (one[0] is Outcome.BROKEN_PEER, one[1].time)))

    def _stall(self, running: list[Child]) -> tuple[int, str] | None:
        now = time.monotonic()
        # Sooner than its peers' deadline, so that the frozen rank is the one that is named.
        limit = self.progress.deadline(Phase.STEP) / 2
        for child in [] if self.job.is_custom else running:
            if now - self.progress.ranks[child.rank].moved > limit and system.is_frozen(child.pid):
                return child.rank, "its process is frozen by a stop signal"
        return self.progress.stall([child.rank for child in running], now)

    def _end(self, outcome: Outcome, failure: Failure | None = None) -> None:
        self.failure, self.outcome = failure, outcome
        cause = f": rank {failure.rank}: {failure.message}" if failure else ""
        log.info("Attempt %d ended (%s)%s", self.assignment.attempt, outcome.value, cause)

    def _dump_stacks(self) -> float:
        log.warning("The job has stalled. Each rank's Python stacks follow.")
        pids = {child.pid for child in self._running()}
        if self.job.is_custom:  # the ranks may be a launcher's or a shell's children
            pids.update(system.marked(_MARK_ENV, self._mark))
        for pid in pids:
            system.abort(pid)
        return _DUMP_SECONDS

    def _running(self) -> list[Child]:
        return [child for child in self._children if child.exit_code() is None]

    def _kill(self) -> None:
        self._kill_time = min(self._kill_time, time.monotonic())
        groups = [-child.pid for child in self._children]
        pids = [child.pid for child in self._running()]  # one just forked has no group yet
        for pid in groups + pids + system.marked(_MARK_ENV, self._mark):
            system.send(pid, signal.SIGKILL)

    def _drain(self, ranks: list[int]) -> None:
        """Wait for these ranks' last output. A child of theirs may hold the pipe open."""
        deadline = time.monotonic() + 0.5
        for rank in ranks:
            for reader in self._readers[rank]:
                reader.join(max(0, deadline - time.monotonic()))

    def _pass_on(self, rank: int, descriptor: int, line: str) -> None:
        if self._hushes_nccl and " NCCL INFO " in line and "Using network" not in line:
            return
        if descriptor == 2:
            self._words[rank].read(line)
        if self.job.is_custom:
            self.progress.saw_line()
        else:
            line = f"{log_prefix(self.job, self._pod)} rank={rank} {line}"
        write_line(descriptor, line)


def log_prefix(job: JobOutline, pod: OwnPod) -> str:
    return f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} job={job.name} node={pod.node}"
