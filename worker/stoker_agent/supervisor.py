"""The agent's loop: follow the operator's orders, one attempt after another."""

import logging
import shutil
import threading
import time
from pathlib import Path

from stoker_agent import system
from stoker_agent.attempt import Attempt
from stoker_agent.pod import OwnPod
from stoker_agent.secrets import redact
from stoker_agent.shared_memory import SharedMemory
from stoker_api.protocol import Assignment, Dismissal, ExitCode, Handover, Outcome, Report

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
# After an attempt a pod waits for the next. But with its share done, or with no operator to hear
# it, it must not hold its GPUs for ever.
_LINGER_SECONDS = 120
_EXIT_CODES = {
    Outcome.SUCCEEDED: ExitCode.SUCCEEDED,
    Outcome.SAVED: ExitCode.INTERRUPTED,
    Outcome.INTERRUPTED: ExitCode.INTERRUPTED,
    Outcome.RETRY: ExitCode.INTERRUPTED,
    Outcome.BAD_INPUT: ExitCode.BAD_INPUT,
}


def _news(report: Report) -> tuple[str, bool]:
    """What a waiting operator is told at once."""
    return report.state, report.idle


class Supervisor:
    def __init__(self, pod: OwnPod, scratch: Path, entry_point: str) -> None:
        self.pod = pod
        self.attempt: Attempt | None = None
        self.terminating = False  # set by the signal handler
        self.has_launched = False
        self._scratch = scratch
        self._shared_memory = SharedMemory()
        self._entry_point = entry_point
        self._order: Assignment | Dismissal | None = None
        self._needed_at = time.monotonic()
        self._changed = threading.Condition()

    def run(self) -> ExitCode:
        before = _news(self.report())
        while True:
            code = self._step()
            if (news := _news(self.report())) != before:
                before = news
                with self._changed:
                    self._changed.notify_all()
            if code is not None:
                return code
            time.sleep(_TICK_SECONDS)

    def report(self) -> Report:
        attempt = self.attempt
        if attempt is None:
            return Report(self.pod.name)
        outcome = attempt.outcome
        return Report(
            pod=self.pod.name,
            attempt=attempt.assignment.attempt,
            activity=redact(attempt.progress.activity())[:200],
            outcome=outcome,
            failure=attempt.failure if outcome else None,
            figures=attempt.progress.figures() if outcome else None,
            notes=attempt.progress.notes,
            idle=outcome is None and attempt.progress.is_script_idle(time.monotonic()),
        )

    def next_report(self, since: str, seconds: float) -> Report:
        if self.report().outcome is not Outcome.SUCCEEDED:
            self._needed_at = time.monotonic()
        with self._changed:
            known = since, self.report().idle
            self._changed.wait_for(lambda: _news(self.report()) != known, seconds)
        return self.report()

    def _step(self) -> ExitCode | None:
        self._read_order()
        if self.attempt is not None:
            if self.terminating:
                self.attempt.stop(Handover.SAVE)
            self.attempt.poll()
            if not self.attempt.is_over:
                self._needed_at = time.monotonic()
                return None
        code = self._exit_code()
        if code is None and isinstance(self._order, Assignment):
            self._begin(self._order)
        return code

    def _read_order(self) -> None:
        order, current = self.pod.order(), self._order
        if order is None or isinstance(current, Dismissal):
            return
        if current and isinstance(order, Assignment) and order.attempt <= current.attempt:
            return
        self._order = order
        self._needed_at = time.monotonic()
        if self.attempt is not None:
            self.attempt.stop(order.handover)

    def _exit_code(self) -> ExitCode | None:
        outcome = self.attempt.outcome if self.attempt else None
        if isinstance(self._order, Dismissal):
            if self._order.succeeded:
                return ExitCode.SUCCEEDED
            return ExitCode.BAD_INPUT if outcome is Outcome.BAD_INPUT else ExitCode.CRASHED
        if self.terminating:
            return ExitCode.INTERRUPTED
        is_forgotten = time.monotonic() - self._needed_at > _LINGER_SECONDS
        if outcome and (is_forgotten or outcome is Outcome.STUCK):
            return _EXIT_CODES.get(outcome, ExitCode.CRASHED)
        return None

    def _begin(self, assignment: Assignment) -> None:
        if self.attempt is not None and self.attempt.assignment == assignment:
            return
        system.reap_orphans()
        self._shared_memory.remove_leftovers()
        folder = self._scratch / "attempt"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        log.info(
            "Starting attempt %d as node rank %d of %d",
            assignment.attempt,
            assignment.node_rank,
            assignment.node_count,
        )
        self.attempt = Attempt(self.pod, assignment, folder)
        self.attempt.start(self._entry_point)
        self.has_launched = True
