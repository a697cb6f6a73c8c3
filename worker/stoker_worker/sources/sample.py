"""One unit of work, as the plan hands it to a worker."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from stoker_worker.dataset.index import Record
from stoker_worker.media.location import locate
from stoker_worker.media.pool import DecoderDied
from stoker_worker.media.request import Skipped, Unusable
from stoker_worker.storage import Store

T = TypeVar("T")


class SourcePath(NamedTuple):
    path: str  # under the source, unless a table names a file elsewhere
    version: str  # its size, and its mtime or ETag; for a shard's member, the shard's and its place

    def location(self, source: Store) -> str:
        """Where a decoder finds its bytes."""
        return locate(source, self.path, self.version)


class Earlier(NamedTuple):
    """A sample's last result, some of whose tensors may still be good."""

    record: str  # an encoded Record, which takes a tenth of the memory
    files: dict[str, str]  # where each stream's rows are now


class Sample(NamedTuple):
    id: str
    stamp: str
    files: list[SourcePath]  # one for each stream
    caption: str = ""  # without its prefix
    caption_file: str = ""  # if set, the worker reads the caption from it
    references: tuple[SourcePath, ...] = ()
    mask: SourcePath | None = None
    repeats: int = 1  # in each epoch, as its layout asks
    per_line: bool = False  # its layout lists several captions, which are the lines of `caption`
    earlier: Earlier | None = None
    suspect: bool = False  # its worker died while holding it
    caption_version: str = ""  # of `caption_file`

    @classmethod
    def from_json(cls, values: list[Any]) -> "Sample":
        sample = cls(*values)
        files = [SourcePath(*file) for file in sample.files]
        references = tuple(SourcePath(*file) for file in sample.references)
        earlier = sample.earlier and Earlier(*sample.earlier)
        mask = sample.mask and SourcePath(*sample.mask)
        return sample._replace(files=files, references=references, mask=mask, earlier=earlier)


class Excluded(Exception):
    """A sample gives no rows, and goes into the report."""

    def __init__(self, outcome: Literal["skipped", "failed"], file: str, reason: str) -> None:
        super().__init__(reason)
        self.outcome, self.file, self.reason = outcome, file, reason

    def record(self, sample_id: str, stamp: str, job_uid: str) -> Record:
        file, reason = printable(self.file), printable(self.reason)
        return Record(
            id=sample_id, stamp=stamp, job=job_uid, outcome=self.outcome, file=file, reason=reason
        )


def ask_decoder(file: SourcePath, question: Callable[[], T]) -> T:
    """A decoder that dies gets a second try, since the file may not have been the cause."""
    try:
        try:
            return question()
        except DecoderDied:
            return question()
    except Unusable as error:
        outcome = "skipped" if isinstance(error, Skipped) else "failed"
        raise Excluded(outcome, file.path, str(error)) from None  # type: ignore[arg-type]


def printable(text: str) -> str:
    """A file's name need not be UTF-8, but Parquet's and JSON's strings must."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
