"""A spec's options, settled for its model, and the keys that tell when a result is stale."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from stoker_api.encode import EncodeJobSpec, Size
from stoker_api.protocol import BadInput
from stoker_worker.dataset.descriptor import UNNAMED, read_descriptor
from stoker_worker.dataset.index import Media, Row, key_of
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.diffusion.references import reference_framing
from stoker_worker.media.pool import DecoderPool
from stoker_worker.media.request import Cut, Framing, Request, Timing
from stoker_worker.sources.sample import Sample, SourcePath, ask_decoder
from stoker_worker.storage import Store, open_store

# Raise this when the same file would decode to other pixels: datasets are then encoded again.
DECODER_VERSION = 1
# Raise this when only some files would, and give those an `Alteration` that `revision.py` compares.
# Every file is then decoded again, but only those are encoded again.
DECODER_REVISION = 2

_ASSUMED_CHUNKS = 16
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


class Recipe:
    def __init__(self, spec: EncodeJobSpec, encoder: Encoder) -> None:
        self.spec, self._encoder = spec, encoder
        self.source, self.takes_video = spec.source, encoder.geometry.video
        # Sorted, since the API server does not keep a manifest's order.
        self.streams = sorted(spec.source.streams or [UNNAMED])
        self.framing = _framing(spec.size, encoder)
        self.resolutions = sorted(set(spec.size.resolutions or [0]))  # 0 stands for `framing`'s
        self.pixels_to_a_cell = encoder.geometry.spatial
        _require_references(spec, encoder)
        self.least_references = encoder.family.references.start
        self.text_sees_references = encoder.family.text_sees_references
        self.pixel_dtype = "float32" if spec.output.dtype == "auto" else spec.output.dtype
        self.text_dtype = _text_dtype(spec, encoder)
        video = spec.video
        self.timing = None
        if encoder.geometry.video:
            _require_lengths(video.lengths, encoder)
            takes_model_rate = video.fps is None and video.window != "uniform"
            self.timing = Timing(
                lengths=video.lengths,
                fps=None if video.fps == "source" else video.fps,
                window=video.window,
                max_chunks=video.max_chunks,
                repeat_last=video.short == "repeatLast",
                untagged_color=video.untagged_color,
                max_fps=encoder.family.fps if takes_model_rate else None,
            )
        shaping = self.describe()
        timing = shaping["video"] or {}
        del shaping["text_dtype"]
        # These only choose among the files, so changing them keeps the others' latents.
        choosing = shaping["size"].pop("min_source"), timing.pop("repeat_last", 0)
        # These change some files' pixels, and only decoding a file shows whether it is one of them.
        self.rules = key_of(json.dumps([shaping.pop("decoder_revision"), timing.pop("max_fps", 0)]))
        self.pixel_key = key_of(json.dumps(shaping, sort_keys=True), encoder.pixel_key)
        self._text_key = key_of(encoder.text_key, self.text_dtype)
        captions = spec.source.caption.model_dump_json(include={"key", "prefix", "missing"})
        captions += " per line" * spec.source.caption.per_line
        captions += " generated" * bool(spec.source.caption.generate)
        self.key = key_of(
            self.pixel_key,
            self.rules,
            self._text_key,
            captions,
            json.dumps(choosing),
            *self.streams,
        )

    def describe(self) -> dict[str, Any]:
        return {
            "decoder_version": DECODER_VERSION,
            "decoder_revision": DECODER_REVISION,
            "dtype": self.pixel_dtype,
            "text_dtype": self.text_dtype,
            "size": asdict(self.framing),
            "video": asdict(self.timing) if self.timing else None,
        } | ({"resolutions": self.resolutions} if any(self.resolutions) else {})

    def would_make(self, media: Media) -> bool:
        """Whether the same file would give these rows again, under the same `rules`."""
        row, pads = media.rows[0], self.timing is not None and self.timing.repeat_last
        admitted = min(row.source) >= self.framing.min_source and (pads or not row.padded)
        return admitted and media.key == self.pixel_key

    def text_key(self, captions: Sequence[str], references: Sequence[Media] = ()) -> str:
        seen = [each.key for each in references if self.text_sees_references]
        return key_of(self._text_key, *captions, *seen)

    def reference_key(self, digest: str, cut: Cut) -> str:
        return key_of(self.pixel_key, self.rules, digest, f"{cut.width} {cut.height} {cut.box}")

    def cuts_caption(self, caption: str) -> bool:
        return self._encoder.cuts_caption(caption)

    def requests(self, source: Store, sample: Sample, resolution: int = 0) -> dict[str, Request]:
        """For each stream, as if it were the only one."""
        limit = self.spec.decoding.max_pixels
        framing = replace(self.framing, resolution=resolution or self.framing.resolution)
        return {
            stream: Request(file.location(source), framing, self.timing, limit, sample.id)
            for stream, file in zip(self.streams, sample.files, strict=True)
        }

    def picture_request(self, source: Store, file: SourcePath) -> Request:
        return Request(file.location(source), Framing(), None, self.spec.decoding.max_pixels)

    def reference_request(
        self, source: Store, file: SourcePath, target: Row | Cut, decoders: DecoderPool
    ) -> Request:
        """It opens the file, whose shape decides how it is fitted."""
        request = self.picture_request(source, file)
        size = ask_decoder(file, partial(decoders.survey, request)).size
        fitted = Framing((target.width, target.height), stretch=self.framing.stretch)
        multiple = self._encoder.geometry.multiple_of
        return replace(request, framing=reference_framing(size, target.source, fitted, multiple))

    def row_bytes(self, frames: int, height: int, width: int, caption: str) -> int:
        shapes = list(self._encoder.pixel_shapes(frames, height, width).values())
        shapes += shapes[:1] * len(self.source.references or ())  # of about the same area
        text_bytes = _BYTES.get(self.text_dtype, self._encoder.text_bytes)
        pixels = sum(map(math.prod, shapes)) * _BYTES[self.pixel_dtype]
        return pixels + self._encoder.text_floats(caption) * text_bytes

    def typical_sample_bytes(self) -> int:
        """Before any file is opened."""
        width, height = self.framing.size or (self.framing.resolution,) * 2
        frames, rows = 1, self.framing.crops * (1 + self.framing.flip)
        if self.timing:
            frames = self.timing.lengths[-1]
            if self.timing.window == "chunk":
                rows = self.timing.max_chunks or _ASSUMED_CHUNKS
        return (
            len(self.streams)
            * len(self.resolutions)
            * rows
            * self.row_bytes(frames, height, width, "word " * 80)
        )


def _framing(size: Size, encoder: Encoder) -> Framing:
    resolution, multiple = encoder.family.bucket
    needed = encoder.geometry.multiple_of
    given = {"width": size.width, "height": size.height, "multipleOf": size.multiple_of}
    for field, value in given.items():
        if value and value % needed:
            raise BadInput(
                "InvalidSize",
                f"size.{field} is {value}, but this {encoder.family.name} model takes multiples "
                f"of {needed}: use {max(1, round(value / needed)) * needed}.",
            )
    return Framing(
        size=(size.width, size.height) if size.width and size.height else None,
        resolution=size.resolution or max(size.resolutions or [resolution]),
        multiple_of=size.multiple_of or math.lcm(multiple, needed),
        stretch=size.fit == "stretch",
        min_source=size.min_source,
        crops=size.crops,
        flip=size.flip,
    )


def _text_dtype(spec: EncodeJobSpec, encoder: Encoder) -> str:
    """Under auto, an output whose text is in float32 stays so, and is not encoded again."""
    if spec.output.dtype != "auto":
        return spec.output.dtype
    earlier = read_descriptor(open_store(spec.output.path))
    was = earlier and earlier.recipe.get("text_dtype", earlier.recipe["dtype"])
    return "float32" if encoder.family.is_read_by_fastvideo or was == "float32" else "auto"


def _require_references(spec: EncodeJobSpec, encoder: Encoder) -> None:
    given, taken, name = (
        len(spec.source.references or ()),
        encoder.family.references,
        encoder.family.name,
    )
    if given < taken.start:
        message = (
            f"A {name} model edits a picture. Name it in source.references, as in "
            '["before/{name}"], and select the targets with source.include.'
        )
    elif given not in taken:
        most = f"at most {taken[-1]}" if taken[-1] else "none"
        message = f"source.references names {given} pictures, but a {name} model takes {most}."
    else:
        return
    raise BadInput("ModelInvalid", message)


def _require_lengths(lengths: Sequence[int], encoder: Encoder) -> None:
    step = encoder.geometry.temporal
    for frames in (each for each in lengths if (each - 1) % step):
        raise BadInput(
            "InvalidSize",
            f"video asks for {frames} frames, but this {encoder.family.name} model takes one more "
            f"than a multiple of {step}: use {frames - (frames - 1) % step}.",
        )
