"""From committed parts to the dataset that readers see.

The commit names the new index, and all that follows can be repeated by the next owner. What
readers see only ever arrives by a move of a file that each new owner takes away, and only files
that were listed before the commit are deleted. So an ousted owner that wakes up does no harm.
Before any file gets a place in the output, a commit records that it is Stoker's.
"""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stoker_worker.dataset.descriptor import DATA_FOLDER, DESCRIPTOR, REPORT, Descriptor, data_key
from stoker_worker.dataset.index import Part, write_index
from stoker_worker.encode.ledger import PLANS, RUNS, SHARDS, plan_key, staged_key
from stoker_worker.encode.plan.inventory import DATA_FILE, Inventory
from stoker_worker.encode.publish.summary import Summary
from stoker_worker.runtime.ownership import Ownership
from stoker_worker.runtime.process import Process

_THREADS = 48  # a move on S3 is a copy, which takes seconds
_RUN = re.compile(rf"{re.escape(RUNS)}/[^/]+")
_LIVE_RUN_FILE = re.compile(rf"{_RUN.pattern}/({re.escape(SHARDS)}|pending\.\w+)")
# FastVideo trusts this list of files for as long as the files in it exist.
_FASTVIDEO_CACHE = re.compile(rf"(([^/]+/)?({DATA_FOLDER}/)?map_style_cache)/file_info\.pkl")


def fence_earlier_runs(inventory: Inventory, ownership: Ownership) -> None:
    """Tell their workers to stop, and take away what their owners were about to publish."""
    ownership.check()
    for key in filter(_LIVE_RUN_FILE.fullmatch, inventory.sizes):
        ownership.output.delete(key)


class Publisher:
    def __init__(self, ownership: Ownership, process: Process, run: str) -> None:
        self._ownership, self._output, self._process = ownership, ownership.output, process
        self._run = f"{RUNS}/{run}"

    def publish(
        self,
        lines: Iterable[bytes],
        summary: Summary,
        new: Descriptor,
        side_files: dict[str, bytes],
    ) -> None:
        output, pending = self._output, f"{self._run}/pending"
        inventory = Inventory(output)
        inventory.refuse_foreign_files(side_files)
        moves = _moves(inventory, summary.parts)
        wanted = {file.path for file in new.files} | {new.index, *filter(None, [new.empty_caption])}
        unwanted = [key for key in inventory.sizes if key not in wanted]
        stale_rows = list(filter(DATA_FILE.fullmatch, unwanted))
        self._ownership.commit(inventory.record_with(wanted))
        # Whatever needs space is written first, so that a full disk leaves the old dataset.
        for key, data in side_files.items():
            output.write(key, data)
        write_index(output, new.index, lines)
        output.write(f"{pending}.report", summary.report())
        output.write(f"{pending}.descriptor", new.encode())
        if changing := bool(moves or stale_rows):
            output.write(f"{pending}.changing", new.model_copy(update={"complete": False}).encode())
        self._ownership.commit({"index": new.index})

        if changing:
            output.move(f"{pending}.changing", DESCRIPTOR)
        self._each(output.delete, stale_rows)
        self._each(lambda move: output.move(*move), moves)
        self._delete_fastvideo_caches(unwanted)
        output.move(f"{pending}.report", REPORT)
        output.move(f"{pending}.descriptor", DESCRIPTOR)
        self._clear_away(unwanted, inventory.side_files - wanted)

    def _delete_fastvideo_caches(self, keys: list[str]) -> None:
        """Those that list this dataset's files, and nothing else in their folders."""
        for match in filter(None, map(_FASTVIDEO_CACHE.fullmatch, keys)):
            cache, folder, is_among_rows = match[0], match[1], f"{DATA_FOLDER}/" in match[1]
            if is_among_rows or f"{DATA_FOLDER}/part-".encode() in self._output.read(cache):
                self._output.delete(cache)
                if next(self._output.list(folder), None) is None:
                    self._output.delete_tree(folder)

    def _clear_away(self, unwanted: list[str], side_files: set[str]) -> None:
        self._output.delete(f"{self._run}/{SHARDS}")  # first, since it tells workers to stop
        # This attempt's plan stays, to tell a worker that starts late that the run is over.
        plans = {key for key in unwanted if key.startswith(PLANS)} - {plan_key(self._process)}
        self._each(self._output.delete, [*plans, *side_files])
        self._each(self._output.delete_tree, _folders(_RUN, unwanted) | {self._run})

    def _each(self, action: Callable[[Any], None], items: Iterable[Any]) -> None:
        with ThreadPoolExecutor(_THREADS) as pool:
            for _ in pool.map(action, items):
                self._process.reporter.beat()


def _moves(inventory: Inventory, parts: list[Part]) -> list[tuple[str, str]]:
    moves = []
    for part in parts:
        found = inventory.files_of(part)
        if len(found) < len(part.files):
            raise RuntimeError(f"A file of {part.name} vanished from {inventory.output.url}")
        for stream, key in found.items():
            if key == staged_key(stream, part.name):
                moves.append((key, data_key(stream, part.name)))
    return moves


def _folders(pattern: re.Pattern[str], keys: list[str]) -> set[str]:
    return {match[0] for match in map(pattern.match, keys) if match}
