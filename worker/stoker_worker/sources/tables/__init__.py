"""Streams the rows of CSV, TSV, JSON, JSON Lines and Parquet files, as people save them."""

import gzip
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import BinaryIO, cast

from stoker_api.protocol import BadInput
from stoker_worker.sources.tables.delimited import read_delimited
from stoker_worker.sources.tables.records import lookup, read_json, read_json_lines, read_parquet
from stoker_worker.sources.tables.rows import Invalid, NoHeader, TableRow
from stoker_worker.sources.tables.text import decode_text
from stoker_worker.storage import Store

__all__ = ["HeaderNotFound", "TableRow", "decode_text", "lookup", "read_table"]

_READERS: dict[str, Callable[[BinaryIO, list[str]], Iterator[TableRow]]] = {
    ".json": read_json,
    **dict.fromkeys([".jsonl", ".ndjson"], read_json_lines),
    ".parquet": read_parquet,
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], read_delimited),
}


class HeaderNotFound(BadInput):
    """No line of a CSV or TSV file names any of the columns. The file may have no header."""


def read_table(
    store: Store, key: str, columns: Sequence[str], header: Sequence[str] | None = None
) -> Iterator[TableRow]:
    """These columns of every row that is not blank, as text. Raises BadInput for a bad table.

    Names match whatever their case and spacing. Dots reach into nested values: `translation.en`.
    `header` names the columns of a CSV or TSV file that does not name them itself.
    """
    name, wanted = key.lower(), list(dict.fromkeys(columns))
    with _explaining(store.locate(key)), store.open(key) as file:
        if not (reader := _READERS.get(PurePosixPath(name.removesuffix(".gz")).suffix)):
            kinds = ", ".join(_READERS)
            raise Invalid(f"is of an unknown kind. Save it as one of {kinds}, gzipped or not")
        # By its first bytes, since a browser may unpack a download and leave its name.
        is_gzipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        stream = cast(BinaryIO, gzip.GzipFile(fileobj=file, mode="rb")) if is_gzipped else file
        if header and reader is read_delimited:
            yield from read_delimited(stream, wanted, list(header))
        else:
            yield from reader(stream, wanted)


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
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        message = f"{location} is a damaged or incomplete gzip file ({error}). Copy it again."
        raise BadInput("TableInvalid", message) from error
    except NoHeader as error:
        raise HeaderNotFound("TableInvalid", f"{location} {error}.") from error
    except (Invalid, RecursionError) as error:
        problem = error if isinstance(error, Invalid) else "is nested too deeply"
        raise BadInput("TableInvalid", f"{location} {problem}.") from error
