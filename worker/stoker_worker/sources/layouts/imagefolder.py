"""Hugging Face's imagefolder and videofolder: a metadata file in each split's folder."""

import posixpath
from collections.abc import Iterator

from stoker_api.protocol import BadInput
from stoker_worker.sources.layouts.base import FILE_COLUMNS, Item, name_some
from stoker_worker.sources.layouts.table import Table

_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


class ImageFolder(Table):
    name = "imagefolder"

    def describe(self) -> str:
        return f"an imagefolder or videofolder ({name_some(self.tables)})"

    def find_tables(self) -> list[str]:
        """Without those that name no files, unless the manifest says which column does."""
        spec = self.context.spec
        return [
            path
            for path in self.context.files.with_content(_NAMES)
            if posixpath.basename(path).lower() in _NAMES
            and not self.context.selection.excludes(path)
            and (spec.file or spec.streams or any(self._has_column(path, c) for c in FILE_COLUMNS))
        ]

    def file_columns(self) -> list[str]:
        return ["file_name"] if self.has_column("file_name") else super().file_columns()

    def folders(self, own: str) -> list[str]:
        return [own]

    def items(self, columns: list[str]) -> Iterator[Item]:
        first: dict[str, str] = {}
        for table in self.tables:
            if (other := first.setdefault(posixpath.dirname(table), table)) != table:
                raise BadInput(
                    "SourceAmbiguous",
                    f"{other} and {table} both describe one folder. Name one in source.metadata, "
                    "or leave the other out with source.exclude.",
                )
        return super().items(columns)
