"""One sample, from its files to futures of its tensors, redoing only what has changed."""

import logging
import time
from concurrent.futures import Future
from dataclasses import asdict, replace
from functools import lru_cache, partial

import numpy as np

from stoker_worker.dataset.index import Media, Record, Row
from stoker_worker.dataset.parquet import DamagedFile, RowReader, StoredTensors
from stoker_worker.dataset.tensors import (
    LATENT,
    MASK,
    caption_tensors,
    is_reference,
    reference_name,
    without_caption_prefix,
)
from stoker_worker.encode.captioner import Captioner
from stoker_worker.encode.execute.device_queue import DeviceQueue, Guard
from stoker_worker.encode.execute.prepared import Prepared, PreparedReference
from stoker_worker.encode.generated_captions import GeneratedCaptions
from stoker_worker.encode.masks import mask_cells, mask_request
from stoker_worker.encode.plan.suspects import marked
from stoker_worker.encode.recipe import Recipe
from stoker_worker.encode.revision import same_pixels, unchanged_streams
from stoker_worker.encode.streams import common_requests, require_alike
from stoker_worker.media.pool import DecoderPool
from stoker_worker.media.request import Cut, Digest, Framing, Request
from stoker_worker.runtime.process import Process
from stoker_worker.sources.captions import caption_of, variants_of
from stoker_worker.sources.sample import Excluded, Sample, SourcePath, ask_decoder, printable
from stoker_worker.storage import Store, open_store

log = logging.getLogger(__name__)

_CAPTIONED_SIZE = 512


class Preparer:
    """`prepare` runs in as many threads as there are decoders."""

    def __init__(
        self,
        recipe: Recipe,
        process: Process,
        output: Store,
        decoders: DecoderPool,
        device: DeviceQueue,
        captioner: Captioner | None,
        text_names: tuple[str, ...],
    ) -> None:
        self._recipe, self._process, self._output = recipe, process, output
        self._decoders, self._device, self._text_names = decoders, device, text_names
        self._captioner, self._generated = captioner, GeneratedCaptions(output)
        self._source = open_store(recipe.spec.source.path)
        self._reader = lru_cache(64)(partial(RowReader, output))

    def prepare(self, prepared: Prepared) -> None:
        sample, options = prepared.sample, self._recipe.source.caption
        earlier = Record.decode(sample.earlier.record) if sample.earlier else None
        prepared.job = earlier.job if earlier else ""
        try:
            generated = partial(self._generated_caption, prepared)
            prepared.caption = caption_of(sample, options, self._source, generated)
            captions = variants_of(prepared.caption, sample, options)
            copied = self._prepare_pixels(prepared, earlier)
            pictures = [self._add_reference(prepared, file, earlier) for file in sample.references]
            self._add_mask(prepared, earlier)
            prepared.caption_is_cut = any(map(self._recipe.cuts_caption, captions))
        except Excluded as problem:
            prepared.problem = problem.with_traceback(None)
            prepared.cancel()
            return
        references = [each.media for each in prepared.references]
        prepared.text_key = self._recipe.text_key(captions, references)
        if earlier and earlier.text == prepared.text_key:
            rows = (self._read(sample, s, media.rows[:1]) for s, media in earlier.streams.items())
            if stored := copied or next((each for each in rows if each), []):
                prepared.texts = [self._text_of(stored[0], at) for at in range(len(captions))]
                return
        prepared.job = self._process.job_uid
        seen = pictures if self._recipe.text_sees_references else []
        prepared.texts = [
            self._device.add_caption(each, self._guard(sample), seen) for each in captions
        ]

    def _generated_caption(self, prepared: Prepared) -> str | None:
        """The location of its file, which is written now unless an earlier run did so."""
        assert self._captioner
        sample, prepared.caption_is_generated = prepared.sample, True
        if kept := self._generated.find(sample):
            return kept
        request = next(iter(self._recipe.requests(self._source, sample).values()))
        # The first clip, small and uncropped. A file that gives no rows costs no caption.
        framing = Framing(resolution=_CAPTIONED_SIZE, min_source=request.framing.min_source)
        timing = request.timing and replace(request.timing, max_chunks=1)
        _, pixels, _ = self._first_clip(
            sample.files[0], replace(request, framing=framing, timing=timing)
        )
        if not (caption := self._captioner.describe(pixels)):
            raise Excluded("failed", sample.files[0].path, "the captioning model wrote nothing")
        prepared.sample = self._generated.add(sample, caption)
        return self._generated.find(sample)

    def _add_mask(self, prepared: Prepared, earlier: Record | None) -> None:
        if file := prepared.sample.mask:
            rows = prepared.media[self._recipe.streams[0]].rows
            request = self._recipe.picture_request(self._source, file)
            request = mask_request(request, file, rows[0], self._decoders)
            _, pixels, digest = self._first_clip(file, request)
            prepared.mask = self._media_of(file, digest, digest.hash, [])
            prepared.mask_cells = mask_cells(pixels[0], rows, self._recipe.pixels_to_a_cell)
        was, now = (each and each.mask and each.mask.key for each in (earlier, prepared))
        if was != now:
            prepared.job = self._process.job_uid

    def _first_clip(self, file: SourcePath, request: Request) -> tuple[Cut, np.ndarray, Digest]:
        """For a request that gives only one."""
        clips: list[tuple[Cut, np.ndarray]] = []
        decode = partial(self._decoders.decode, request, lambda *clip: clips.append(clip))
        digest = ask_decoder(file, decode)
        return *clips[-1], digest

    def _add_reference(
        self, prepared: Prepared, file: SourcePath, earlier: Record | None
    ) -> np.ndarray:
        """Returns its pixels. Decoding costs little, so only the VAE's work is ever reused."""
        sample, recipe, at = prepared.sample, self._recipe, len(prepared.references)
        ((stream, target),) = prepared.media.items()
        request = recipe.reference_request(self._source, file, target.rows[0], self._decoders)
        cut, pixels, digest = self._first_clip(file, request)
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

    def _prepare_pixels(self, prepared: Prepared, earlier: Record | None) -> list[StoredTensors]:
        """Returns the rows of a stream, if the sample's are all copied."""
        sample, streams = prepared.sample, self._recipe.streams
        files = dict(zip(streams, sample.files, strict=True))
        requests = self._recipe.requests(self._source, sample)
        unchanged = unchanged_streams(self._recipe, earlier, files, requests, self._decoders)
        # Streams share their shapes and their time, so a change to one may move the others' frames.
        is_whole = earlier is not None and set(unchanged) == set(files) == set(earlier.streams)
        is_settled = is_whole and all(m.rules == self._recipe.rules for m in unchanged.values())
        copied = self._copy(prepared, earlier, files) if earlier and is_settled else []
        for resolution in () if copied else self._recipe.resolutions:
            requests = self._recipe.requests(self._source, sample, resolution)
            for stream, request in common_requests(requests, files, self._decoders).items():
                held = unchanged[stream].rows if stream in unchanged else []
                decode = partial(
                    self._decode, prepared, stream, files[stream], request, resolution, held
                )
                ask_decoder(files[stream], decode)
        require_alike(prepared.media)
        return copied

    def _copy(
        self, prepared: Prepared, earlier: Record, files: dict[str, SourcePath]
    ) -> list[StoredTensors]:
        """Returns nothing if a row is lost or damaged."""
        streams = earlier.streams
        read = {s: self._read(prepared.sample, s, media.rows) for s, media in streams.items()}
        if not all(read.values()):
            return []
        for stream, media in streams.items():
            path, version = files[stream]
            prepared.media[stream] = replace(media, file=printable(path), version=version)
            prepared.pixels[stream] = [self._pixels_of(tensors) for tensors in read[stream]]
        return read[stream]

    def _decode(
        self,
        prepared: Prepared,
        stream: str,
        file: SourcePath,
        request: Request,
        resolution: int,
        held: list[Row],
    ) -> None:
        """`held` is what the same file gave before. A row that comes out the same is copied."""
        rows = list(prepared.media[stream].rows) if stream in prepared.media else []  # other sizes
        futures = prepared.pixels.setdefault(stream, [])
        while len(futures) > len(rows):  # from a decoder that died
            futures.pop().cancel()
        start, queueing = time.monotonic(), 0.0

        def on_clip(cut: Cut, pixels: np.ndarray) -> None:
            nonlocal queueing
            arrived = time.monotonic()
            same = [row for row in held[len(rows) : len(rows) + 1] if same_pixels(row, cut)]
            rows.append(Row(resolution=resolution, **asdict(cut)))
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
        def is_of_pixels(name: str) -> bool:
            is_text = without_caption_prefix(name) in self._text_names
            return not (is_text or is_reference(name) or name == MASK)

        return _done({name: tensor for name, tensor in tensors.items() if is_of_pixels(name)})

    def _text_of(self, tensors: StoredTensors, number: int) -> Future[StoredTensors]:
        own = caption_tensors(tensors, number)
        return _done({name: tensor for name, tensor in own.items() if name in self._text_names})

    def _guard(self, sample: Sample) -> Guard | None:
        return partial(marked, self._output, self._process, sample.id) if sample.suspect else None


def _done(tensors: StoredTensors) -> Future[StoredTensors]:
    future: Future[StoredTensors] = Future()
    future.set_result(tensors)
    return future
