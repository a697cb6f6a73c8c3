"""run.json: what a run began with, which tells its output from any other's."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import xxhash

from stoker_worker.storage import Store

IDENTITY_FILE = "run.json"
# The entries that follow from the tasks' data. They alone may change on a run's way.
DATA_ENTRIES = ("datasets", "first frame", "training data", "validation data")


def stored_identity(output: Store) -> dict[str, Any] | None:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        identity = dict(json.loads(output.read(IDENTITY_FILE))["identity"])
        return identity if "globalBatchSize" in identity else None
    return None


def data_digest(identity: Mapping[str, Any]) -> str:
    entries = {name: identity[name] for name in DATA_ENTRIES if name in identity}
    return xxhash.xxh3_128_hexdigest(json.dumps(entries, sort_keys=True).encode())
