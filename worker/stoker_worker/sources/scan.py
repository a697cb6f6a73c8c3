"""The samples of a folder or a table, as far as a listing shows them. No media is opened."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Protocol

from stoker_api.encode import Caption, Source
from stoker_api.protocol import BadInput
from stoker_worker.dataset.index import Record, key_of
from stoker_worker.dataset.overview import describe_ignored
from stoker_worker.media import request as media
from stoker_worker.sources.captions import without_caption
from stoker_worker.sources.files import SourceFiles, is_empty
from stoker_worker.sources.sample import Excluded, Sample, SourcePath, printable
from stoker_worker.sources.tables import read_table
from stoker_worker.sources.templates import FILE_FIELDS, Template, file_fields
from stoker_worker.storage import Store, open_file, open_store

MISSING = "the file does not exist"

_FILE_COLUMNS = ("file_name", "file", "path", "video", "image", "video_path", "image_path")
_CAPTION_COLUMNS = ("caption", "text", "prompt")
_MEDIA_SUFFIXES = media.IMAGE_SUFFIXES | media.VIDEO_SUFFIXES | media.UNSUPPORTED_SUFFIXES
# OneTrainer keeps a picture's mask and its conditioning image beside it, under these names.
_MASK = re.compile(r"-(mask|cond)label\.\w+$", re.IGNORECASE)

Values = dict[str, str]


class Reading(Protocol):
    """How a job reads its source."""

    source: Source
    streams: list[str]
    takes_video: bool
    least_references: int
    key: str  # changes whenever the same files would give other rows


def open_source(spec: Source) -> Store:
    source = open_store(spec.path)
    with _explaining(source):
        folder = source.local_path()
        if folder is not None and not folder.is_dir():
            raise FileNotFoundError
    return source


def is_mask(path: str) -> bool:
    return _MASK.search(path) is not None


def scan(
    reading: Reading, output: Store, job_uid: str, ignored: Counter[str]
) -> Iterator[Sample | Record]:
    """Each sample, or the record of why it is left out. Other files are counted in `ignored`."""
    source = open_source(reading.source)
    with _explaining(source):
        yield from _Scan(reading, source, output).samples(job_uid, ignored)


@contextmanager
def _explaining(source: Store) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise BadInput(
            "InputNotFound",
            f"There is no folder at {error.filename or source.url}. Correct source.path, or mount "
            "the volume that holds it in workers.volumes.",
        ) from error
    except OSError as error:  # S3's client has been trying for minutes by now
        raise BadInput(
            "InputNotReadable",
            f"The source {source.url} cannot be listed: {error}. Nothing was removed. Check that "
            "it can be reached, and that the workers' user or keys may read all of it.",
        ) from error


class _Scan:
    def __init__(self, reading: Reading, source: Store, output: Store) -> None:
        self._reading, self._source = reading, source
        self._spec = spec = reading.source
        self._files = SourceFiles(source, output)
        self._lacks = ""  # the table's own list of its columns
        self._has_column = cache(self._look_for_column)
        self._include, self._exclude = _matcher(spec.include or ["*"]), _matcher(spec.exclude or [])
        caption = spec.caption
        if spec.streams:
            self._paths = [Template(spec.streams[stream]) for stream in reading.streams]
        else:
            self._paths = [Template(spec.file or self._default_file())]
        self._references = [Template(each) for each in spec.references or []]
        self._id = Template(spec.id) if spec.id else None
        self._caption_file = Template(caption.file) if caption.file else None
        self._caption_column = caption.column
        chosen = caption.column or caption.file or caption.key or caption.file_name
        if not chosen and caption.text is None:
            self._caption_column = self._only_column(_CAPTION_COLUMNS, "caption.column")
        self._columns = self._named_columns()

    def samples(self, job_uid: str, ignored: Counter[str]) -> Iterator[Sample | Record]:
        seen: dict[str, int | str] = {}
        for origin, path, values in self._rows() if self._spec.metadata else self._listed():
            if not self._include(path) or self._exclude(path):
                continue
            if kind := self._ignored_kind(path):
                ignored[kind] += 1
                continue
            values = file_fields(path) | values
            sample_id = printable((self._id.fill(values) if self._id else path) or f"line {origin}")
            if seen.setdefault(sample_id, origin) != origin:
                raise self._duplicate(sample_id, seen[sample_id], origin)
            try:
                yield self._sample(sample_id, path, values)
            except Excluded as problem:
                yield problem.record(sample_id, "", job_uid)
        if not seen:
            where = self._spec.metadata or self._source.url
            where += f" ({describe_ignored(ignored)})" if ignored else ""
            raise BadInput(
                "InputEmpty",
                f"No samples were found in {where}, so nothing was changed. Check source.path, "
                "source.include and source.exclude, and that the right volume is mounted.",
            )

    def _listed(self) -> Iterator[tuple[int | str, str, Values]]:
        caption = self._spec.caption
        caption_suffix = None
        if caption.text is None and not caption.file_name:
            caption_suffix = media.suffix_of(caption.file) if caption.file else _sidecar(caption)
        for path in self._files.visible():
            if media.suffix_of(path) != caption_suffix:
                yield path, path, {}

    def _ignored_kind(self, path: str) -> str | None:
        """What to count a file as, if it is no sample."""
        if is_mask(path) and not (self._spec.streams and self._spec.metadata):
            return "masks"
        if self._spec.metadata or (suffix := media.suffix_of(path)) in _MEDIA_SUFFIXES:
            return None
        return printable(suffix) or "without a suffix"

    def _rows(self) -> Iterator[tuple[int | str, str, Values]]:
        for row in read_table(*self._table(), self._columns):
            path = self._files.tidy(self._paths[0].fill(row.values))
            file = self._files.find(path) if path else None  # for its true spelling
            yield row.line, file.path if file else path, row.values

    def _sample(self, sample_id: str, path: str, values: Values) -> Sample:
        if self._spec.metadata or self._spec.streams:
            files = [self._media(self._files.tidy(each.fill(values))) for each in self._paths]
        else:
            files = [self._media(path)]
        caption, caption_file = self._caption(path, values)
        references = self._references_of(path, values)
        facts = [part for file in (*files, *references, caption_file or ()) for part in file]
        stamp = key_of(self._reading.key, sample_id, caption, *facts)
        caption_path = caption_file.path if caption_file else ""
        return Sample(sample_id, stamp, files, caption, caption_path, references)

    def _references_of(self, path: str, values: Values) -> tuple[SourcePath, ...]:
        given = [each for each in self._references if all(values[f].strip() for f in each.fields)]
        if len(given) < self._reading.least_references:
            raise Excluded("failed", path, "the table names no reference for it")
        return tuple(self._media(self._files.tidy(each.fill(values))) for each in given)

    def _media(self, path: str) -> SourcePath:
        if not path:
            raise Excluded("failed", "", "the table names no file for it")
        if (file := self._files.find(path)) is None:
            raise Excluded("failed", path, MISSING)
        suffix = media.suffix_of(path)
        if suffix in media.UNSUPPORTED_SUFFIXES:
            raise Excluded("skipped", file.path, f"{suffix} is not supported: convert it to JPEG")
        if suffix in media.VIDEO_SUFFIXES and not self._reading.takes_video:
            raise Excluded("skipped", file.path, media.NO_VIDEO)
        if is_empty(file):
            reason = "the file is empty, a broken link or a pipe, or its S3 key cannot be asked for"
            raise Excluded("failed", file.path, reason)
        return file

    def _caption(self, path: str, values: Values) -> tuple[str, SourcePath | None]:
        options = self._spec.caption
        if options.text is not None:
            return options.text, None
        if options.file_name:
            return file_fields(path)["stem"].replace("_", " "), None
        if self._caption_column:
            if not (text := values[self._caption_column].strip()):
                without_caption(options, path, f"its {self._caption_column} cell is blank")
            return text, None
        if self._caption_file:
            names = [self._files.tidy(self._caption_file.fill(values))]
            kind = self._caption_file.text
        else:
            suffix = _sidecar(options)
            names, kind = (
                [path.rpartition(".")[0] + suffix, path + suffix],
                f"{suffix} file beside it",
            )
        file = next(filter(None, map(self._files.find, names)), None)
        if file is None or is_empty(file):
            without_caption(options, path, "its file is empty" if file else f"no {kind}")
            return "", None
        return "", file

    def _named_columns(self) -> list[str]:
        """Except in the media's own path, a column takes precedence over the file's fields."""
        of_media = [field for template in self._paths for field in template.fields]
        templates = (self._id, self._caption_file, *self._references)
        others = [f for each in templates if each for f in each.fields]
        if not self._spec.metadata:
            if unknown := [field for field in of_media + others if field not in FILE_FIELDS]:
                raise BadInput(
                    "InvalidTemplate",
                    f"A template names {{{unknown[0]}}}, but without source.metadata there are "
                    "only {path}, {dir}, {name} and {stem}.",
                )
            return []
        others = [field for field in others if field not in FILE_FIELDS or self._has_column(field)]
        return of_media + others + ([self._caption_column] if self._caption_column else [])

    def _default_file(self) -> str:
        if not self._spec.metadata:
            return "{path}"
        if column := self._only_column(_FILE_COLUMNS, "file"):
            return f"{{{column}}}"
        raise BadInput(
            "TableInvalid",
            f'Name the column of media files, as in source.file: "{{clip}}". {self._lacks}',
        )

    def _only_column(self, candidates: tuple[str, ...], field: str) -> str | None:
        found = list(filter(self._has_column, candidates)) if self._spec.metadata else []
        if len(found) > 1:
            raise BadInput(
                "TableInvalid",
                f"{self._spec.metadata} has the columns {' and '.join(found)}. Choose one with "
                f"source.{field}.",
            )
        return found[0] if found else None

    def _look_for_column(self, column: str) -> bool:
        try:
            next(read_table(*self._table(), [column]), None)
        except BadInput as error:
            if "has no column" not in error.message:
                raise
            self._lacks = error.message[error.message.index("Its columns") :]
            return False
        return True

    def _table(self) -> tuple[Store, str]:
        return open_file(self._source.resolve(str(self._spec.metadata)))

    def _duplicate(self, sample_id: str, first: int | str, second: int | str) -> BadInput:
        where = f"lines {first} and {second} of {self._spec.metadata}"
        return BadInput(
            "DuplicateId",
            f"Two samples have the id {sample_id!r}: "
            f"{where if self._spec.metadata else f'{first!r} and {second!r}'}. "
            "Remove one, or set source.id to a template that tells them apart.",
        )


def _sidecar(caption: Caption) -> str:
    """The suffix of a caption's file beside its media file."""
    return ".json" if caption.key else ".txt"


def _matcher(patterns: list[str]) -> Callable[[str], object]:
    """`*` also matches `/`, and letter case does not count."""
    translated = (fnmatch.translate(pattern.replace("**/", "*")) for pattern in patterns)
    return re.compile("|".join(translated) or "(?!)", re.IGNORECASE).match
