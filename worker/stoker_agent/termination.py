"""The agent's last report, in a size that the kubelet keeps whole."""

import os
from dataclasses import replace
from pathlib import Path

from stoker_agent.endpoints import encode
from stoker_api.protocol import (
    LONGEST_TERMINATION_BYTES,
    NOTES_CUT,
    TERMINATION_BYTES_ENV,
    TERMINATION_LOG_ENV,
    Report,
    fit_notes,
)


def leave(report: Report) -> None:
    room = int(os.environ.get(TERMINATION_BYTES_ENV, LONGEST_TERMINATION_BYTES))
    Path(os.environ[TERMINATION_LOG_ENV]).write_bytes(encode(_shortened(report, room)))


def _shortened(report: Report, room: int) -> Report:
    """A message that the kubelet cuts is no longer JSON, and then even the outcome is lost."""

    def fits(candidate: Report) -> bool:
        return len(encode(candidate)) <= room

    if fits(report):
        return report
    # Notes get the room that the rest leaves, but there must be enough to say that they were cut.
    rest = replace(report, activity="", notes=(NOTES_CUT,) if report.notes else ())
    if not fits(rest) and rest.figures:
        rest = replace(rest, figures=replace(rest.figures, scores={}))
    while not fits(rest) and rest.failure and len(rest.failure.message) > 40:
        shorter = rest.failure.message[:-20] + "..."
        rest = replace(rest, failure=replace(rest.failure, message=shorter))
    return replace(
        rest, notes=fit_notes(report.notes, lambda some: fits(replace(rest, notes=some)))
    )
