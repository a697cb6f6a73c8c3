"""The samples of a source in any layout, as far as a listing shows them. No media is opened."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from stoker_api.encode import Source
from stoker_api.protocol import BadInput
from stoker_worker.dataset.descriptor import read_descriptor
from stoker_worker.dataset.index import Record, key_of
from stoker_worker.dataset.overview import describe_ignored
from stoker_worker.media import request as media
from stoker_worker.sources.captions import without_caption
from stoker_worker.sources.files import SourceFiles, is_empty
from stoker_worker.sources.layouts.base import Damage, Item, Layout, OpenSource
from stoker_worker.sources.layouts.detect import detect
from stoker_worker.sources.layouts.folder import Folder
from stoker_worker.sources.layouts.table import Table
from stoker_worker.sources.listings import Listings
from stoker_worker.sources.sample import Excluded, Sample, SourcePath, printable
from stoker_worker.sources.selection import (
    Selection,
    is_media,
    mask_beside,
    sidecar_suffixes,
    sidecars_of,
)
from stoker_worker.sources.templates import FILE_FIELDS, Template, file_fields
from stoker_worker.storage import Store, open_store

MISSING = "the file does not exist"
_REPEATS_NAMED = 8  # a job's status has little room

Values = Mapping[str, str]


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


@dataclass
class SourceFindings:
    """What a scan learns besides the samples."""

    layout: str = ""
    description: str = ""
    ignored: Counter[str] = field(default_factory=Counter)  # files that are no samples, by kind
    repeats: Counter[int] = field(default_factory=Counter)  # samples, by their repeats
    masks: int = 0

    def sentences(self, spec: Source) -> list[str]:
        sentences = [f"The source is read as {self.description}."]
        if self.repeats.keys() - {1}:
            counts = (
                f"{times} for {n:,} sample{'s' * (n > 1)}"
                for times, n in self.repeats.most_common(_REPEATS_NAMED)
            )
            sentences.append(f"Repeats in an epoch: {', '.join(counts)}.")
        if self.masks or spec.mask:
            sentences.append(f"Samples with a mask: {self.masks:,} of {self.repeats.total():,}.")
        return sentences

    def is_worth_a_note(self, spec: Source) -> bool:
        """Not for a plain folder, or for the table that the manifest names."""
        return self.layout not in (Folder.name, Table.name) or bool(self.masks or spec.mask)


def scan(
    reading: Reading,
    output: Store,
    job_uid: str,
    findings: SourceFindings,
    *,
    may_write: bool = False,
    beat: Callable[[], None] = lambda: None,
) -> Iterator[Sample | Record]:
    """Each sample, or the record of why it is left out. The output's owner `may_write` to it."""
    spec, source = reading.source, open_source(reading.source)
    listings, descriptor = Listings(source, output, may_write, beat), read_descriptor(output)
    earlier = None
    if descriptor and descriptor.samples.encoded:
        earlier = descriptor.recipe.get("layout", Folder.name)
    with _explaining(source):
        files = SourceFiles(source, output)
        context = OpenSource(spec, source, files, Selection(spec), listings, findings.ignored)
        layout = detect(context, earlier)
        findings.layout, findings.description = layout.name, layout.describe()
        for found in _Scan(reading, layout).samples(job_uid):
            if isinstance(found, Sample):
                findings.repeats[found.repeats] += 1
                findings.masks += found.mask is not None
            yield found
    listings.prune()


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
    def __init__(self, reading: Reading, layout: Layout) -> None:
        self._reading, self._layout, self._context = reading, layout, layout.context
        self._spec = spec = reading.source
        caption = spec.caption
        if spec.streams:
            self._paths = [Template(spec.streams[stream]) for stream in reading.streams]
        else:
            self._paths = [Template(spec.file or self._default_file())]
        self._references = [Template(each) for each in spec.references or []]
        self._id = Template(spec.id) if spec.id else None
        self._mask = Template(spec.mask) if spec.mask else None
        self._caption_file = Template(caption.file) if caption.file else None
        self._caption_column = caption.column
        chosen = caption.column or caption.file or caption.key or caption.file_name
        if not chosen and caption.text is None:
            found = list(filter(layout.has_column, layout.caption_columns))
            self._caption_column = self._only_column(found, "caption.column")
        self._caption_suffixes: tuple[str, ...] = ()
        if caption.text is None and not caption.file_name:
            own = caption.file and (media.suffix_of(caption.file),)
            self._caption_suffixes = own or sidecar_suffixes(caption)
        self._columns = self._named_columns()
        # A table that was found unasked may leave files out, which the user should hear of.
        is_unasked = isinstance(layout, Table) and not spec.metadata
        self._unlisted = set(Folder(self._context).media()) if is_unasked else set()

    def samples(self, job_uid: str) -> Iterator[Sample | Record]:
        seen: dict[str, str | tuple[str, int]] = {}
        for item in self._layout.items(self._columns):
            if isinstance(item, Damage):
                name = printable(item.shard)
                seen[name] = name
                yield Excluded("failed", name, item.reason).record(name, "", job_uid)
                continue
            if (path := self._path_of(item)) is None:
                continue
            values = {**file_fields(path), **item.values}
            sample_id = printable((self._id.fill(values) if self._id else path) or self._row(item))
            origin = item.path or (item.table, item.line)
            if seen.setdefault(sample_id, origin) != origin:
                raise _duplicate(sample_id, seen[sample_id], origin)
            try:
                yield self._sample(sample_id, item, path, values)
            except Excluded as problem:
                yield problem.record(sample_id, "", job_uid)
        ignored = self._context.ignored
        ignored.update(["not in the table"] * len(self._unlisted))
        if not seen:
            where = self._spec.metadata or self._context.store.url
            where += f" ({describe_ignored(ignored)})" if ignored else ""
            raise BadInput(
                "InputEmpty",
                f"No samples were found in {where}, so nothing was changed. Check source.path, "
                "source.include and source.exclude, and that the right volume is mounted.",
            )

    def _path_of(self, item: Item) -> str | None:
        """Of its media file. None if it is no sample."""
        selection, path = self._context.selection, item.path
        if path is None:
            path = self._fill(self._paths[0], item, item.values)
            file = item.files.find(path) if path else None  # for its true spelling
            path = file.path if file else path
            self._unlisted.discard(path)
        elif path.lower().endswith(self._caption_suffixes):
            return None
        if not selection.takes(path, item.shard):
            return None
        if selection.is_mask(path) and not (self._spec.streams and self._layout.has_rows):
            self._context.ignored["masks"] += 1
        elif item.path is None or is_media(path):
            return path
        else:
            self._context.ignore(path)
        return None

    def _row(self, item: Item) -> str:
        return f"line {item.line}" + ("" if self._spec.metadata else f" of {item.table}")

    def _fill(self, template: Template, item: Item, values: Values) -> str:
        """A path under the source. One that comes from a table's column may start elsewhere."""
        written, tidy = template.fill(values), self._context.files.tidy
        if not any(field in item.values for field in template.fields):
            return tidy(written)
        paths = [tidy(written, folder) for folder in item.folders]
        return next(filter(item.files.find, paths), paths[0]) if written and paths[1:] else paths[0]

    def _sample(self, sample_id: str, item: Item, path: str, values: Values) -> Sample:
        if item.path is None:
            files = [self._media(item, self._fill(each, item, values)) for each in self._paths]
        else:
            files = [self._media(item, path)]  # first, since a bad name must fill no template
            if self._spec.streams:
                files = [self._media(item, self._fill(each, item, values)) for each in self._paths]
        self._unlisted.difference_update(file.path for file in files)
        caption, caption_file = self._caption(item, path, values)
        references = self._references_of(item, path, values)
        mask, per_line = self._mask_of(item, path, values), self._caption_column in item.listed
        facts = [part for file in (*files, *references, caption_file or ()) for part in file]
        # These count only where they are used, so the stamps of other samples do not change.
        facts += ["mask", *mask] if mask else []
        facts += [f"repeats {item.repeats}"] * (item.repeats != 1) + ["per line"] * per_line
        stamp = key_of(self._reading.key, sample_id, caption, *facts)
        caption_path, caption_version = caption_file or ("", "")
        return Sample(
            sample_id,
            stamp,
            files,
            caption,
            caption_path,
            references,
            mask=mask,
            repeats=item.repeats,
            per_line=per_line,
            caption_version=caption_version,
        )

    def _references_of(self, item: Item, path: str, values: Values) -> tuple[SourcePath, ...]:
        given = [each for each in self._references if each.is_given(values)]
        if len(given) < self._reading.least_references:
            raise Excluded("failed", path, "the table names no reference for it")
        references = tuple(self._media(item, self._fill(each, item, values)) for each in given)
        self._unlisted.difference_update(file.path for file in references)
        return references

    def _mask_of(self, item: Item, path: str, values: Values) -> SourcePath | None:
        if not self._mask:
            file = item.files.find_cheaply(mask_beside(path))
        elif self._mask.is_given(values):
            file = item.files.find(self._fill(self._mask, item, values))
        else:
            return None
        if file is None:
            return None
        self._unlisted.discard(file.path)
        return self._media(item, file.path)

    def _media(self, item: Item, path: str) -> SourcePath:
        if not path:
            raise Excluded("failed", "", "the table names no file for it")
        if (file := item.files.find(path)) is None:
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

    def _caption(self, item: Item, path: str, values: Values) -> tuple[str, SourcePath | None]:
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
            names = [self._fill(self._caption_file, item, values)]
        else:
            names = sidecars_of(path, options)
        file = next(filter(None, map(item.files.find, names)), None)
        if file is None and item.doubt:
            raise Excluded("failed", path, item.doubt)
        if file is None or is_empty(file):
            without_caption(options, path, "its file is empty" if file else self._lacking())
            return "", None
        return "", file

    def _lacking(self) -> str:
        """Where a caption was looked for."""
        if self._caption_file:
            return f"no {self._caption_file.text}"
        lacking = f"no {' or '.join(self._caption_suffixes)} file beside it"
        if self._layout.has_rows and not self._spec.caption.key:
            lacking += f", and {self._field('caption.column')} names no column"
        return lacking

    def _named_columns(self) -> list[str]:
        """Except in the media's own path, a column takes precedence over the file's fields."""
        layout = self._layout
        of_media = [field for template in self._paths for field in template.fields]
        templates = (self._id, self._caption_file, self._mask, *self._references)
        others = [f for each in templates if each for f in each.fields]
        if not layout.has_rows:
            if unknown := [field for field in of_media + others if field not in FILE_FIELDS]:
                raise BadInput(
                    "InvalidTemplate",
                    f"A template names {{{unknown[0]}}}, but without source.metadata there are "
                    "only {path}, {dir}, {name} and {stem}.",
                )
            spec = self._spec
            if (spec.streams or spec.references) and not spec.include:
                message = f"With the layout {layout.name}, source.streams and source.references "
                raise BadInput("InvalidTemplate", f"{message}need source.include.")
            if self._caption_column or spec.file:
                message = f"The layout {layout.name} has no columns for source.file or "
                raise BadInput("InvalidTemplate", f"{message}caption.column to name.")
            return []
        others = [field for field in others if field not in FILE_FIELDS or layout.has_column(field)]
        caption = [self._caption_column] if self._caption_column else []
        return list(dict.fromkeys(of_media + others + caption))

    def _default_file(self) -> str:
        if not self._layout.has_rows:
            return "{path}"
        if column := self._only_column(self._layout.file_columns(), "file"):
            return f"{{{column}}}"
        example = 'source.file: "{clip}"'
        message = f"Name the column of media files, as in {example}. {self._layout.list_columns()}"
        raise BadInput("TableInvalid", message)

    def _only_column(self, found: list[str], field: str) -> str | None:
        if len(found) > 1:
            raise BadInput(
                "TableInvalid",
                f"{self._spec.metadata or self._context.store.url} has the columns "
                f"{' and '.join(found)}. Choose one with {self._field(field)}.",
            )
        return found[0] if found else None

    def _field(self, name: str) -> str:
        """A manifest may name a column only if it says where the columns are."""
        is_told = self._spec.metadata or self._spec.layout
        return f"source.{name}" + ("" if is_told else f" (with source.layout: {self._layout.name})")


def _duplicate(
    sample_id: str, first: str | tuple[str, int], second: str | tuple[str, int]
) -> BadInput:
    if isinstance(first, str) or isinstance(second, str):
        where = f"{first!r} and {second!r}"
    elif first[0] == second[0]:
        where = f"lines {first[1]} and {second[1]} of {first[0]}"
    else:
        where = f"line {first[1]} of {first[0]} and line {second[1]} of {second[0]}"
    return BadInput(
        "DuplicateId",
        f"Two samples have the id {sample_id!r}: {where}. "
        "Remove one, or set source.id to a template that tells them apart.",
    )
