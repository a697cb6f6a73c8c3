"""An output's layout, and `dataset.json`, which says what it holds."""

import json
from typing import Any

from pydantic import ConfigDict

from stoker_api.base import Model
from stoker_api.protocol import BadInput
from stoker_worker.storage import Store

FORMAT_VERSION = 1
DESCRIPTOR = "dataset.json"
REPORT = "report.jsonl"
DATA_FOLDER = "combined_parquet_dataset"
UNNAMED = ""  # the one stream of a source that names none


def data_folder(stream: str) -> str:
    return f"{stream}/{DATA_FOLDER}" if stream else DATA_FOLDER


def data_key(stream: str, part: str) -> str:
    return f"{data_folder(stream)}/{part}.parquet"


class _Section(Model):
    model_config = ConfigDict(extra="ignore")  # a later release may add fields


class DataFile(_Section):
    path: str
    stream: str
    rows: int
    size: int
    hash: str


class Counts(_Section):
    encoded: int
    skipped: int
    failed: int


class Descriptor(_Section):
    format_version: int = FORMAT_VERSION
    complete: bool
    digest: str  # of the rows' ids and keys: equal for equal datasets, however they were sharded
    key: str  # of the recipe and the weights
    source: str
    recipe: dict[str, Any]
    model: dict[str, Any]  # `Encoder.describe()`
    streams: list[str]
    samples: Counts
    index: str
    empty_caption: str | None = None
    files: list[DataFile]

    def encode(self) -> bytes:
        return self.model_dump_json(indent=1).encode()


def read_descriptor(output: Store) -> Descriptor | None:
    try:
        document = json.loads(output.read(DESCRIPTOR))
        version = document["formatVersion"]
        if version <= FORMAT_VERSION:
            return Descriptor.model_validate(document)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(
            "DatasetDamaged",
            f"{output.locate(DESCRIPTOR)} is damaged, or is not Stoker's. If an EncodeJob wrote "
            "this folder, delete that file and run the job again; else choose another path.",
        ) from error
    raise BadInput(
        "DatasetTooNew",
        f"{output.url} has format version {version}, and this Stoker reads up to "
        f"{FORMAT_VERSION}. Upgrade Stoker.",
    )
