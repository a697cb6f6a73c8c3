"""A contact sheet: source pictures on the left, and what their latents decode to on the right."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

from stoker_worker.dataset import Dataset, Variant
from stoker_worker.dataset.descriptor import data_key
from stoker_worker.dataset.index import Media
from stoker_worker.dataset.parquet import LATENT
from stoker_worker.media.pool import DecoderPool
from stoker_worker.media.request import Request, Unusable
from stoker_worker.storage import Store

_TILE = 256
_LABEL = 20
_GAP = 12
_PAIRS_ACROSS = 3


def contact_sheet(
    dataset: Dataset, source: Store, samples: int, decode: Callable[[torch.Tensor], torch.Tensor]
) -> Image.Image:
    """Of samples spread over the dataset. A clip shows its first, middle and last frames."""
    pairs = []
    with DecoderPool(60) as decoders:
        for variant, media in _spread(dataset, samples):
            decoded = decode(dataset.read(variant)[LATENT].float()).numpy()
            request = dataset.request_like(source.resolve(media.file), variant.row)
            original = _first_clip(decoders, request)
            for frame in sorted({0, len(decoded) // 2, len(decoded) - 1}):
                label = media.file + (f", frame {frame}" if variant.row.video else "")
                if original is None:
                    pairs.append(_pair(None, decoded[frame], f"{label} (source not readable)"))
                else:
                    pairs.append(
                        _pair(original[min(frame, len(original) - 1)], decoded[frame], label)
                    )
    width, height = 2 * _TILE + _GAP, _TILE + _LABEL + _GAP
    across = min(len(pairs), _PAIRS_ACROSS)
    sheet = Image.new("RGB", (across * width, math.ceil(len(pairs) / across) * height), "white")
    for number, pair in enumerate(pairs):
        sheet.paste(pair, (number % across * width, number // across * height))
    return sheet


def _spread(dataset: Dataset, samples: int) -> Iterator[tuple[Variant, Media]]:
    total = dataset.descriptor.samples.encoded
    wanted = {number * total // samples for number in range(samples)}
    encoded = ((part, r) for part in dataset.parts() for r in part.records if r.streams)
    for number, (part, record) in enumerate(encoded):
        for stream, media in record.streams.items() if number in wanted else ():
            yield Variant(record.id, data_key(stream, part.name), media.rows[0]), media


def _first_clip(decoders: DecoderPool, request: Request) -> np.ndarray | None:
    clips: list[np.ndarray] = []
    with suppress(Unusable):
        decoders.decode(request, lambda _, pixels: clips.append(pixels))
    return clips[0] if clips else None


def _pair(original: np.ndarray | None, decoded: np.ndarray, label: str) -> Image.Image:
    pair = Image.new("RGB", (2 * _TILE, _TILE + _LABEL), "white")
    for left, pixels in ((0, original), (_TILE, decoded)):
        if pixels is not None:
            pair.paste(ImageOps.contain(Image.fromarray(pixels), (_TILE, _TILE)), (left, _LABEL))
    ImageDraw.Draw(pair).text((2, 4), label[-80:], fill="black")
    return pair
