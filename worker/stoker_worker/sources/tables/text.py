"""From a file's bytes to text, and to lines of a bounded length."""

import io
import json
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from stoker_worker.sources.tables.rows import Invalid

MAX_LINE_CHARACTERS = 50_000_000


def decode_text(data: bytes) -> str:
    """UTF-8, or what a byte-order mark says. Raises UnicodeDecodeError."""
    return data.decode(json.detect_encoding(data))


def as_text(stream: BinaryIO) -> TextIO:
    encoding = json.detect_encoding(stream.read(4))
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding)


def lines_of(text: TextIO) -> Iterator[str]:
    """From the start of the file."""
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            size = f"over {MAX_LINE_CHARACTERS:,} characters"
            raise Invalid(f"has {size} on line {number}. Shorten that line, or remove it")
        yield line
