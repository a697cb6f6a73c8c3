"""How a process tells its agent what it is doing: one small JSON file, replaced as it changes."""

import atexit
import json
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from stoker_api.protocol import REPORT_DIR_ENV, Phase

_WRITE_INTERVAL_SECONDS = 0.2


class Reporter:
    """Cheap to call, from any thread. Without a file it only remembers, in `state`.

    Every call but `add_stage` and `stage` counts as a heartbeat.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.state: dict[str, Any] = {"beats": 0, "phase": Phase.START, "worked": 0, "stages": {}}
        self._path = path
        self._lock = threading.Lock()
        self._write_lock = threading.Lock()
        self._changed = threading.Event()
        if path is not None:
            threading.Thread(target=self._write_changes, daemon=True).start()

    @classmethod
    def from_environment(cls) -> "Reporter":
        folder = os.environ.get(REPORT_DIR_ENV)
        return cls(Path(folder, f"{os.environ.get('RANK', '0')}.json") if folder else None)

    # Every rank reports these about itself.

    def phase(self, phase: Phase, detail: str = "") -> None:
        """`detail` is for people, in `status.message`: "Loading google-t5/t5-small"."""
        self._set(phase=phase, detail=detail)

    def beat(self) -> None:
        """The current phase has really moved on. Never call it from a timer."""
        self._set()

    def worked(self, samples: int) -> None:
        with self._lock:
            self.state["worked"] += samples
        self.beat()

    def add_stage(self, stage: str, seconds: float) -> None:
        with self._lock:
            self.state["stages"][stage] = self.state["stages"].get(stage, 0.0) + seconds
        self._changed.set()

    @contextmanager
    def stage(self, stage: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.add_stage(stage, time.monotonic() - start)

    def failure(self, reason: str, message: str) -> None:
        self._set(failure={"reason": reason, "message": message, "time": time.time()})

    # Rank 0 reports these about the whole job.

    def progress(self, done: int, total: int | None) -> None:
        self._set(done=done, total=total)

    def samples(self, *, total: int, written: int, reused: int, skipped: int, failed: int) -> None:
        """An EncodeJob's progress. The outcomes add up to what is done."""
        outcomes = {"written": written, "reused": reused, "skipped": skipped, "failed": failed}
        self._set(samples=outcomes, done=sum(outcomes.values()), total=total)

    def training(self, *, loss: float, grad_norm: float, learning_rate: float) -> None:
        self._set(training={"loss": loss, "gradNorm": grad_norm, "learningRate": learning_rate})

    def loss(self, value: float) -> None:
        """In place of `training`, for a script that reports no more than its loss."""
        self._set(training={"loss": value})

    def evaluation(self, scores: Mapping[str, float]) -> None:
        self._set(evaluation=dict(scores))

    def best(self, step: int, value: float) -> None:
        self._set(best={"step": step, "value": value})

    def checkpoint(self, step: int) -> None:
        """A checkpoint is committed, or was resumed from."""
        self._set(checkpoint={"step": step, "time": time.time()})

    def note(self, topic: str, text: str) -> None:
        """Something that was left out, altered or not done, with its cause, for `status.message`.

        A later note on the same topic replaces it. Notes do not outlive their attempt.
        """
        with self._lock:
            self.state["notes"] = self.state.get("notes", {}) | {topic: text}
        self.beat()

    def flush(self) -> None:
        if self._path is None:
            return
        with self._write_lock, suppress(OSError):  # a full disk must not end the work
            with self._lock:
                text = json.dumps(self.state)
            partial = self._path.with_suffix(".partial")
            partial.write_text(text)
            partial.replace(self._path)

    def _set(self, **values: Any) -> None:
        with self._lock:
            self.state.update(values, beats=self.state["beats"] + 1)
        self._changed.set()

    def _write_changes(self) -> None:
        while self._changed.wait():
            self._changed.clear()
            self.flush()
            time.sleep(_WRITE_INTERVAL_SECONDS)


def report(step: int, total: int | None = None, **values: float) -> None:
    """For your own script: `report(step, total, loss=loss, accuracy=0.9)`. Rank 0's counts."""
    reporter = _script_reporter()
    reporter.progress(int(step), None if total is None else int(total))
    scores = {name: float(value) for name, value in values.items()}
    if "loss" in scores:
        reporter.loss(scores.pop("loss"))
    reporter.evaluation(reporter.state.get("evaluation", {}) | scores)


@cache
def _script_reporter() -> Reporter:
    reporter = Reporter.from_environment()
    atexit.register(reporter.flush)
    return reporter
