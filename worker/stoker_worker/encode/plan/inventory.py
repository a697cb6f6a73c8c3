"""What an output holds already: the published dataset, what stopped runs have committed, and
which of its files are not Stoker's."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any

from stoker_api.encode import Source
from stoker_api.protocol import BadInput
from stoker_worker.dataset.descriptor import (
    DATA_FOLDER,
    DESCRIPTOR,
    REPORT,
    data_key,
    read_descriptor,
)
from stoker_worker.dataset.index import Part, read_index
from stoker_worker.dataset.parquet import sample_ids
from stoker_worker.encode.ledger import RUNS, staged_key
from stoker_worker.runtime.ownership import commits
from stoker_worker.sources.files import is_same_place
from stoker_worker.storage import STATE_FOLDER, Store, open_store

log = logging.getLogger(__name__)

DATA_FILE = re.compile(
    rf"(?:[^/]+/)?{DATA_FOLDER}/part-(?P<run>[0-9a-f]{{16}})-[0-9a-f]{{16}}\.parquet"
)
_INDEX = re.compile(r"index-[0-9a-f]{16}\.jsonl\.gz")
_COMMITTED_PART = re.compile(rf"{re.escape(RUNS)}/\w+/parts/.+")
_REPORT_FIELDS = {"id", "file", "outcome", "reason"}


class Inventory:
    """One listing of the output.

    A file is Stoker's if a commit, the descriptor or an index names it. Any of these may have been
    deleted, so each is enough. Commits name Parquet files by the random id of their run.
    """

    def __init__(self, output: Store) -> None:
        self.output = output
        self.sizes = {entry.key: entry.size for entry in output.list()}
        self._descriptor = read_descriptor(output)
        self._commits = list(commits(output))

    @cached_property
    def side_files(self) -> set[str]:
        """Stoker's own indexes and empty captions."""
        named = {*self._indexes, *(key for each in self._commits for key in each.get("files", ()))}
        if self._descriptor:
            named.add(self._descriptor.empty_caption)
        return named & self.sizes.keys()

    def record_with(self, new_files: Iterable[str]) -> dict[str, Any]:
        """A commit which says that these files are Stoker's, as are those that it holds now."""
        keys = {*new_files, *self.side_files, *filter(DATA_FILE.fullmatch, self.sizes)}
        others = [key for key in keys if not DATA_FILE.fullmatch(key)]
        return {"runs": sorted(_runs_of(keys)), "files": sorted(others)}

    def refuse_foreign_files(self, to_write: Iterable[str] = ()) -> None:
        """Those that publishing would replace, and Parquet, which FastVideo would train on."""
        taken = [key for key in to_write if key in self.sizes and key not in self.side_files]
        if REPORT in self.sizes and not (self._indexes and _is_report(self.output.read(REPORT))):
            taken.append(REPORT)
        for key in self.sizes:
            if self._is_of_another_dataset(key):
                raise self._not_empty(key, "belongs to another dataset")
        if taken:
            raise self._not_empty(taken[0], "Stoker did not write, and would replace")

    def refuse_own_table(self, source: Source) -> None:
        table = source.metadata and open_store(source.path).resolve(source.metadata)
        if table and is_same_place(table, self.output.locate(REPORT)):
            raise self._not_empty(REPORT, "is this job's source.metadata, and would be replaced")

    def published_parts(self) -> Iterator[Part]:
        """As last committed. Its owner may have died before it had moved every file."""
        if self._index:
            yield from read_index(self.output, self._index)
        elif self._indexes:
            log.warning("The index %s is gone: its samples will be encoded again", self._indexes[0])

    def unindexed_rows(self) -> Counter[str]:
        """Without an index, the published rows of each sample, as the files themselves say."""
        streams: dict[str, Counter[str]] = {}
        for key in () if self._index else filter(DATA_FILE.fullmatch, self.sizes):
            streams.setdefault(key.partition("/")[0], Counter()).update(
                sample_ids(self.output, key)
            )
        return max(streams.values(), key=Counter.total, default=Counter())

    def staged_parts(self) -> Iterator[Part]:
        def read(key: str) -> Part | None:
            with suppress(FileNotFoundError, ValueError):  # its samples are then encoded again
                return Part.decode(self.output.read(key))
            return None

        keys = sorted(filter(_COMMITTED_PART.fullmatch, self.sizes))
        with ThreadPoolExecutor(16) as pool:
            yield from filter(None, pool.map(read, keys))

    def files_of(self, part: Part) -> dict[str, str]:
        """Where each stream's file is now. One that is missing or cut short is left out."""
        return {
            stream: key
            for stream, file in part.files.items()
            for key in (staged_key(stream, part.name), data_key(stream, part.name))
            if self.sizes.get(key) == file.size
        }

    @cached_property
    def _indexes(self) -> list[str]:
        """Every index that was published here, newest first. Most have been deleted since."""
        named = [record["index"] for record in self._commits if "index" in record]
        if self._descriptor:
            named.append(self._descriptor.index)
        if self.sizes.keys().isdisjoint(named):
            named += filter(self._lists_files_here, filter(_INDEX.fullmatch, self.sizes))
        return named

    @cached_property
    def _index(self) -> str | None:
        return next((key for key in self._indexes if key in self.sizes), None)

    @cached_property
    def _own_runs(self) -> set[str]:
        runs = {run for record in self._commits for run in record.get("runs", ())}
        if self._descriptor:
            runs |= _runs_of(file.path for file in self._descriptor.files)
        for index in self.sizes.keys() & self._indexes:
            if not runs >= _runs_of(self.sizes):  # an index takes seconds to read
                parts = read_index(self.output, index)
                runs |= _runs_of(data_key("", part.name) for part in parts)
        return runs

    def _lists_files_here(self, index: str) -> bool:
        with suppress(BadInput):
            return any(map(self.files_of, read_index(self.output, index)))
        return False

    def _is_of_another_dataset(self, key: str) -> bool:
        if key.endswith(".parquet"):
            match = DATA_FILE.fullmatch(key)
            return not (match and match["run"] in self._own_runs)
        folder, _, inside = key.partition("/")
        is_nested = inside == DESCRIPTOR or inside.startswith(f"{STATE_FOLDER}/")
        return is_nested and any(k.startswith(f"{folder}/{DATA_FOLDER}/") for k in self.sizes)

    def _not_empty(self, key: str, which: str) -> BadInput:
        return BadInput(
            "OutputNotEmpty",
            f"The output holds {self.output.locate(key)}, which {which}. Move it away, or choose "
            "another output.path.",
        )


def _runs_of(keys: Iterable[str]) -> set[str]:
    return {match["run"] for match in map(DATA_FILE.fullmatch, keys) if match}


def _is_report(data: bytes) -> bool:
    try:
        return all(json.loads(line).keys() == _REPORT_FIELDS for line in data.splitlines())
    except (ValueError, AttributeError):
        return False
