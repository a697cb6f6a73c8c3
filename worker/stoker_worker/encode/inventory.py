"""What an output holds already: the published dataset, and what stopped runs have committed."""

import logging
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from stoker_api.protocol import BadInput
from stoker_worker.dataset.descriptor import DATA_FOLDER, DESCRIPTOR, data_key, read_descriptor
from stoker_worker.dataset.index import Part, read_index
from stoker_worker.encode.ledger import RUNS, staged_key
from stoker_worker.ownership import commits
from stoker_worker.storage import STATE_FOLDER, Store

log = logging.getLogger(__name__)

DATA_FILE = re.compile(rf"(?:([^/]+)/)?{DATA_FOLDER}/part-[0-9a-f]{{16}}-[0-9a-f]{{16}}\.parquet")
_COMMITTED_PART = re.compile(rf"{re.escape(RUNS)}/\w+/parts/.+")


class Inventory:
    """One listing of the output."""

    def __init__(self, output: Store) -> None:
        self.output = output
        self.sizes = {entry.key: entry.size for entry in output.list()}

    def refuse_foreign_files(self) -> None:
        """FastVideo would train on them, and publishing must never delete what is not ours."""
        for key in self.sizes:
            folder, _, inside = key.partition("/")
            nested = inside == DESCRIPTOR or inside.startswith(f"{STATE_FOLDER}/")
            if (key.endswith(".parquet") and not DATA_FILE.fullmatch(key)) or (
                nested and any(other.startswith(f"{folder}/{DATA_FOLDER}/") for other in self.sizes)
            ):
                raise BadInput(
                    "OutputNotEmpty",
                    f"The output holds {self.output.locate(key)}, which belongs to another "
                    "dataset. Move it away, or choose another output.path.",
                )

    def published_parts(self) -> Iterator[Part]:
        """As last committed. Its owner may have died before it had moved every file."""
        descriptor = read_descriptor(self.output)
        committed = (record["index"] for record in commits(self.output) if "index" in record)
        index = next(committed, descriptor.index if descriptor else None)
        if index in self.sizes:
            yield from read_index(self.output, index)
        elif index:
            log.warning("The index %s is gone: its samples will be encoded again", index)

    def staged_parts(self) -> Iterator[Part]:
        def read(key: str) -> bytes:
            with suppress(FileNotFoundError):
                return self.output.read(key)
            return b""

        keys = sorted(filter(_COMMITTED_PART.fullmatch, self.sizes))
        with ThreadPoolExecutor(16) as pool:
            yield from map(Part.decode, filter(None, pool.map(read, keys)))

    def files_of(self, part: Part) -> dict[str, str]:
        """Where each stream's file is now. One that is missing or cut short is left out."""
        return {
            stream: key
            for stream, file in part.files.items()
            for key in (staged_key(stream, part.name), data_key(stream, part.name))
            if self.sizes.get(key) == file.size
        }
