"""Parquet files whose rows hold media: as bytes, or as Hugging Face's {bytes, path}.

A media cell is a member named `<column>/<name>`, and a template's {column} is that member's path.
"""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import pyarrow as pa
import pyarrow.parquet as pq

from stoker_api.protocol import BadInput
from stoker_worker.dataset.descriptor import DATA_FOLDER
from stoker_worker.media.location import RangeReader, cell
from stoker_worker.sources.files import size_of
from stoker_worker.sources.layouts.base import CAPTION_COLUMNS, Damage, Item, cells_of, name_some
from stoker_worker.sources.layouts.shards import Members, Sharded, damage_in
from stoker_worker.sources.listings import Listing
from stoker_worker.sources.sample import SourcePath
from stoker_worker.sources.selection import is_media
from stoker_worker.sources.tables.rows import matches
from stoker_worker.sources.templates import Template
from stoker_worker.storage import Store


class Parquet(Sharded):
    name = "parquet"
    suffix = ".parquet"
    has_rows = True

    def describe(self) -> str:
        return f"Parquet files with media bytes ({name_some([s.path for s in self._schemas])})"

    def is_present(self) -> bool:
        return bool(self._schema["media"])

    def has_column(self, column: str) -> bool:
        return bool(_root(self._schema["columns"], column))

    def file_columns(self) -> list[str]:
        spec = self.context.spec
        others = [*(spec.references or ()), spec.mask or ""]
        taken = {_root(self._schema["media"], f) for each in others for f in Template(each).fields}
        return [column for column in self._schema["media"] if column not in taken]

    def list_columns(self) -> str:
        return f"Its columns are: {', '.join(map(repr, self._schema['columns'][:30]))}."

    def items(self, columns: list[str]) -> Iterator[Item | Damage]:
        if absent := [column for column in columns if not self.has_column(column)]:
            message = f"The Parquet files have no column {absent[0]!r}. {self.list_columns()}"
            raise BadInput("TableInvalid", message)
        self.count_other_files()
        self.context.ignored.update([self.suffix] * (len(self.candidates) - len(self._schemas)))
        read = partial(list_parquet, self.context.store, columns=columns)
        for shard, listing in self.context.listings.of(self._schemas, read, "rows", *columns):
            members = Members(shard, listing, self.context.files)
            for line, (values, listed) in enumerate(listing["rows"], 1):
                yield Item(members, None, shard.path, line, values, listed, shard=shard.path)
            yield from damage_in(shard, listing)

    @cached_property
    def _schemas(self) -> dict[SourcePath, Listing]:
        """Of the files that hold media, or are too damaged to tell. Latents are no media."""
        shards = [each for each in self.candidates if f"{DATA_FOLDER}/" not in each.path]
        read = partial(_read, self.context.store, describe=_describe_schema)
        schemas = self.context.listings.of(shards, read, "schema")
        return {shard: each for shard, each in schemas if each["damage"] or each["media"]}

    @cached_property
    def _schema(self) -> Listing:
        whole = (schema for schema in self._schemas.values() if not schema["damage"])
        return next(whole, {"columns": [], "media": []})


def list_parquet(source: Store, shard: SourcePath, columns: Sequence[str] = ()) -> Listing:
    """It reads the columns that are asked for and the media's names, but none of its bytes."""
    return _read(source, shard, partial(_describe_rows, shard.path, columns))


def _read(
    source: Store, shard: SourcePath, describe: Callable[[pq.ParquetFile], Listing]
) -> Listing:
    stream = RangeReader(source, shard.path, 0, size_of(shard))
    try:
        return {"damage": ""} | describe(pq.ParquetFile(stream, pre_buffer=False))
    except (pa.ArrowException, OSError, ValueError) as error:
        if stream.storage_failed:
            raise
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return {"damage": f"cannot be read as Parquet ({cause})", "members": {}, "rows": []}


def _describe_schema(file: pq.ParquetFile) -> Listing:
    schema = file.schema_arrow
    media = [
        field.name
        for field in schema
        if _holds_bytes(field.type) and field.name.lower() not in CAPTION_COLUMNS
    ]
    return {"columns": schema.names, "media": media}


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" and _holds_bytes(field.type) for field in kind)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _describe_rows(shard: str, columns: Sequence[str], file: pq.ParquetFile) -> Listing:
    schema = _describe_schema(file)
    groups = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    spots = [(group, row) for group, count in enumerate(groups) for row in range(count)]
    names = {column: _member_names(file, column, len(spots)) for column in schema["media"]}
    places = {
        name: cell(*spot, column)
        for column in names
        for name, spot in zip(names[column], spots, strict=True)
    }
    roots = {column: _root(schema["columns"], column) for column in columns}
    if absent := [column for column, root in roots.items() if not root]:
        raise ValueError(f"unlike the first, it has no column {absent[0]!r}")
    texts = [column for column in columns if roots[column] not in names]
    needed = list(dict.fromkeys(roots[column] for column in texts))
    records = file.read(needed, use_threads=False).to_pylist() if needed else [{}] * len(spots)
    rows = [cells_of(record, texts) for record in records]
    for column in set(columns) - set(texts):
        present = _present(file, roots[column], len(spots))
        for (values, _), name, is_there in zip(rows, names[roots[column]], present, strict=True):
            values[column] = f"{shard}/{name}" if is_there else ""
    return {"members": places, "rows": rows}


def _member_names(file: pq.ParquetFile, column: str, count: int) -> list[str]:
    """The files' own names, which outlast a change of order. Failing that, the rows' numbers."""
    paths = [str((each or {}).get("path") or "") for each in _paths(file, column) or ()]
    names = [posixpath.basename(path.replace("\\", "/")).strip() for path in paths]
    named = [name for name in names if name]
    is_usable = all(is_media(name) and not name.startswith(".") for name in named)
    if not named or not is_usable or len(set(named)) < len(named):
        names = [""] * count
    folder = "".join(each if each.isalnum() or each in "-_" else "_" for each in column)
    return [f"{folder}/{name or number}" for number, name in enumerate(names)]


def _present(file: pq.ParquetFile, column: str, count: int) -> list[bool]:
    """False for a cell that is null, as far as that shows without reading the bytes."""
    paths = _paths(file, column)
    return [True] * count if paths is None else [each is not None for each in paths]


def _paths(file: pq.ParquetFile, column: str) -> list[dict[str, str] | None] | None:
    kind = file.schema_arrow.field(column).type
    if not pa.types.is_struct(kind) or kind.get_field_index("path") < 0:
        return None
    return file.read([f"{column}.path"], use_threads=False).column(0).to_pylist()


def _root(names: list[str], column: str) -> str:
    """The file's own name for a column, or for the one that `a.b` reaches into."""
    return next(iter(matches(names, column) or matches(names, column.partition(".")[0])), "")
