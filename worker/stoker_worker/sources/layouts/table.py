"""The table that source.metadata names, with a row for each sample."""

import posixpath
from collections.abc import Iterator
from functools import cache, cached_property

from stoker_api.protocol import BadInput
from stoker_worker.sources.layouts.base import Item, Layout, OpenSource, name_some
from stoker_worker.sources.tables import read_table
from stoker_worker.storage import Store, open_file


class Table(Layout):
    name = "table"
    has_rows = True

    def __init__(self, context: OpenSource) -> None:
        super().__init__(context)
        self._columns_sentence = ""
        self._has_column = cache(self._look_for_column)

    @cached_property
    def tables(self) -> list[str]:
        named = self.context.spec.metadata
        return [named] if named else self.find_tables()

    def find_tables(self) -> list[str]:
        """For a layout that needs no source.metadata."""
        return []

    def describe(self) -> str:
        return f"the table {name_some(self.tables)}"

    def is_present(self) -> bool:
        return bool(self.tables)

    def has_column(self, column: str) -> bool:
        return any(self._has_column(table, column) for table in self.tables[:1])

    def list_columns(self) -> str:
        return self._columns_sentence

    def items(self, columns: list[str]) -> Iterator[Item]:
        for table in self.tables:
            folders = self.folders(self.context.files.tidy(posixpath.dirname(table)))
            for row in read_table(*self.locate(table), columns):
                yield Item(self.context.files, None, table, row.line, row.values, folders=folders)

    def folders(self, own: str) -> list[str]:
        """Where the paths start, of a table that lies in the folder `own`."""
        return list(dict.fromkeys(["", own]))

    def locate(self, table: str) -> tuple[Store, str]:
        return open_file(self.context.store.resolve(table))

    def _look_for_column(self, table: str, column: str) -> bool:
        try:
            next(read_table(*self.locate(table), [column]), None)
        except BadInput as error:
            if "has no column" not in error.message:
                raise
            self._columns_sentence = error.message[error.message.index("Its columns") :]
            return False
        return True
