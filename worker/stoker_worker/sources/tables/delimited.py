"""CSV and TSV: finds the header, the delimiter, and whether quotes are text."""

import csv
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import islice
from typing import BinaryIO, NamedTuple, TextIO

from stoker_worker.sources.tables.rows import Invalid, NoHeader, TableRow, matches, no_such_column
from stoker_worker.sources.tables.text import MAX_LINE_CHARACTERS, as_text, lines_of

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 30


class _Record(NamedTuple):
    line: int
    cells: list[str]
    lines: list[str]  # as the file has them


class _Sign(Enum):
    """What one record of a TSV, read with quoting, says about how the file was written."""

    NONE = auto()
    QUOTED = auto()  # its quotes are needed, or doubled
    BARE_QUOTE = auto()  # a quote that no spreadsheet would leave as it is
    PLAIN = auto()  # its lines fit the header, and it does not
    WHOLE_ROWS = auto()  # its quotes enclose whole rows, each as wide as the header
    AMBIGUOUS = auto()  # it may be one row, or one for each line


def read_delimited(
    stream: BinaryIO, columns: list[str], header: list[str] | None = None
) -> Iterator[TableRow]:
    """`header` names the columns of a file whose first line is a row."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    text = as_text(stream)
    first_lines = islice(lines_of(text), _HEADER_SEARCH_LINES)
    if header is None:
        above, delimiter, header = _find_header(first_lines, columns)
    elif missing := [column for column in columns if not matches(header, column)]:
        raise no_such_column(missing, header)
    else:
        above, delimiter = 0, _find_delimiter(list(first_lines), len(header))
    for column in columns:
        if len(matches(header, column)) > 1:
            raise Invalid(f"has more than one column {column!r}. Rename the others")
    places = [(column, header.index(matches(header, column)[0])) for column in columns]
    quoted = delimiter != "\t" or _is_quoted_tsv(text, above, len(header))
    for line, cells, _ in _records(text, above, delimiter, quoted):
        if "".join(cells).strip() in ("", "```"):  # a table pasted from a chat ends with a fence
            continue
        if "".join(cells[len(header) :]).strip():
            cure = (
                "Replace the tabs inside a text with spaces"
                if delimiter == "\t"
                else f"Put double quotes around a text that holds {delimiter!r}"
            )
            width = f"under a header of {len(header)}"
            if not above:
                width, cure = f"for {len(header)} columns", f"{cure}, or name every column"
            raise Invalid(f"has {len(cells)} cells on line {line}, {width}. {cure}")
        cells += [""] * (len(header) - len(cells))
        if not above and line == 1 and all(map(_is_name, cells, header)):
            continue  # the file has that very header after all
        if cells != header:  # as where two files were joined
            yield TableRow(line, {column: cells[place].strip() for column, place in places})


def _find_header(lines: Iterable[str], columns: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names every column, since a title may stand above it."""
    candidates = []
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            cells = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
            names = [name.strip() for name in next(cells, [])]
            found = sum(bool(matches(names, column)) for column in columns)
            if any(names):
                candidates.append(((found, -number, len(names)), number, delimiter, names))
    _, number, delimiter, names = max(candidates, key=lambda c: c[0], default=(0, 0, "", []))
    if missing := [column for column in columns if not matches(names, column)]:
        problem = no_such_column(missing, names)
        raise NoHeader(problem) if names and missing == columns else problem
    return number, delimiter or ",", names


def _is_name(cell: str, name: str) -> bool:
    return bool(matches([cell], name))


def _find_delimiter(lines: list[str], width: int) -> str:
    """Without a header: the one that cuts most of the first rows into `width` cells."""
    fitting, is_tabbed = {}, False
    for delimiter in _DELIMITERS:
        reader = csv.reader(
            lines,
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL,
            skipinitialspace=True,
        )
        rows = [cells for cells in reader if "".join(cells).strip()]
        # A row may end with a delimiter.
        fitting[delimiter] = sum(len(row) >= width and not any(row[width:]) for row in rows)
        if delimiter == "\t":
            is_tabbed = 2 * sum(len(row) > 1 for row in rows) >= len(rows)
    # Sentences often hold one comma each, but hardly ever a tab.
    if is_tabbed or (most := max(fitting.values())) == fitting["\t"] > 0:
        return "\t"
    if not most:
        raise Invalid(
            f"has no row of {width} cells in its first lines. Name each of its columns, and part "
            "them with tabs, commas, semicolons or bars"
        )
    best = [delimiter for delimiter, count in fitting.items() if count == most]
    if len(best) > 1:
        raise Invalid(
            f"is ambiguous: its columns may be parted by {' or by '.join(map(repr, best))}. "
            "Add a header row, or part them with tabs"
        )
    return best[0]


def _is_quoted_tsv(text: TextIO, above: int, width: int) -> bool:
    """Spreadsheets quote TSV as they do CSV. Most other programs leave quotes in it as they are.

    A quotation that opens in one cell and closes in a later one reads well both ways. Then the
    other rows must tell.
    """
    first_lines: dict[_Sign, int] = {}
    try:
        for record in _records(text, above, "\t", quoted=True):
            first_lines.setdefault(_sign_of(record, width), record.line)
    except Invalid:
        return False
    merging = (_Sign.PLAIN, _Sign.WHOLE_ROWS, _Sign.AMBIGUOUS)
    doubtful = [line for sign, line in first_lines.items() if sign in merging]
    if not doubtful:
        return True
    header = next(islice(lines_of(text), above - 1, None)) if above else ""
    is_quoted = _Sign.QUOTED in first_lines or header.startswith('"')
    is_plain = _Sign.PLAIN in first_lines or _Sign.BARE_QUOTE in first_lines
    if is_quoted != is_plain:
        return is_quoted
    if not is_quoted and _Sign.AMBIGUOUS not in first_lines:
        return False
    raise Invalid(
        f"is ambiguous from line {min(doubtful)}: the double quotes there are either text in "
        "separate cells, or enclose one cell that holds tabs. Save the table as CSV or JSON Lines, "
        "where a quote has one meaning"
    )


def _sign_of(record: _Record, width: int) -> _Sign:
    if not any('"' in line for line in record.lines):
        return _Sign.NONE
    plain = [line.rstrip("\n").split("\t") for line in record.lines if line.strip()]
    if len(record.cells) != width and all(len(cells) == width for cells in plain):
        return _Sign.PLAIN
    could_be_rows = all(len(cells) <= width for cells in plain) and all(
        len(cells) > 1 for cells in (plain[0], plain[-1])
    )
    holds_tab = any("\t" in cell for cell in record.cells)
    if holds_tab and could_be_rows:
        are_full = all(len(cells) == width and all(cells) for cells in plain)
        return _Sign.WHOLE_ROWS if are_full and len(plain) > 2 else _Sign.AMBIGUOUS
    as_written = {cell.lstrip(" ") for cells in plain for cell in cells}
    with_quotes = [cell for cell in record.cells if '"' in cell]
    if any(cell in as_written for cell in with_quotes):
        return _Sign.BARE_QUOTE
    # A cell that is only wrapped in quotes may as well be speech.
    return _Sign.QUOTED if with_quotes or holds_tab or len(record.lines) > 1 else _Sign.NONE


def _records(text: TextIO, above: int, delimiter: str, quoted: bool) -> Iterator[_Record]:
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for each in islice(lines_of(text), above, None):
            taken.append(each)
            yield each

    reader = csv.reader(
        remembered(),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = above + 1
    try:
        for cells in reader:
            yield _Record(line, cells, taken)
            line, taken = line + len(taken), []
    except csv.Error as error:
        raise Invalid(
            f"cannot be read from line {line}: {error}. Close each quoted text, and double the "
            "quotes inside it"
        ) from error
