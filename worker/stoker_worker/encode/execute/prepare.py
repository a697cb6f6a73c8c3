"""One sample, from its files to futures of its tensors, redoing only what has changed."""

import logging
import time
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from stoker_worker.dataset.index import Media, Record, Row
from stoker_worker.dataset.parquet import LATENT, DamagedFile, RowReader, StoredTensors
from stoker_worker.diffusion.references import is_reference, reference_name
from stoker_worker.encode.execute.device_queue import DeviceQueue, Guard
from stoker_worker.encode.plan.suspects import marked
from stoker_worker.encode.recipe import Recipe
from stoker_worker.encode.revision import same_pixels, unchanged_streams
from stoker_worker.encode.streams import common_requests, require_alike
from stoker_worker.media.pool import DecoderPool
from stoker_worker.media.request import Cut, Digest, Request
from stoker_worker.runtime.process import Process
from stoker_worker.sources.captions import caption_of
from stoker_worker.sources.sample import Excluded, Sample, SourcePath, ask_decoder, printable
from stoker_worker.storage import Store, open_store

log = logging.getLogger(__name__)


class PreparedReference(NamedTuple):
    media: Media
    tensors: Future[StoredTensors]  # of which only the latent is stored


@dataclass(eq=False)
class Prepared:
    sample: Sample
    job: str = ""  # the earlier job's uid, as long as nothing is encoded anew
    caption: str = ""
    caption_is_cut: bool = False
    text_key: str = ""
    text: Future[StoredTensors] | None = None
    media: dict[str, Media] = field(default_factory=dict)
    pixels: dict[str, list[Future[StoredTensors]]] = field(default_factory=dict)
    references: list[PreparedReference] = field(default_factory=list)
    problem: Excluded | None = None
    decode_seconds: float = 0.0

    @property
    def pixel_futures(self) -> list[Future[StoredTensors]]:
        own = [future for futures in list(self.pixels.values()) for future in list(futures)]
        return own + [each.tensors for each in list(self.references)]

    def cancel(self) -> None:
        for future in self.pixel_futures:
            future.cancel()

    def conclude(self) -> None:
        """Once every future is done: one clip's failure is the whole sample's."""
        outcomes = [(media.file, f) for s, media in self.media.items() for f in self.pixels[s]]
        outcomes += [(each.media.file, each.tensors) for each in self.references]
        for file, future in [*outcomes, (self.sample.files[0].path, self.text)]:
            if self.problem is None and future and (error := future.exception()):
                self.problem = Excluded("failed", file, str(error))


class Preparer:
    """`prepare` runs in as many threads as there are decoders."""

    def __init__(
        self,
        recipe: Recipe,
        process: Process,
        output: Store,
        decoders: DecoderPool,
        device: DeviceQueue,
        text_names: tuple[str, ...],
    ) -> None:
        self._recipe, self._process, self._output = recipe, process, output
        self._decoders, self._device, self._text_names = decoders, device, text_names
        self._source = open_store(recipe.spec.source.path)
        self._reader = lru_cache(64)(partial(RowReader, output))

    def prepare(self, prepared: Prepared) -> None:
        sample = prepared.sample
        earlier = Record.decode(sample.earlier.record) if sample.earlier else None
        prepared.job = earlier.job if earlier else ""
        try:
            prepared.caption = caption_of(sample, self._recipe.spec.source.caption, self._source)
            self._prepare_pixels(prepared, earlier)
            pictures = [self._add_reference(prepared, file, earlier) for file in sample.references]
            prepared.caption_is_cut = self._recipe.cuts_caption(prepared.caption)
        except Excluded as problem:
            prepared.problem = problem.with_traceback(None)
            prepared.cancel()
            return
        references = [each.media for each in prepared.references]
        prepared.text_key = self._recipe.text_key(prepared.caption, references)
        if earlier and earlier.text != prepared.text_key:
            prepared.text = None  # what was copied with the pixels is stale
        elif earlier:
            for stream, media in earlier.streams.items():
                if prepared.text is None and (rows := self._read(sample, stream, media.rows[:1])):
                    prepared.text = self._text_of(rows[0])
        if prepared.text is None:
            prepared.job = self._process.job_uid
            seen = pictures if self._recipe.text_sees_references else []
            prepared.text = self._device.add_caption(prepared.caption, self._guard(sample), seen)

    def _add_reference(
        self, prepared: Prepared, file: SourcePath, earlier: Record | None
    ) -> np.ndarray:
        """Returns its pixels. Decoding costs little, so only the VAE's work is ever reused."""
        sample, recipe, at = prepared.sample, self._recipe, len(prepared.references)
        ((stream, target),) = prepared.media.items()
        request = recipe.reference_request(self._source, file, target.rows[0], self._decoders)
        clips: list[tuple[Cut, np.ndarray]] = []
        decode = partial(self._decoders.decode, request, lambda *clip: clips.append(clip))
        digest = ask_decoder(file, decode)
        cut, pixels = clips[-1]
        key = recipe.reference_key(digest.hash, cut)
        held = earlier.references[at : at + 1] if earlier else []
        rows = earlier.streams[stream].rows if earlier and held and held[0].key == key else []
        if stored := self._read(sample, stream, rows[:1]):
            tensors = _done({LATENT: stored[0][reference_name(at)]})
        else:
            prepared.job = self._process.job_uid
            tensors = self._device.add_clip(pixels, self._guard(sample))
        media = self._media_of(file, digest, key, [Row(**asdict(cut))])
        prepared.references.append(PreparedReference(media, tensors))
        return pixels

    def _prepare_pixels(self, prepared: Prepared, earlier: Record | None) -> None:
        sample, streams = prepared.sample, self._recipe.streams
        files = dict(zip(streams, sample.files, strict=True))
        requests = self._recipe.requests(self._source, sample)
        unchanged = unchanged_streams(self._recipe, earlier, files, requests, self._decoders)
        # Streams share their shapes and their time, so a change to one may move the others' frames.
        is_whole = earlier is not None and set(unchanged) == set(files) == set(earlier.streams)
        is_settled = is_whole and all(m.rules == self._recipe.rules for m in unchanged.values())
        if not (earlier and is_settled and self._copy(prepared, earlier, files)):
            for stream, request in common_requests(requests, files, self._decoders).items():
                held = unchanged[stream].rows if stream in unchanged else []
                decode = partial(self._decode, prepared, stream, files[stream], request, held)
                ask_decoder(files[stream], decode)
        require_alike(prepared.media)

    def _copy(self, prepared: Prepared, earlier: Record, files: dict[str, SourcePath]) -> bool:
        """False if a row is lost or damaged."""
        streams = earlier.streams
        read = {s: self._read(prepared.sample, s, media.rows) for s, media in streams.items()}
        if not all(read.values()):
            return False
        for stream, media in streams.items():
            path, version = files[stream]
            prepared.media[stream] = replace(media, file=printable(path), version=version)
            prepared.pixels[stream] = [self._pixels_of(tensors) for tensors in read[stream]]
            prepared.text = self._text_of(read[stream][0])
        return True

    def _decode(
        self, prepared: Prepared, stream: str, file: SourcePath, request: Request, held: list[Row]
    ) -> None:
        """`held` is what the same file gave before. A row that comes out the same is copied."""
        for abandoned in prepared.pixels.get(stream, ()):  # from a decoder that died
            abandoned.cancel()
        rows: list[Row] = []
        futures = prepared.pixels[stream] = []
        start, queueing = time.monotonic(), 0.0

        def on_clip(cut: Cut, pixels: np.ndarray) -> None:
            nonlocal queueing
            arrived = time.monotonic()
            same = [row for row in held[len(rows) : len(rows) + 1] if same_pixels(row, cut)]
            rows.append(Row(**asdict(cut)))
            if stored := self._read(prepared.sample, stream, same):
                futures.append(self._pixels_of(stored[0]))
            else:
                prepared.job = self._process.job_uid
                futures.append(self._device.add_clip(pixels, self._guard(prepared.sample)))
            queueing += time.monotonic() - arrived

        digest = self._decoders.decode(request, on_clip)
        prepared.decode_seconds += (seconds := time.monotonic() - start - queueing)
        self._process.reporter.add_stage("decode", seconds)
        prepared.media[stream] = self._media_of(file, digest, self._recipe.pixel_key, rows)

    def _media_of(self, file: SourcePath, digest: Digest, key: str, rows: list[Row]) -> Media:
        return Media(
            file=printable(file.path),
            version=file.version,
            hash=digest.hash,
            blocks=digest.blocks,
            key=key,
            rules=self._recipe.rules,
            rows=rows,
        )

    def _read(self, sample: Sample, stream: str, rows: list[Row]) -> list[StoredTensors]:
        """Earlier rows, or none if they cannot be had."""
        if sample.earlier and (key := sample.earlier.files.get(stream)):
            try:
                return [self._reader(key).read(row.at).tensors for row in rows]
            except (DamagedFile, FileNotFoundError) as error:
                log.warning("Encoding %s again: %s", sample.id, error)
        return []

    def _pixels_of(self, tensors: StoredTensors) -> Future[StoredTensors]:
        others = {name for name in tensors if name in self._text_names or is_reference(name)}
        return _done({name: t for name, t in tensors.items() if name not in others})

    def _text_of(self, tensors: StoredTensors) -> Future[StoredTensors]:
        return _done({name: t for name, t in tensors.items() if name in self._text_names})

    def _guard(self, sample: Sample) -> Guard | None:
        return partial(marked, self._output, self._process, sample.id) if sample.suspect else None


def _done(tensors: StoredTensors) -> Future[StoredTensors]:
    future: Future[StoredTensors] = Future()
    future.set_result(tensors)
    return future
