"""Checks a dataset against its index, and with `source` against the files it was made from."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import pyarrow.parquet as pq

from stoker_api.encode import Caption
from stoker_worker.dataset import Dataset
from stoker_worker.dataset.descriptor import REPORT, data_key
from stoker_worker.dataset.index import Part, Record, hash_of
from stoker_worker.media.alterations import NEW_IN_REVISION_2
from stoker_worker.media.pool import DecoderPool
from stoker_worker.media.request import Request, Unusable

_THREADS = 8
_TIMEOUT_SECONDS = 60
_REMAKE = "delete it and run the EncodeJob again"


class Originals(Protocol):
    """The files that a dataset was made from, by their paths. Both methods raise Unusable."""

    def location(self, path: str) -> str: ...

    def caption(self, path: str, options: Caption) -> str: ...


def problems(dataset: Dataset, source: Originals | None = None) -> Iterator[str]:
    sizes = {entry.key: entry.size for entry in dataset.store.list()}
    descriptor = dataset.descriptor
    listed = {file.path for file in descriptor.files}
    for key in sorted(sizes.keys() - listed):
        if key.endswith(".parquet"):
            yield f"{key} is not part of the dataset, but FastVideo would read it: remove it"
    for key in (REPORT, str(descriptor.empty_caption)):
        if key not in sizes:
            yield f"{key} is missing: run the EncodeJob again"
    parts = list(dataset.parts())
    if listed != {data_key(stream, part.name) for part in parts for stream in part.files}:
        yield "dataset.json and the index list different files: run the EncodeJob again"
    for stream in descriptor.streams:
        ids = Counter(name for part in parts for name in _ids(part, stream))
        yield from (f"{name} is in {count} rows" for name, count in ids.items() if count > 1)
    with DecoderPool(_TIMEOUT_SECONDS) as decoders, ThreadPoolExecutor(_THREADS) as threads:
        checker = _Checker(dataset, sizes, source, decoders)
        for found in threads.map(lambda part: list(checker.check(part)), parts):
            yield from found


def _ids(part: Part, stream: str) -> list[str]:
    encoded = (record for record in part.records if record.streams)
    return [row.id(record.id) for record in encoded for row in record.streams[stream].rows]


class _Checker:
    def __init__(
        self,
        dataset: Dataset,
        sizes: dict[str, int],
        source: Originals | None,
        decoders: DecoderPool,
    ) -> None:
        self._store, self._sizes = dataset.store, sizes
        self._source, self._decoders = source, decoders
        self._dataset, self._is_doubtful = dataset, bool(dataset.colour_warning())
        self._caption = Caption.model_validate(dataset.descriptor.recipe["caption"])

    def check(self, part: Part) -> Iterator[str]:
        captions: dict[str, str] = {}
        for stream, file in part.files.items():
            key = data_key(stream, part.name)
            if key not in self._sizes:
                yield f"{key} is missing, with its {file.rows} rows: run the EncodeJob again"
            elif self._sizes[key] != file.size or self._hash(key) != file.hash:
                yield f"{key} is damaged: {_REMAKE}"
            else:
                columns = self._columns(key)
                captions = dict(zip(columns["sample_id"], columns["caption"], strict=True))
                if columns["id"] != _ids(part, stream):
                    yield f"{key} holds other rows than the index says: {_REMAKE}"
        if self._source:
            for record in part.records:
                yield from self._check_sources(record, captions.get(record.id), self._source)

    def _hash(self, key: str) -> str:
        with self._store.open(key) as stream:
            return hash_of(iter(lambda: stream.read(16 * 2**20), b""))

    def _columns(self, key: str) -> dict[str, list[Any]]:
        with self._store.open(key) as stream:
            wanted = ["id", "sample_id", "caption"]
            return pq.ParquetFile(stream).read(wanted, use_threads=False).to_pydict()

    def _check_sources(
        self, record: Record, caption: str | None, source: Originals
    ) -> Iterator[str]:
        changed = "has changed since it was encoded: touch it, and run the EncodeJob again"
        for media in filter(None, [*record.streams.values(), *record.references, record.mask]):
            try:
                location = source.location(media.file)
                if self._decoders.hash(location, media.blocks) != media.hash:
                    yield f"{media.file} {changed}"
                elif media.rows and self._was_misread(
                    self._dataset.request_like(location, media.rows[0])
                ):
                    yield f"{media.file} was decoded wrongly by Stoker 0.1: run the EncodeJob again"
            except Unusable as error:
                yield f"{media.file} {error}"
        if record.caption_file and caption is not None and not record.caption_is_generated:
            try:
                if source.caption(record.caption_file, self._caption) != caption:
                    yield f"{record.caption_file} {changed}"
            except Unusable as error:
                yield f"{record.caption_file}: {error}"

    def _was_misread(self, request: Request) -> bool:
        cuts = self._decoders.probe(request) if self._is_doubtful else []
        return any(NEW_IN_REVISION_2.intersection(cut.alterations) for cut in cuts)
