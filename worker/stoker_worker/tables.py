"""Streams the rows of CSV, TSV, JSON, JSON Lines and Parquet files, as people save them."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import PurePosixPath
from typing import Any, BinaryIO, NamedTuple, TextIO

from stoker_api.protocol import BadInput
from stoker_worker.storage import Store

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 30
_COLUMN_SEARCH_ROWS = 10_000
_MAX_CELL_CHARACTERS = 2**24
_ABSENT: Any = object()
# Numbers stay as they were spelled: an id of 1.10 is not 1.1.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_SPACE = re.compile(r"\s*")
_SPACE_OR_COMMA = re.compile(r"[\s,]*")


class Row(NamedTuple):
    line: int  # where it starts; in Parquet, and in a JSON object, the row's number
    values: dict[str, str]  # under the names that were asked for; "" when empty or null


class _Invalid(Exception):
    """The end of a sentence that starts with the table's name."""


def decode_text(data: bytes) -> str:
    """UTF-8, or what a byte-order mark says. Raises UnicodeDecodeError."""
    return data.decode(json.detect_encoding(data))


def lookup(value: Any, path: str) -> Any:
    """What a dotted name reaches in parsed JSON, matched as columns are, or None."""
    return None if (found := _lookup(value, path)) is _ABSENT else found


def read_table(store: Store, key: str, columns: Sequence[str]) -> Iterator[Row]:
    """These columns of every row that is not blank, as text. Raises BadInput for a bad table.

    Names match whatever their case and spacing. Dots reach into nested values: `translation.en`.
    """
    readers = {".json": _json, ".jsonl": _json_lines, ".ndjson": _json_lines, ".parquet": _parquet}
    readers |= dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], _delimited)
    with _explaining(store.locate(key)), store.open(key) as stream:
        if not (reader := readers.get(PurePosixPath(key).suffix.lower())):
            raise _Invalid(f"is of an unknown kind. Save it as one of {', '.join(readers)}")
        yield from reader(stream, list(dict.fromkeys(columns)))


@contextmanager
def _explaining(location: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise BadInput(
            "InputNotFound",
            f"There is no file at {location}. Correct the path, or mount the volume that holds it.",
        ) from error
    except PermissionError as error:
        message = f"{location} may not be read. Give the workers' user or keys access to it."
        raise BadInput("InputNotReadable", message) from error
    except UnicodeError as error:
        message = f"{location} is not UTF-8 text ({error}). Save it again as UTF-8."
        raise BadInput("TableInvalid", message) from error
    except (_Invalid, RecursionError) as error:
        problem = error if isinstance(error, _Invalid) else "is nested too deeply"
        raise BadInput("TableInvalid", f"{location} {problem}.") from error


@lru_cache(maxsize=4096)
def _loose(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


def _matches(names: Iterable[str], wanted: str) -> list[str]:
    similar = [name for name in names if _loose(name) == _loose(wanted)]
    return [name for name in similar if name == wanted] or similar


def _no_such_column(missing: Iterable[str], present: Iterable[str]) -> _Invalid:
    found = ", ".join(repr(name[:40]) for name in islice(present, 30))
    lacks = " or ".join(map(repr, missing))
    return _Invalid(f"has no column {lacks}. Its columns are: {found}" if found else "is empty")


def _as_text(stream: BinaryIO) -> TextIO:
    encoding = json.detect_encoding(stream.read(4))
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding)


def _delimited(stream: BinaryIO, columns: list[str]) -> Iterator[Row]:
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    text = _as_text(stream)
    above, delimiter, header = _find_header(list(islice(text, _HEADER_SEARCH_LINES)), columns)
    for column in columns:
        if len(_matches(header, column)) > 1:
            raise _Invalid(f"has more than one column {column!r}. Rename the others")
    places = [(column, header.index(_matches(header, column)[0])) for column in columns]
    # Spreadsheets quote TSV as they do CSV. Most other programs leave quotes in it as they are.
    quoted = delimiter != "\t" or _is_well_quoted(text, above)
    for line, cells in _cells(text, above, delimiter, quoted):
        if "".join(cells).strip() in ("", "```"):  # a table pasted from a chat ends with a fence
            continue
        if "".join(cells[len(header) :]).strip():
            raise _Invalid(
                f"has {len(cells)} cells on line {line}, under a header of {len(header)}. "
                f"Put double quotes around a text that holds {delimiter!r}"
            )
        cells += [""] * (len(header) - len(cells))
        if cells != header:  # as where two files were joined
            yield Row(line, {column: cells[place].strip() for column, place in places})


def _find_header(lines: list[str], columns: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names every column, since a title may stand above it."""
    candidates = []
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            cells = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
            names = [name.strip() for name in next(cells, [])]
            found = sum(bool(_matches(names, column)) for column in columns)
            if any(names):
                candidates.append(((found, -number, len(names)), number, delimiter, names))
    _, number, delimiter, names = max(candidates, key=lambda c: c[0], default=(0, 0, "", []))
    if missing := [column for column in columns if not _matches(names, column)]:
        raise _no_such_column(missing, names)
    return number, delimiter or ",", names


def _is_well_quoted(text: TextIO, above: int) -> bool:
    try:
        return all(_cells(text, above, "\t", quoted=True))
    except _Invalid:
        return False


def _cells(
    text: TextIO, above: int, delimiter: str, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    text.seek(0)
    reader = csv.reader(
        islice(text, above, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = above + 1
    try:
        for cells in reader:
            yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise _Invalid(
            f"cannot be read from line {line}: {error}. Close each quoted text, and double the "
            "quotes inside it"
        ) from error


def _json_lines(stream: BinaryIO, columns: list[str]) -> Iterator[Row]:
    lines = _as_text(stream)
    is_array = lines.read(1024).lstrip().startswith("[")
    lines.seek(0)

    def records() -> Iterator[tuple[int, Any]]:
        for line, text in enumerate(lines, 1):
            if text := text.lstrip("\ufeff").strip():
                with _explaining_json(line):
                    record = _JSON.decode(text)
                yield line, record

    yield from _json(stream, columns) if is_array else _select(records(), columns)


def _json(stream: BinaryIO, columns: list[str]) -> Iterator[Row]:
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
    named = [name for column in columns for name in _matches(document, column)]
    if named and all(isinstance(value, list | dict) for value in values):
        cells = [dict(enumerate(each)) if isinstance(each, list) else each for each in values]
        rows = dict.fromkeys(row for column in cells for row in column)
        return (dict(zip(document, (c.get(row) for c in cells), strict=True)) for row in rows)
    lists = [each for each in values if isinstance(each, list) and each and type(each[0]) is dict]
    if len(lists) > 1 and not named:
        raise _Invalid(f"holds several lists of rows ({', '.join(document)}). Keep only one")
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
        raise _Invalid(f"is not valid JSON at {place}: {error.msg}") from error


def _parquet(stream: BinaryIO, columns: list[str]) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(stream)
        names = file.schema_arrow.names
        roots = {c: _matches(names, c) or _matches(names, c.partition(".")[0]) for c in columns}
        if missing := [column for column in columns if not roots[column]]:
            raise _no_such_column(missing, names)
        needed = [name for name in names if any(name in root for root in roots.values())]
        batches = file.iter_batches(8192, columns=needed, use_threads=False)
        records = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
        yield from _select(enumerate(records, 1), columns)
    except pyarrow.ArrowInvalid as error:
        raise _Invalid(f"is not a whole Parquet file: {error}") from error


def _select(records: Iterable[tuple[int, Any]], columns: list[str]) -> Iterator[Row]:
    """Rows may lack keys, so a column is missing only if none of the first rows has it."""
    unseen, held = set(columns), []
    present: dict[str, None] = {}
    for line, record in records:
        if not isinstance(record, dict):
            raise _Invalid(f"has {str(record)[:40]!r} in row {line}, where an object belongs")
        if not record:
            continue
        found = {column: _lookup(record, column) for column in columns}
        held.append(Row(line, {column: _cell(found[column], column, line) for column in columns}))
        if unseen:
            unseen -= {column for column in columns if found[column] is not _ABSENT}
            present |= dict.fromkeys(_paths(record))
        if not unseen:
            yield from held
            held.clear()
        elif len(held) >= _COLUMN_SEARCH_ROWS:
            break
    if unseen:
        raise _no_such_column(sorted(unseen), present)


def _lookup(value: Any, path: str) -> Any:
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        return _ABSENT
    if path in value:
        return value[path]
    if names := _matches(map(str, value), path):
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
        inner = next(iter(value), "") if isinstance(value, dict) else 0
        raise _Invalid(
            f"has several values in column {column!r} of row {line}. "
            f"Name one of them, such as '{column}.{inner}'"
        )
    return value.decode() if isinstance(value, bytes) else str(value)
