"""Shows jobs as live bars on a terminal, and as a line for each change elsewhere."""

import re
import time
from typing import Any, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_LINE_SECONDS = 10
_COLOURS = {"Running": "cyan", "Succeeded": "green", "Failed": "red", "Suspended": "yellow"}
_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Board:
    """Takes jobs as plain objects, so that it also shows those of another version."""

    def __init__(self, *, stderr: bool = False, with_namespace: bool = False) -> None:
        self._console = Console(stderr=stderr)
        self._with_namespace = with_namespace
        self._statuses: dict[str, dict[str, Any]] = {}
        self._printed: dict[str, tuple[object, str, float]] = {}
        self._live = Live(console=self._console, get_renderable=self.render, transient=True)

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live.is_started:
            self._live.stop()
            self._console.print(self.render())

    def print(self, line: str) -> None:
        if self._live.is_started:
            self._console.print(Text(plain(line)), soft_wrap=True)
        else:
            print(plain(line), file=self._console.file, flush=True)

    def show(self, job: dict[str, Any]) -> None:
        title, status = self._title(job), job.get("status") or {}
        self._statuses = self._statuses | {title: status}  # the display's thread reads it
        if self._live.is_started or not status:
            return
        event = [status.get(name) for name in ("phase", "reason", "restarts")]
        parts = [status.get("phase"), _figures(status), status.get("message")]
        line = f"{title}: " + " | ".join(filter(None, parts))
        last_event, last_line, last_time = self._printed.get(title, (None, "", 0.0))
        is_due = line != last_line and time.monotonic() - last_time > _LINE_SECONDS
        if event != last_event or is_due:
            self._printed[title] = event, line, time.monotonic()
            self.print(line)

    def remove(self, job: dict[str, Any]) -> None:
        title = self._title(job)
        self._statuses = {key: value for key, value in self._statuses.items() if key != title}
        if self._printed.pop(title, None):
            self.print(f"{title}: deleted")

    def render(self) -> RenderableType:
        rows: list[RenderableType] = []
        for title, status in self._statuses.items():
            phase, progress = status.get("phase", "Pending"), status.get("progress", {})
            bar = ProgressBar(progress.get("total") or 1, progress.get("done", 0), width=20)
            row = Table.grid(padding=(0, 1))
            state = Text(phase, _COLOURS.get(phase, ""))
            row.add_row(Text(title, "bold"), state, bar, Text(plain(_figures(status))))
            rows += [row, Text("  " + plain(status.get("message", "")), "dim")]
        return Group(*rows)

    def _title(self, job: dict[str, Any]) -> str:
        metadata = job["metadata"]
        namespace = f"{metadata['namespace']}/" if self._with_namespace else ""
        return f"{job['kind']} {namespace}{metadata['name']}"


def _figures(status: dict[str, Any]) -> str:
    progress, parts = status.get("progress", {}), []
    if progress:
        parts.append("/".join(str(progress[key]) for key in ("done", "total") if key in progress))
    if "rate" in progress:
        parts.append(progress["rate"])
    if "eta" in progress:
        parts.append(f"{progress['eta']} left")
    if "loss" in status.get("metrics", {}):
        parts.append(f"loss {status['metrics']['loss']:.4g}")
    parts += [f"{count} {outcome}" for outcome, count in status.get("samples", {}).items() if count]
    if restarts := status.get("restarts"):
        parts.append(f"{restarts} restart{'s' * (restarts > 1)}")
    return ", ".join(parts)


def plain(text: str) -> str:
    """Messages quote file names and captions, which must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], _COLOUR_CODES.sub("", text))
