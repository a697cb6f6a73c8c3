"""Follows what one attempt's ranks report: the job's figures, and whether a rank has stalled."""

import json
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker_agent.bars import Bar, is_main
from stoker_agent.pod import JobOutline
from stoker_agent.secrets import redact
from stoker_api.protocol import Figures, Phase, fit_notes

_RATE_WINDOW_SECONDS = 60
_MOST_SCORES = 16
_MOST_NOTE_CHARACTERS = 3000
# The longest that a healthy rank goes without moving on. A larger stallTimeoutSeconds raises all.
_DEADLINES = {
    Phase.START: 1800,
    Phase.WAIT: 4 * 3600,
    Phase.DOWNLOAD: 2 * 3600,
    Phase.PLAN: 3600,
    Phase.LOAD: 3600,
    Phase.COMPILE: 3600,
    Phase.STEP: 600,
    Phase.EVALUATE: 3600,
    Phase.SAVE: 1800,
}
_ACTIVITIES = {
    Phase.START: "Starting",
    Phase.WAIT: "Waiting for another process",
    Phase.DOWNLOAD: "Downloading",
    Phase.PLAN: "Planning",
    Phase.LOAD: "Loading",
    Phase.COMPILE: "Compiling",
    Phase.EVALUATE: "Evaluating",
    Phase.SAVE: "Saving",
}


@dataclass
class RankState:
    state: dict[str, Any] = field(default_factory=dict)  # a Reporter's
    moved: float = field(default_factory=time.monotonic)

    @property
    def phase(self) -> Phase:
        return Phase(self.state.get("phase", Phase.START))


class Rate:
    """Work a second over the last minute, or over the last two reports if those take longer."""

    def __init__(self) -> None:
        self._points: deque[tuple[float, float]] = deque()
        self._value: float | None = None
        self._expires = 0.0

    def add(self, count: float, now: float) -> None:
        points = self._points
        if points and count == points[-1][1]:
            return
        if points and count < points[-1][1]:
            points.clear()
        points.append((now, count))
        while len(points) > 2 and now - points[1][0] > _RATE_WINDOW_SECONDS:
            points.popleft()
        if (span := now - points[0][0]) > 0:
            self._value = (count - points[0][1]) / span
            self._expires = now + max(_RATE_WINDOW_SECONDS, 3 * span / (len(points) - 1))

    def value(self, now: float) -> float | None:
        return self._value if now < self._expires else None


class ProgressMonitor:
    def __init__(self, job: JobOutline, folder: Path, ranks: range) -> None:
        self.ranks = {rank: RankState() for rank in ranks}
        self.began = time.time()
        self.has_worked = job.is_custom  # whether the ranks may have something to save
        self.notes: tuple[str, ...] = ()  # rank 0's, as far as they fit into a report
        self._job = job
        self._folder = folder
        self._rate = Rate()
        self._bar: Bar | None = None
        self._bar_counts: dict[int, int] = {}  # where each rank's latest bar stands
        self._script_moved = time.monotonic()
        self._exits = 0

    def read(self) -> None:
        now = time.monotonic()
        for number, rank in self.ranks.items():
            try:
                state = json.loads((self._folder / f"{number}.json").read_bytes())
            except FileNotFoundError:
                continue
            if state["beats"] != rank.state.get("beats"):
                rank.moved = self._script_moved = now
            if number == 0 and state.get("notes") != rank.state.get("notes"):
                self.notes = _reported(state.get("notes", {}))
            rank.state = state
            self.has_worked |= rank.phase in (Phase.STEP, Phase.EVALUATE, Phase.SAVE)
        state = self._job_state()
        if "done" in state:
            # Reused and skipped samples take no time, so they say nothing about the time left.
            free = sum(state.get("samples", {}).get(name, 0) for name in ("reused", "skipped"))
            self._rate.add(state["done"] - free, now)

    def saw_bar(self, rank: int, bar: Bar) -> None:
        if bar.done != self._bar_counts.get(rank):
            self._script_moved = time.monotonic()
        self._bar_counts[rank] = bar.done
        if rank == min(self.ranks) and is_main(bar, self._bar):
            self._bar = bar

    def saw_exits(self, count: int) -> None:
        """A rank that ends has moved on, and the others get their full time to follow it."""
        if count != self._exits:
            self._exits, self._script_moved = count, time.monotonic()

    def saw_line(self) -> None:
        # A stuck script may go on logging, so lines count only while it shows nothing better.
        if self._bar is None and not any("done" in rank.state for rank in self.ranks.values()):
            self._script_moved = time.monotonic()

    def figures(self) -> Figures:
        state = self._job_state()
        training, best = state.get("training", {}), state.get("best", {})
        scores = list(state.get("evaluation", {}).items())[:_MOST_SCORES]
        rate = self._rate.value(time.monotonic())
        return Figures(
            done=state.get("done"),
            total=state.get("total"),
            rate=rate and (state.get("rate") or rate),
            loss=training.get("loss"),
            learning_rate=training.get("learningRate"),
            grad_norm=training.get("gradNorm"),
            best_step=best.get("step"),
            best_score=best.get("value"),
            checkpoint_step=state.get("checkpoint", {}).get("step"),
            samples=state.get("samples", {}),
            scores={name[:40]: value for name, value in scores},
        )

    def checkpoint_age(self) -> float | None:
        if self._job.task not in ("seq2seq", "diffusion") or 0 not in self.ranks:
            return None
        return time.time() - self._job_state().get("checkpoint", {}).get("time", self.began)

    def activity(self) -> str:
        if self._job.is_custom:
            return "Running the script"
        rank = next(iter(self.ranks.values()))
        working = "Encoding" if self._job.task == "encode" else "Training"
        return rank.state.get("detail") or _ACTIVITIES.get(rank.phase, working)

    def deadline(self, phase: Phase) -> float:
        given = self._job.stall_seconds
        return given if given and phase is Phase.STEP else max(given or 0, _DEADLINES[phase])

    def is_script_idle(self, now: float) -> bool:
        limit = self._job.stall_seconds
        return bool(self._job.is_custom and limit and now - self._script_moved > limit)

    def stall(self, running: list[int], now: float) -> tuple[int, str] | None:
        """The rank that is past its deadline, and what to say about it."""
        if self._job.is_custom:
            # Most scripts show progress on rank 0 alone, so only its agent can judge. Once all of
            # that pod has finished, the operator judges the other pods.
            if 0 in self.ranks and self.is_script_idle(now):
                return min(running), f"showed no progress for {self._job.stall_seconds} s"
            return None
        for number in sorted(running, key=lambda number: self.ranks[number].moved):
            rank = self.ranks[number]
            if now - rank.moved > (limit := self.deadline(rank.phase)):
                return number, f"made no progress for {limit} s in phase {rank.phase.value}"
        return None

    def _job_state(self) -> dict[str, Any]:
        if 0 not in self.ranks:
            return {}
        state, bar = self.ranks[0].state, self._bar
        if "done" in state or bar is None:
            return state
        training = {"loss": bar.loss}
        return {"done": bar.done, "total": bar.total, "rate": bar.rate, "training": training}


def _reported(notes: dict[str, str]) -> tuple[str, ...]:
    texts = [" ".join(redact(text).split()) for text in notes.values() if text.strip()]
    return fit_notes(texts, lambda some: sum(map(len, some)) <= _MOST_NOTE_CHARACTERS)
