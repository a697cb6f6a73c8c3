"""FastVideo's videos2caption.json: a list of {"path": "a.mp4", "cap": ["one", "another"]}."""

import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from stoker_api.protocol import BadInput
from stoker_worker.sources.layouts.base import Item, cells_of, name_some
from stoker_worker.sources.layouts.table import Table
from stoker_worker.sources.tables import decode_text, lookup

_USUAL_NAME = "videos2caption.json"
_OTHER_NAMES_TRIED = 16  # a source may hold a JSON file for each of a million samples
_HEAD_BYTES = 2**16
_STARTS_A_LIST = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*\{")
_KEYS = (re.compile(rb'"path"\s*:'), re.compile(rb'"cap"\s*:'))


class FastVideo(Table):
    name = "fastvideo"
    caption_columns = ("cap",)

    def describe(self) -> str:
        return f"FastVideo's JSON ({name_some(self.tables)})"

    def find_tables(self) -> list[str]:
        files, selection = self.context.files, self.context.selection
        paths = [path for path in files.with_content((".json",)) if not selection.excludes(path)]
        usual = [path for path in paths if posixpath.basename(path) == _USUAL_NAME]
        shallowest = sorted(paths, key=lambda path: path.count("/"))[:_OTHER_NAMES_TRIED]
        return list(filter(self.looks_right, usual or shallowest))

    def looks_right(self, table: str) -> bool:
        store, key = self.locate(table)
        with suppress(FileNotFoundError, IsADirectoryError, PermissionError), store.open(key) as f:
            head = f.read(_HEAD_BYTES)
            # Under the usual name even a broken one counts, so that its fault is named.
            is_meant = posixpath.basename(table) == _USUAL_NAME or bool(_STARTS_A_LIST.match(head))
            return is_meant and all(each.search(head) for each in _KEYS)
        return False

    def has_column(self, column: str) -> bool:
        return any(lookup(record, column) is not None for record in self._first_table)

    def file_columns(self) -> list[str]:
        return ["path"]

    def folders(self, own: str) -> list[str]:
        named = [""] if self.context.spec.metadata else []
        return list(dict.fromkeys([*named, own, posixpath.join(own, "videos")]))

    def items(self, columns: list[str]) -> Iterator[Item]:
        if absent := [column for column in columns if not self.has_column(column)]:
            raise BadInput("TableInvalid", f"{self.tables[0]} has no column {absent[0]!r}.")
        for table in self.tables:
            folders = self.folders(self.context.files.tidy(posixpath.dirname(table)))
            records = self._first_table if table == self.tables[0] else self._read(table)
            for number, record in enumerate(records, 1):
                values, listed = cells_of(record, columns)
                yield Item(self.context.files, None, table, number, values, listed, folders)

    @cached_property
    def _first_table(self) -> list[Any]:
        return self._read(self.tables[0])

    def _read(self, table: str) -> list[Any]:
        store, key = self.locate(table)
        try:
            records = json.loads(decode_text(store.read(key)), parse_int=str, parse_float=str)
        except (ValueError, RecursionError) as error:
            raise BadInput("TableInvalid", f"{table} is not valid JSON: {error}.") from error
        if not isinstance(records, list):
            raise BadInput("TableInvalid", f"{table} is no list of objects with path and cap.")
        return records
