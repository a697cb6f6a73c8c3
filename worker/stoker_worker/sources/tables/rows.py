"""What every kind of table gives, and how its columns are found by name."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import NamedTuple


class TableRow(NamedTuple):
    line: int  # where it starts; in Parquet, and in a JSON object, the row's number
    values: dict[str, str]  # under the names that were asked for; "" when empty or null


class Invalid(Exception):
    """The end of a sentence that starts with the table's name."""


class NoHeader(Invalid):
    """What was taken for the header may be a row."""


@lru_cache(maxsize=4096)
def _loose(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


def matches(names: Iterable[str], wanted: str) -> list[str]:
    similar = [name for name in names if _loose(name) == _loose(wanted)]
    return [name for name in similar if name == wanted] or similar


def no_such_column(missing: Iterable[str], present: Iterable[str]) -> Invalid:
    found = ", ".join(repr(name[:40]) for name in islice(present, 30))
    lacks = " or ".join(map(repr, missing))
    return Invalid(f"has no column {lacks}. Its columns are: {found}" if found else "is empty")
