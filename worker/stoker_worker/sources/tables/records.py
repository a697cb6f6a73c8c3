"""JSON, JSON Lines and Parquet, whose rows are objects that may nest."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO

from stoker_worker.sources.tables.rows import Invalid, TableRow, matches, no_such_column
from stoker_worker.sources.tables.text import as_text, decode_text, lines_of

_COLUMN_SEARCH_ROWS = 10_000
_BYTES_CURE = "Name a column of UTF-8 text. Save any media as files, and list their paths"
_ABSENT: Any = object()
# Numbers stay as they were spelled: an id of 1.10 is not 1.1.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_SPACE = re.compile(r"\s*")
_SPACE_OR_COMMA = re.compile(r"[\s,]*")


def lookup(value: Any, path: str) -> Any:
    """What a dotted name reaches in parsed JSON, matched as columns are, or None."""
    return None if (found := _lookup(value, path)) is _ABSENT else found


def read_json_lines(stream: BinaryIO, columns: list[str]) -> Iterator[TableRow]:
    file = as_text(stream)
    is_array = file.read(1024).lstrip().startswith("[")
    file.seek(0)

    def records() -> Iterator[tuple[int, Any]]:
        for line, text in enumerate(lines_of(file), 1):
            if text := text.lstrip("\ufeff").strip():
                with _explaining_json(line):
                    record = _JSON.decode(text)
                yield line, record

    yield from read_json(stream, columns) if is_array else _select(records(), columns)


def read_json(stream: BinaryIO, columns: list[str]) -> Iterator[TableRow]:
    text = decode_text(stream.read())
    if text.lstrip().startswith("["):
        return _select(_json_values(text, text.index("[") + 1, in_array=True), columns)
    first = list(islice(_json_values(text, 0), 2))
    if len(first) == 1 and isinstance(first[0][1], dict):
        return _select(enumerate(_records_in(first[0][1], columns), 1), columns)
    return _select(_json_values(text, 0), columns)  # JSON Lines, under the name .json


def _json_values(text: str, start: int, in_array: bool = False) -> Iterator[tuple[int, Any]]:
    """One at a time, since a large array takes several times its size once parsed."""
    between: Any = _SPACE_OR_COMMA if in_array else _SPACE
    line, counted = 1, 0
    while (start := between.match(text, start).end()) < len(text) or in_array:
        if in_array and text.startswith("]", start) and not text[start + 1 :].strip():
            return
        line, counted = line + text.count("\n", counted, start), start
        with _explaining_json():
            value, start = _JSON.raw_decode(text, start)
        yield line, value


def _records_in(document: dict[str, Any], columns: list[str]) -> Iterable[Any]:
    """The rows of {"data": [rows]}, {id: row}, or pandas' {column: values}."""
    values = list(document.values())
    named = [name for column in columns for name in matches(document, column)]
    if named and all(isinstance(value, list | dict) for value in values):
        cells = [dict(enumerate(each)) if isinstance(each, list) else each for each in values]
        rows = dict.fromkeys(row for column in cells for row in column)
        return (dict(zip(document, (c.get(row) for c in cells), strict=True)) for row in rows)
    lists = [each for each in values if isinstance(each, list) and each and type(each[0]) is dict]
    if len(lists) > 1 and not named:
        raise Invalid(f"holds several lists of rows ({', '.join(document)}). Keep only one")
    if lists and not named:
        return lists[0]
    is_one_row = any(_lookup(document, column) is not _ABSENT for column in columns)
    return values if not is_one_row and all(type(v) is dict for v in values) else [document]


@contextmanager
def _explaining_json(line: int | None = None) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        place = f"line {line or error.lineno}, column {error.colno}"
        raise Invalid(f"is not valid JSON at {place}: {error.msg}") from error


def read_parquet(stream: BinaryIO, columns: list[str]) -> Iterator[TableRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(stream)
        names = file.schema_arrow.names
        roots = {c: matches(names, c) or matches(names, c.partition(".")[0]) for c in columns}
        if missing := [column for column in columns if not roots[column]]:
            raise no_such_column(missing, names)
        needed = [name for name in names if any(name in root for root in roots.values())]
        batches = file.iter_batches(8192, columns=needed, use_threads=False)
        records = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
        yield from _select(enumerate(records, 1), columns)
    except pyarrow.ArrowInvalid as error:
        raise Invalid(f"is not a whole Parquet file: {error}") from error
    except UnicodeDecodeError as error:  # in a column that is declared as text
        raise Invalid(f"has bytes where text belongs. {_BYTES_CURE}") from error


def _select(records: Iterable[tuple[int, Any]], columns: list[str]) -> Iterator[TableRow]:
    """Rows may lack keys, so a column is missing only if none of the first rows has it."""
    unseen, held = set(columns), []
    present: dict[str, None] = {}
    for line, record in records:
        if not isinstance(record, dict):
            raise Invalid(f"has {str(record)[:40]!r} in row {line}, where an object belongs")
        if not record:
            continue
        found = {column: _lookup(record, column) for column in columns}
        held.append(
            TableRow(line, {column: _cell(found[column], column, line) for column in columns})
        )
        if unseen:
            unseen -= {column for column in columns if found[column] is not _ABSENT}
            present |= dict.fromkeys(_paths(record))
        if not unseen:
            yield from held
            held.clear()
        elif len(held) >= _COLUMN_SEARCH_ROWS:
            break
    if unseen:
        raise no_such_column(sorted(unseen), present)


def _lookup(value: Any, path: str) -> Any:
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        return _ABSENT
    if path in value:
        return value[path]
    if names := matches(map(str, value), path):
        return value.get(names[0])
    head, _, rest = path.partition(".")
    return _lookup(_lookup(value, head), rest) if rest else _ABSENT


def _paths(record: dict[str, Any]) -> Iterator[str]:
    for name, value in record.items():
        yield from (f"{name}.{path}" for path in _paths(value)) if type(value) is dict else [name]


def _cell(value: Any, column: str, line: int) -> str:
    if isinstance(value, str):
        return value
    if value is None or value is _ABSENT or value != value:  # the last is NaN, pandas' empty cell
        return ""
    if isinstance(value, list | dict):
        if not value:
            return ""
        inner = value if isinstance(value, dict) else {0: value[0]}
        example = min(inner, key=lambda name: not isinstance(inner[name], str))
        raise Invalid(
            f"has several values in column {column!r} of row {line}. "
            f"Name one of them, such as '{column}.{example}'"
        )
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError as error:
        place = f"column {column!r} of row {line}"
        raise Invalid(f"has bytes that are not text in {place}. {_BYTES_CURE}") from error
