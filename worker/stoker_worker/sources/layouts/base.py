"""What every layout gives: items, from which the scan makes samples by one set of rules."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from stoker_api.encode import Source
from stoker_worker.media.request import suffix_of
from stoker_worker.sources.files import Finder, SourceFiles
from stoker_worker.sources.listings import Listings
from stoker_worker.sources.sample import printable
from stoker_worker.sources.selection import Selection
from stoker_worker.sources.tables import lookup
from stoker_worker.storage import Store

FILE_COLUMNS = ("file_name", "file", "path", "video", "image", "video_path", "image_path")
CAPTION_COLUMNS = ("caption", "text", "prompt")


@dataclass
class OpenSource:
    """The source that a layout reads."""

    spec: Source
    store: Store
    files: SourceFiles
    selection: Selection
    listings: Listings
    ignored: Counter[str]  # files that are no samples, by their kind

    def ignore(self, path: str) -> None:
        self.ignored[printable(suffix_of(path)) or "without a suffix"] += 1


class Item(NamedTuple):
    """A file, or a table's row, that may be a sample."""

    files: Finder  # where its media, its caption and its mask are looked for
    path: str | None = None  # None for a row, whose columns name its file
    table: str = ""
    line: int = 0
    values: Mapping[str, str] = {}
    listed: Sequence[str] = ()  # the columns that hold several values, one to a line
    folders: Sequence[str] = ("",)  # where a path in a column starts. The first that has it wins
    repeats: int = 1
    shard: str = ""
    doubt: str = ""  # why a caption that is not found may have been lost


class Damage(NamedTuple):
    """A shard that could not be read to its end."""

    shard: str
    reason: str


class Layout(ABC):
    name: ClassVar[str]  # as in source.layout
    has_rows: ClassVar[bool] = False
    caption_columns: ClassVar[tuple[str, ...]] = CAPTION_COLUMNS

    def __init__(self, context: OpenSource) -> None:
        self.context = context

    @abstractmethod
    def describe(self) -> str:
        """Completes "The source is read as"."""

    @abstractmethod
    def is_present(self) -> bool:
        """Whether reading the source in this way would find anything."""

    @abstractmethod
    def items(self, columns: list[str]) -> Iterator[Item | Damage]: ...

    def has_captions(self) -> bool:
        return any(map(self.has_column, self.caption_columns))

    def has_column(self, column: str) -> bool:
        return False

    def file_columns(self) -> list[str]:
        """Those that may be the media's."""
        return list(filter(self.has_column, FILE_COLUMNS))

    def list_columns(self) -> str:
        """A sentence for a user who has to choose one."""
        return ""


def cells_of(record: Any, columns: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """A parsed row's `Item.values` and `Item.listed`."""
    values, listed = {}, []
    for column in columns:
        value = lookup(record, column)
        entries = map(_as_text, value if isinstance(value, list) else [value])
        texts = [text for text in entries if text.strip()]
        if len(texts) > 1:
            listed.append(column)
            texts = [" ".join(text.strip().splitlines()) for text in texts]
        values[column] = "\n".join(texts)
    return values, listed


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None or value != value else str(value)  # the last is NaN


def name_some(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
    return printable(paths[0]) + more if paths else "none found"
