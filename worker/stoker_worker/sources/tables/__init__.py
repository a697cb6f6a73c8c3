"""Streams the rows of CSV, TSV, JSON, JSON Lines and Parquet files, as people save them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath

from stoker_api.protocol import BadInput
from stoker_worker.sources.tables.delimited import read_delimited
from stoker_worker.sources.tables.records import lookup, read_json, read_json_lines, read_parquet
from stoker_worker.sources.tables.rows import Invalid, TableRow
from stoker_worker.sources.tables.text import decode_text
from stoker_worker.storage import Store

__all__ = ["TableRow", "decode_text", "lookup", "read_table"]

_READERS = {
    ".json": read_json,
    **dict.fromkeys([".jsonl", ".ndjson"], read_json_lines),
    ".parquet": read_parquet,
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], read_delimited),
}


def read_table(store: Store, key: str, columns: Sequence[str]) -> Iterator[TableRow]:
    """These columns of every row that is not blank, as text. Raises BadInput for a bad table.

    Names match whatever their case and spacing. Dots reach into nested values: `translation.en`.
    """
    with _explaining(store.locate(key)), store.open(key) as stream:
        if not (reader := _READERS.get(PurePosixPath(key).suffix.lower())):
            raise Invalid(f"is of an unknown kind. Save it as one of {', '.join(_READERS)}")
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
    except (Invalid, RecursionError) as error:
        problem = error if isinstance(error, Invalid) else "is nested too deeply"
        raise BadInput("TableInvalid", f"{location} {problem}.") from error
