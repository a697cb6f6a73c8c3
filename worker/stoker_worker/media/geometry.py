"""Which part of a picture is kept, and at what size."""

import math
import random

from stoker_worker.media.request import Box, Cut, Framing, Skipped, Unusable

_MAX_ASPECT = 4.0  # a panorama is cropped to this


def check_pixels(width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise Unusable(
            f"{width}x{height} is over the limit of {limit:,} pixels: raise decoding.maxPixels"
        )


def centre_cut(source: tuple[int, int], framing: Framing) -> Cut:
    if min(source) < framing.min_source:
        raise Skipped(f"{source[0]}x{source[1]} is below size.minSource, {framing.min_source}")
    width, height = size = framing.size or bucket(source, framing.resolution, framing.multiple_of)
    box = _place(source, _kept(source, size, framing.stretch), 0.5, 0.5)
    return Cut(width=width, height=height, source=source, box=box)


def bucket(source: tuple[int, int], resolution: int, multiple: int) -> tuple[int, int]:
    stretch = math.sqrt(min(max(source[0] / source[1], 1 / _MAX_ASPECT), _MAX_ASPECT))
    width, height = resolution * stretch, resolution / stretch
    return max(1, round(width / multiple)) * multiple, max(1, round(height / multiple)) * multiple


def extra_box(centre: Cut, seed: str, crop: int) -> Box:
    """Placed by fractions of the source, so that paired streams of any sizes stay aligned."""
    draws = random.Random(f"{seed}/{crop}")
    zoom = 0.85 + 0.1 * draws.random()
    left, top, right, bottom = centre.box
    kept = max(1, round((right - left) * zoom)), max(1, round((bottom - top) * zoom))
    return _place(centre.source, kept, draws.random(), draws.random())


def _kept(source: tuple[int, int], size: tuple[int, int], stretch: bool) -> tuple[int, int]:
    if stretch:
        return source
    scale = min(source[0] / size[0], source[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _place(source: tuple[int, int], kept: tuple[int, int], across: float, down: float) -> Box:
    left, top = int((source[0] - kept[0]) * across), int((source[1] - kept[1]) * down)
    return left, top, left + kept[0], top + kept[1]
