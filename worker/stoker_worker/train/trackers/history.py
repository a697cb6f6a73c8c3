"""history.jsonl and TensorBoard's event file, written in the background."""

import json
import statistics
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from stoker_worker.storage import Store
from stoker_worker.train.task import Scores

FILE = "history.jsonl"
_FLUSH_SECONDS = 1.0
# Storage has no append, so a flush writes both files whole. Long histories are flushed less often.
_BYTES_PER_SECOND = 100_000
# The kinds of line, in the order that one step's lines have.
_DATA_CHANGE, _STEP, _EVALUATION = range(3)
_KIND_BY_FIELDS = {
    frozenset({"step", "dataChange"}): _DATA_CHANGE,
    frozenset({"step", "loss", "gradNorm", "learningRate"}): _STEP,
    frozenset({"step", "eval"}): _EVALUATION,
}
_FAR_ABOVE = 4
_LEAST_FIRST_LOSS = 0.5  # one diffusion step's loss can be tiny, by the luck of its noise level
_SETTLED_STEPS = 50


class Losses:
    """Each step's loss and rate, and whether training had diverged by then."""

    def __init__(self, output: Store) -> None:
        steps = [json.loads(line) for key, line in _read(output)[0].items() if key[1] == _STEP]
        self._losses: dict[int, float] = {each["step"]: each["loss"] for each in steps}
        self.rates: dict[int, float] = {each["step"]: each["learningRate"] for each in steps}

    def add(self, step: int, loss: float) -> None:
        self._losses[step] = loss

    def forget_after(self, step: int) -> None:
        self._losses = {each: loss for each, loss in self._losses.items() if each <= step}

    def ruin(self, step: int) -> str:
        """As `rise`, for the weights that a step left. The next step's loss is their first test."""
        return self.rise(step + 1) or self.rise(step)

    def rise(self, step: int) -> str:
        """Such as "risen from 2.1 to 1.7e+08", if the loss at this step is far above its start."""
        recent = self._between(step - min(_SETTLED_STEPS, step) // 2 + 1, step)
        if not recent or 1 not in self._losses:
            return ""
        first = self._losses[1]
        usual = max(first, _LEAST_FIRST_LOSS)
        # The median passes over a spike, unless the last step is beyond any that a run survives.
        latest = recent[-1] if recent[-1] > 100 * usual else statistics.median(recent)
        if step >= 4 * _SETTLED_STEPS:
            usual = min(usual, statistics.fmean(self._between(1, _SETTLED_STEPS)))
        return f"risen from {first:.3g} to {latest:.3g}" if latest > _FAR_ABOVE * usual else ""

    def _between(self, first: int, last: int) -> list[float]:
        return [self._losses[step] for step in range(first, last + 1) if step in self._losses]


class History:
    """Keeps the lines up to the step that the run resumes from, so no step appears twice."""

    def __init__(self, output: Store, step: int, require_ownership: Callable[[], None]) -> None:
        self._output, self._require_ownership = output, require_ownership
        # Keyed by (step, kind): the order must not depend on when scores arrive.
        self._lines = {key: line for key, line in _read(output)[0].items() if key[0] <= step}
        self._new: list[tuple[float, int, Scores]] = []
        self._events_name = f"events.out.tfevents.{time.time():.6f}.stoker"
        # Tells TensorBoard to forget what earlier files say from this step on.
        restart = Event(step=step + 1, session_log=SessionLog(status=SessionLog.START))
        self._events = bytearray(_record(Event(file_version="brain.Event:2")) + _record(restart))
        self._lock, self._flush_lock = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        if output.exists(FILE):
            self._write_lines()
        threading.Thread(target=self._keep_flushing, daemon=True).start()

    def scores_at(self, step: int) -> Scores | None:
        line = self._lines.get((step, _EVALUATION))
        return json.loads(line)["eval"] if line else None

    def add_step(self, step: int, loss: float, grad_norm: float, learning_rate: float) -> None:
        figures = {"loss": loss, "gradNorm": grad_norm, "learningRate": learning_rate}
        self._add(step, "train", figures, {"step": step, **figures})

    def add_evaluation(self, step: int, scores: Scores) -> None:
        if (step, _EVALUATION) not in self._lines:
            self._add(step, "eval", scores, {"step": step, "eval": scores})

    def add_data_change(self, step: int, counts: dict[str, int]) -> None:
        """`step` is the first on the new data."""
        line = json.dumps({"step": step, "dataChange": counts}).encode() + b"\n"
        with self._lock:
            self._lines[step, _DATA_CHANGE] = line

    def flush(self) -> None:
        with self._flush_lock:
            with self._lock:
                new = list(self._new)
            if not new:
                return
            self._write_lines()
            events = self._events + b"".join(_scalars(*each) for each in new)
            self._output.write(self._events_name, events)
            self._events = events
            with self._lock:
                del self._new[: len(new)]

    def close(self) -> None:
        self._closed.set()
        with suppress(Exception):  # it must not hide the error that is ending the run
            self.flush()

    def _add(self, step: int, group: str, figures: Scores, line: dict[str, object]) -> None:
        tagged = {f"{group}/{name}": value for name, value in figures.items()}
        with self._lock:
            self._lines[step, _EVALUATION if group == "eval" else _STEP] = (
                json.dumps(line).encode() + b"\n"
            )
            self._new.append((time.time(), step, tagged))

    def _write_lines(self) -> None:
        with self._lock:
            lines = self._lines.copy()
        self._require_ownership()
        self._output.write(FILE, b"".join(lines[key] for key in sorted(lines)))

    def _keep_flushing(self) -> None:
        while not self._closed.wait(
            max(_FLUSH_SECONDS, 200 * len(self._lines) / _BYTES_PER_SECOND)
        ):
            with suppress(Exception):  # the next checkpoint flushes too, and reports what fails
                self.flush()


def is_stokers(output: Store) -> bool:
    """Whether the output's history, if it has one, can be written again without losing a line."""
    return not _read(output)[1]


def _read(output: Store) -> tuple[dict[tuple[int, int], bytes], list[bytes]]:
    """Stoker's lines, and any others."""
    own, others = {}, []
    for line in output.read(FILE).splitlines(keepends=True) if output.exists(FILE) else []:
        with suppress(ValueError, AttributeError, TypeError):
            record = json.loads(line)
            if (kind := _KIND_BY_FIELDS.get(frozenset(record.keys()))) is not None:
                own[int(record["step"]), kind] = line.strip() + b"\n"
                continue
        is_cut_short = line.startswith(b'{"step": '[: len(line)]) and not line.endswith(b"\n")
        if line.strip() and not is_cut_short:
            others.append(line)
    return own, others


def _scalars(wall_time: float, step: int, figures: Scores) -> bytes:
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in figures.items()]
    return _record(Event(wall_time=wall_time, step=step, summary=Summary(value=values)))


def _record(event: Event) -> bytes:
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, data))
