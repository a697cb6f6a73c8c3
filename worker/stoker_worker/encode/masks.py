"""A sample's mask, cropped and flipped as each of its rows is, at the size of their latents."""

from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image, ImageOps

from stoker_worker.dataset.index import Row
from stoker_worker.dataset.parquet import StoredTensor
from stoker_worker.media.pool import DecoderPool
from stoker_worker.media.request import NO_VIDEO, Cut, Framing, Request
from stoker_worker.sources.sample import Excluded, SourcePath, ask_decoder

_SAME_SHAPE = 0.02


def mask_request(
    request: Request, file: SourcePath, target: Row | Cut, decoders: DecoderPool
) -> Request:
    """For the mask at its own size, since a decoder's scaling would blur its black."""
    try:
        width, height = ask_decoder(file, partial(decoders.survey, request)).size
    except Excluded as problem:
        reason = "a mask must be a still picture" if problem.reason == NO_VIDEO else problem.reason
        raise Excluded("failed", file.path, reason) from None
    if abs(width * target.source[1] / (height * target.source[0]) - 1) > _SAME_SHAPE:
        own = "x".join(map(str, target.source))
        reason = f"the mask is {width}x{height}, which is not the shape of its {own} picture"
        raise Excluded("failed", file.path, reason)
    return replace(request, framing=Framing((width, height)))


def mask_cells(pixels: np.ndarray, rows: list[Row], pixels_to_a_cell: int) -> list[StoredTensor]:
    mask = Image.fromarray(pixels).convert("L").convert("F")
    return [_cells(mask, row, pixels_to_a_cell) for row in rows]


def _cells(mask: Image.Image, row: Row, pixels_to_a_cell: int) -> StoredTensor:
    """[H, W]: how much of each cell of the latent counts."""
    scales = [mask.width / row.source[0], mask.height / row.source[1]] * 2
    limits = mask.size * 2
    left, top, right, bottom = map(min, np.multiply(row.box, scales), limits)
    size = row.width // pixels_to_a_cell, row.height // pixels_to_a_cell
    cells = mask.resize(size, Image.Resampling.BOX, (left, top, right, bottom))
    values = np.asarray(ImageOps.mirror(cells) if row.flip else cells) / np.float32(255)
    return StoredTensor(values.tobytes(), values.shape, "float32")
