"""Passes a process's output on as whole lines, and reads its bars and tracebacks on the way."""

import os
import re
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from stoker_agent.bars import CURSOR_UP, Bar, parse_bar
from stoker_agent.secrets import redact

_BAR_LOG_SECONDS = 30
_QUIET_SECONDS = 0.2
_LONGEST_LINE = 1 << 20
_LINE_END = re.compile(rb"(\r\n|\n|\r(?!\Z))")  # a last \r may be half of a \r\n
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")
_write_lock = threading.Lock()


def write_line(descriptor: int, line: str) -> None:
    data = (redact(line) + "\n").encode(errors="surrogateescape")
    with _write_lock, suppress(OSError):  # a reader that went away must not end the work
        while data:
            data = data[os.write(descriptor, data) :]


class Lines:
    """Turns a stream's bytes into lines. A bar is logged now and then, not at each redraw."""

    def __init__(self, on_line: Callable[[str], None], on_bar: Callable[[Bar], None]) -> None:
        self._on_line = on_line
        self._on_bar = on_bar
        self._pending = b""
        self._redrawn = False  # whether the pending text follows a carriage return
        self._after_bar = False
        self._logged: Bar | None = None
        self._next_bar_log = 0.0

    def feed(self, data: bytes) -> None:
        *parts, self._pending = _LINE_END.split(self._pending + data)
        for text, end in zip(parts[::2], parts[1::2], strict=True):
            self._take(text, whole=end != b"\r")
            self._redrawn = end == b"\r"
        if len(self._pending) > _LONGEST_LINE:
            self.flush()

    def pause(self) -> None:
        """tqdm ends a bar only as it draws the next, which in slow training is minutes later."""
        if self._redrawn and parse_bar(self._pending.decode(errors="replace")):
            self.flush()

    def flush(self) -> None:
        self._take(self._pending.removesuffix(b"\r"), whole=False)
        self._pending = b""

    def _take(self, data: bytes, *, whole: bool) -> None:
        text = data.decode(errors="surrogateescape")
        if self._redrawn and (found := parse_bar(text)):
            bar, length = found
            self._show(bar, text[:length])
            text = text[length:].lstrip()
            self._after_bar = True
        text = text.replace(CURSOR_UP, "")
        if text.strip() or (whole and not self._after_bar):
            self._after_bar = False
            self._on_line(text)

    def _show(self, bar: Bar, text: str) -> None:
        self._on_bar(bar)
        ends = bar.complete and not (self._logged and self._logged.complete)
        if ends or time.monotonic() >= self._next_bar_log:
            self._next_bar_log = time.monotonic() + _BAR_LOG_SECONDS
            self._on_line(text)
        self._logged = bar


def follow(descriptor: int, lines: Lines) -> threading.Thread:
    """Read a pipe to its end, in the background."""

    def read() -> None:
        while True:
            if not select.select([descriptor], [], [], _QUIET_SECONDS)[0]:
                lines.pause()
            if not (data := os.read(descriptor, 1 << 16)):
                break
            lines.feed(data)
        lines.flush()
        os.close(descriptor)

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    return thread


class LastWords:
    """What a process's standard error says about why it ended."""

    def __init__(self) -> None:
        self.exceptions: list[str] = []
        self.last_line = ""
        self._in_traceback = False

    def read(self, line: str) -> None:
        line = _RANK_PREFIX.sub("", line)
        if line.startswith("Traceback (most recent call last)"):
            self._in_traceback = True
        elif self._in_traceback and line[:1].strip():
            self._in_traceback = False
            if "ChildFailedError" not in line:  # torchrun's, which says only that a rank failed
                self.exceptions = [*self.exceptions[-15:], line]
        if line.strip():
            self.last_line = line.strip()
