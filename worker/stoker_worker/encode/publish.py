"""From committed parts to the dataset that readers see.

The commit names the new index, and all that follows can be repeated by the next owner. Readers'
files only ever arrive by a move from staging, which each new owner empties, and only files that
were listed before the commit are deleted. So an owner that wakes up after a takeover does no harm.
"""

import json
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from stoker_worker.dataset.descriptor import (
    DATA_FOLDER,
    DESCRIPTOR,
    REPORT,
    Counts,
    DataFile,
    Descriptor,
    data_key,
)
from stoker_worker.dataset.index import Part, Record, key_of, write_index
from stoker_worker.encode.inventory import DATA_FILE, Inventory
from stoker_worker.encode.ledger import PLANS, RUNS, SHARDS, STAGING, plan_key, staged_key
from stoker_worker.ownership import Ownership
from stoker_worker.process import Process

_PENDING = f"{STAGING}/publish"
_SIDE_FILE = re.compile(r"index-\w+\.jsonl\.gz|empty-caption-\w+\.safetensors")
# FastVideo trusts this list of files for as long as the files in it exist.
_FASTVIDEO_CACHE = re.compile(rf"([^/]+/)?({DATA_FOLDER}/)?map_style_cache/")


@dataclass
class Summary:
    """What the descriptor and the report say about a list of parts."""

    parts: list[Part] = field(default_factory=list)  # without their records
    outcomes: Counter[str] = field(default_factory=Counter)
    excluded: list[Record] = field(default_factory=list)
    digest: int = 0

    def add(self, part: Part) -> None:
        self.parts.append(Part(part.name, part.files, []))
        for record in part.records:
            self.outcomes[record.outcome] += 1
            if record.outcome != "encoded":
                self.excluded.append(record)
                continue
            media = (f"{s} {m.key} {m.hash}" for s, m in sorted(record.streams.items()))
            self.digest ^= int(key_of(record.id, record.text, *media), 16)  # in any order

    def commonest(self, wanted: Callable[[Record], bool]) -> str:
        """A sentence with one example of the commonest cause."""
        records = list(filter(wanted, self.excluded))
        cause = Counter(record.cause for record in records).most_common(1)[0][0]
        example = next(record for record in records if record.cause == cause)
        return f"For example, {example.file}: {example.reason}."

    def report(self) -> bytes:
        lines = (
            json.dumps(
                {"id": r.id, "file": r.file, "outcome": r.outcome, "reason": r.reason},
                ensure_ascii=False,
            )
            for r in sorted(self.excluded, key=lambda record: record.id)
        )
        return "".join(f"{line}\n" for line in lines).encode()

    def descriptor(self, **facts: Any) -> Descriptor:
        files = [
            DataFile(path=data_key(s, part.name), stream=s, rows=f.rows, size=f.size, hash=f.hash)
            for part in self.parts
            for s, f in part.files.items()
        ]
        return Descriptor(
            complete=bool(files),
            digest=f"{self.digest:032x}",
            samples=Counts(**{name: self.outcomes[name] for name in Counts.model_fields}),
            index=f"index-{secrets.token_hex(8)}.jsonl.gz",
            files=sorted(files, key=lambda file: file.path),
            **facts,
        )


def fence_earlier_runs(inventory: Inventory, ownership: Ownership) -> None:
    """Tell their workers to stop, and take away what their owners were about to publish."""
    ownership.check()
    for key in inventory.sizes:
        if key.startswith(_PENDING) or (key.startswith(RUNS) and key.endswith(SHARDS)):
            ownership.output.delete(key)


def publish(
    ownership: Ownership, process: Process, lines: list[bytes], summary: Summary, new: Descriptor
) -> None:
    output, pending = ownership.output, f"{_PENDING}-{secrets.token_hex(8)}"
    inventory = Inventory(output)
    moves = _moves(inventory, summary.parts)
    wanted = {file.path for file in new.files} | {new.index, new.empty_caption}
    unwanted = [key for key in inventory.sizes if key not in wanted]
    stale_rows = list(filter(DATA_FILE.fullmatch, unwanted))
    # Everything that needs space is written first, so that a full disk leaves the old dataset.
    write_index(output, new.index, lines)
    output.write(f"{pending}.report", summary.report())
    output.write(f"{pending}.descriptor", new.encode())
    if changing := bool(moves or stale_rows):
        output.write(f"{pending}.changing", new.model_copy(update={"complete": False}).encode())
    ownership.commit({"index": new.index})

    def each(action: Callable[[Any], None], items: Iterable[Any]) -> None:
        with ThreadPoolExecutor(16) as pool:
            for _ in pool.map(action, items):
                process.reporter.beat()

    if changing:
        output.move(f"{pending}.changing", DESCRIPTOR)
    each(output.delete, stale_rows)
    each(lambda move: output.move(*move), moves)
    each(output.delete_tree, _fastvideo_caches(inventory))
    output.move(f"{pending}.report", REPORT)
    output.move(f"{pending}.descriptor", DESCRIPTOR)

    moved = {source for source, _ in moves}
    each(output.delete, (key for key in unwanted if key.endswith(SHARDS) and key.startswith(RUNS)))
    each(output.delete, (key for key in unwanted if key not in moved and _is_litter(key, process)))
    each(
        output.delete_tree,
        {"/".join(key.split("/")[:3]) for key in unwanted if key.startswith(RUNS)},
    )


def _moves(inventory: Inventory, parts: list[Part]) -> list[tuple[str, str]]:
    moves = []
    for part in parts:
        found = inventory.files_of(part)
        if len(found) < len(part.files):
            raise RuntimeError(f"A file of {part.name} vanished from {inventory.output.url}")
        moves += [
            (key, data_key(s, part.name))
            for s, key in found.items()
            if key == staged_key(s, part.name)
        ]
    return moves


def _fastvideo_caches(inventory: Inventory) -> set[str]:
    matches = filter(None, map(_FASTVIDEO_CACHE.match, inventory.sizes))
    return {match[0].rstrip("/") for match in matches}


def _is_litter(key: str, process: Process) -> bool:
    # This attempt's plan stays, to tell a worker that starts late that the run is over.
    is_old_plan = key.startswith(PLANS) and key != plan_key(process)
    return is_old_plan or key.startswith(STAGING) or bool(_SIDE_FILE.fullmatch(key))
