"""A spec's options, settled for its model, and the keys that tell when a result is stale."""

import json
import math
from dataclasses import asdict
from typing import Any

from stoker_api.encode import EncodeJobSpec, Size
from stoker_api.protocol import BadInput
from stoker_worker.dataset.descriptor import UNNAMED
from stoker_worker.dataset.index import Media, key_of
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.media.request import Framing, Request, Timing
from stoker_worker.sources.sample import Sample
from stoker_worker.storage import Store

# Raise this when the same file would decode to other pixels: datasets are then encoded again.
DECODER_VERSION = 1
# Raise this when only some files would, and give those an `Alteration` that `revision.py` compares.
# Every file is then decoded again, but only those are encoded again.
DECODER_REVISION = 2

# Wan's gives 832x480 for 16:9.
_DEFAULT_BUCKETS = {"wan": (624, 32), "sd": (512, 64)}
_OTHER_BUCKETS = (1024, 64)
_ASSUMED_CHUNKS = 16


class Recipe:
    def __init__(self, spec: EncodeJobSpec, encoder: Encoder) -> None:
        self.spec, self._encoder = spec, encoder
        self.source, self.takes_video = spec.source, encoder.geometry.video
        # Sorted, since the API server does not keep a manifest's order.
        self.streams = sorted(spec.source.streams or [UNNAMED])
        self.framing = _framing(spec.size, encoder)
        video = spec.video
        self.timing = None
        if encoder.geometry.video:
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
        # These only choose among the files, so changing them keeps the others' latents.
        choosing = shaping["size"].pop("min_source"), timing.pop("repeat_last", 0)
        # These change some files' pixels, and only decoding a file shows whether it is one of them.
        self.rules = key_of(json.dumps([shaping.pop("decoder_revision"), timing.pop("max_fps", 0)]))
        self.pixel_key = key_of(json.dumps(shaping, sort_keys=True), encoder.pixel_key)
        self._text_key = key_of(encoder.text_key, spec.output.dtype)
        captions = spec.source.caption.model_dump_json(include={"key", "prefix", "missing"})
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
            "dtype": self.spec.output.dtype,
            "size": asdict(self.framing),
            "video": asdict(self.timing) if self.timing else None,
        }

    def would_make(self, media: Media) -> bool:
        """Whether the same file would give these rows again, under the same `rules`."""
        row, pads = media.rows[0], self.timing is not None and self.timing.repeat_last
        admitted = min(row.source) >= self.framing.min_source and (pads or not row.padded)
        return admitted and media.key == self.pixel_key

    def text_key(self, caption: str) -> str:
        return key_of(self._text_key, caption)

    def cuts_caption(self, caption: str) -> bool:
        return self._encoder.cuts_caption(caption)

    def requests(self, source: Store, sample: Sample) -> dict[str, Request]:
        """For each stream, as if it were the only one."""
        limit = self.spec.decoding.max_pixels
        return {
            stream: Request(source.resolve(file.path), self.framing, self.timing, limit, sample.id)
            for stream, file in zip(self.streams, sample.files, strict=True)
        }

    def row_bytes(self, frames: int, height: int, width: int, caption: str) -> int:
        shapes = self._encoder.pixel_shapes(frames, height, width).values()
        numbers = sum(map(math.prod, shapes)) + self._encoder.text_floats(caption)
        return numbers * (4 if self.spec.output.dtype == "float32" else 2)

    def typical_sample_bytes(self) -> int:
        """Before any file is opened."""
        width, height = self.framing.size or (self.framing.resolution,) * 2
        frames, rows = 1, self.framing.crops * (1 + self.framing.flip)
        if self.timing:
            frames = self.timing.lengths[-1]
            if self.timing.window == "chunk":
                rows = self.timing.max_chunks or _ASSUMED_CHUNKS
        return len(self.streams) * rows * self.row_bytes(frames, height, width, "word " * 80)


def _framing(size: Size, encoder: Encoder) -> Framing:
    resolution, multiple = _DEFAULT_BUCKETS.get(encoder.family.name, _OTHER_BUCKETS)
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
        resolution=size.resolution or resolution,
        multiple_of=size.multiple_of or math.lcm(multiple, needed),
        stretch=size.fit == "stretch",
        min_source=size.min_source,
        crops=size.crops,
        flip=size.flip,
    )
