"""A contact sheet. Each source picture stands beside what its latent decodes to, then its mask and
its references, above its caption."""

import math
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

from stoker_worker.dataset import Dataset, Variant
from stoker_worker.dataset.descriptor import data_key
from stoker_worker.dataset.index import Media
from stoker_worker.dataset.tensors import LATENT, MASK, reference_latents
from stoker_worker.media.location import locate
from stoker_worker.media.pool import DecoderPool
from stoker_worker.media.request import Request, Unusable
from stoker_worker.storage import Store

_TILE = 256
_LABEL = 20
_CAPTION_LINES = 3
_LINE = 14
_CHARACTER = 6  # about the width of one
_GAP = 12
_TILES_ACROSS = 6


def contact_sheet(
    dataset: Dataset, source: Store, samples: int, decode: Callable[[torch.Tensor], torch.Tensor]
) -> Image.Image:
    """Of samples spread over the dataset. A clip shows its first, middle and last frames."""
    strips = []
    with DecoderPool(60) as decoders:
        for variant, media in _spread(dataset, samples):
            row = dataset.read_stored(variant)
            tensors = {name: each.to_torch().float() for name, each in row.tensors.items()}
            decoded = decode(tensors[LATENT]).numpy()
            request = dataset.request_like(locate(source, media.file, media.version), variant.row)
            original = _first_clip(decoders, request)
            given = {"mask": (tensors[MASK] * 255).byte().numpy()} if MASK in tensors else {}
            for at, latent in enumerate(reference_latents(tensors)):
                given[f"reference {at + 1}"] = decode(latent)[0].numpy()
            for frame in sorted({0, len(decoded) // 2, len(decoded) - 1}):
                label = media.file + (f", frame {frame}" if variant.row.video else "")
                label += " (source not readable)" * (original is None)
                before = None if original is None else original[min(frame, len(original) - 1)]
                tiles = [(label[-80:], before), ("", decoded[frame]), *given.items()]
                strips.append(_strip(tiles, row.caption))
    width, height = max(each.width for each in strips) + _GAP, strips[0].height + _GAP
    across = max(1, min(len(strips), _TILES_ACROSS // (width // _TILE)))
    sheet = Image.new("RGB", (across * width, math.ceil(len(strips) / across) * height), "white")
    for number, strip in enumerate(strips):
        sheet.paste(strip, (number % across * width, number // across * height))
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


def _strip(tiles: list[tuple[str, np.ndarray | None]], caption: str) -> Image.Image:
    size = len(tiles) * _TILE, _LABEL + _TILE + _CAPTION_LINES * _LINE + 4
    strip = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(strip)
    for at, (label, pixels) in enumerate(tiles):
        if pixels is not None:
            picture = ImageOps.contain(Image.fromarray(pixels), (_TILE, _TILE))
            strip.paste(picture, (at * _TILE, _LABEL))
        draw.text((at * _TILE + 2, 4), label, fill="black")
    text = " | ".join(caption.splitlines())
    lines = textwrap.wrap(text, strip.width // _CHARACTER, max_lines=_CAPTION_LINES)
    for at, line in enumerate(lines):
        draw.text((2, _LABEL + _TILE + 2 + at * _LINE), line, fill="black")
    return strip
