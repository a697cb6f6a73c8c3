"""Tells the user which pairs were left out or altered: one note for each cause."""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum

from stoker_worker.runtime.process import Process

_LINES_NAMED = 3


class Cause(Enum):
    EMPTY = "Left out for an empty text"
    LONG_SOURCE = "Cut by seq2seq.maxSourceLength"
    LONG_TARGET = "Cut by seq2seq.maxTargetLength"
    UNKNOWN = "Characters that the tokenizer does not know become its unknown token, in"
    LAYOUT = "The tokenizer drops line breaks or tabs (ByT5's keeps them), in"


class Findings:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._found: dict[Cause, list[str]] = defaultdict(list)

    def add(self, cause: Cause, lines: Sequence[int], among: str) -> None:
        """`among` says what the lines were counted in: "20 training sources"."""
        if not lines:
            return
        named = ", ".join(map(str, lines[:_LINES_NAMED])) + ", ..." * (len(lines) > _LINES_NAMED)
        self._found[cause].append(f"{len(lines)} of {among} (line {named})")
        topic = f"pairs {cause.name.lower()}"
        self._process.note(topic, f"{cause.value}: {', '.join(self._found[cause])}.")
