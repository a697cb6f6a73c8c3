"""One video frame as it is meant to be seen: upright, in square pixels, in 8-bit SDR RGB."""

import math
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from itertools import chain, groupby
from typing import NamedTuple

import av
import av.filter
import numpy as np
from PIL import Image

from stoker_worker.media import geometry
from stoker_worker.media.alterations import Alteration
from stoker_worker.media.colour import HDR_TRANSFERS, UNSPECIFIED, WIDE_PRIMARIES, over_white
from stoker_worker.media.request import Cut, Framing

_HD_SIDE = 720
_TILE = 256
_TONE_MAPPING = ":out_transfer=bt709:out_primaries=bt709:intent=perceptual"
_NARROWING = ":out_primaries=bt709:intent=relative_colorimetric"
# FFmpeg crops by moving each plane's pointer. Between two chroma samples that lands on a whole
# sample only in these formats. In others it lands inside one, or swaps U and V.
_CROPS_ANYWHERE = {"yuv420p", "yuvj420p", "yuva420p", "yuv422p", "yuvj422p", "yuva422p"}


class Picture(NamedTuple):
    """A decoded frame, with what PyAV does not say of it."""

    frame: av.VideoFrame
    pixel_aspect: Fraction
    pts: int | None
    duration: int | None
    alterations: frozenset[Alteration] = frozenset()  # on its way here


class Orientation(NamedTuple):
    """Applied in this order. An angle alone could not tell a turn from a mirrored turn."""

    transposed: bool = False
    mirrored: bool = False
    upended: bool = False

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "Orientation":
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)


class Renderer:
    """Renders the frames of one video, each by its own shape and tags."""

    def __init__(self, first: Picture, stretch: bool, untagged_color: str) -> None:
        self._orientation = Orientation.of(first.frame)
        self._stretch, self._untagged_color = stretch, untagged_color
        self.alterations: set[Alteration] = set()

    def upright_size(self, picture: Picture) -> tuple[int, int]:
        size = max(1, round(picture.frame.width * picture.pixel_aspect)), picture.frame.height
        return size[::-1] if self._orientation.transposed else size

    def render(self, picture: Picture, cut: Cut) -> np.ndarray:
        return _filtered(*self.prepare(picture, cut))

    def prepare(self, picture: Picture, cut: Cut) -> tuple[av.VideoFrame, list[str]]:
        """The frame to filter, and the filters. Turning comes last, when the pixels are fewest."""
        frame, colours = picture.frame, self._colour_options(picture.frame)
        self.alterations |= picture.alterations
        if flat := _flattened(frame, colours):
            self.alterations |= {Alteration.OVER_WHITE, Alteration.FLATTENED_FIRST}
            frame, colours = flat, ""
        size = (cut.height, cut.width) if self._orientation.transposed else (cut.width, cut.height)
        turns = zip(("transpose", "hflip", "vflip"), self._orientation, strict=True)
        return frame, [
            *self._cropping(frame, self._kept(picture, cut)),
            f"scale={size[0]}:{size[1]}:flags=bicubic{colours}",
            "format=rgb24",
            *(step for step, wanted in turns if wanted),
        ]

    def _kept(self, picture: Picture, cut: Cut) -> tuple[float, float]:
        """The share of the stored width and height that stays in the picture."""
        if (source := self.upright_size(picture)) != cut.source:
            self.alterations.add(Alteration.RESHAPED)
            framing = Framing((cut.width, cut.height), stretch=self._stretch)
            cut = geometry.centre_cut(source, framing)
        left, top, right, bottom = cut.box
        kept = (right - left) / source[0], (bottom - top) / source[1]
        return kept[::-1] if self._orientation.transposed else kept

    def _cropping(self, frame: av.VideoFrame, kept: tuple[float, float]) -> list[str]:
        width, height = max(1, round(frame.width * kept[0])), max(1, round(frame.height * kept[1]))
        left, top = (frame.width - width) // 2, (frame.height - height) // 2
        crop, layout = f"crop={width}:{height}:{left}:{top}:exact=1", frame.format
        chroma_step = 4 // layout.chroma_width(4)
        if left % chroma_step == 0 or layout.name in _CROPS_ANYWHERE:
            return [crop]
        self.alterations.add(Alteration.FULL_CHROMA)
        return ["format=yuv444p16le" if layout.components[0].bits > 8 else "format=yuv444p", crop]

    def _colour_options(self, frame: av.VideoFrame) -> str:
        if frame.color_trc in HDR_TRANSFERS:
            self.alterations.add(Alteration.TONE_MAPPED)
            return _TONE_MAPPING
        options = ""
        if frame.colorspace == UNSPECIFIED:
            options = f":in_color_matrix={self._untagged_color}"
            has_matrix = not frame.format.is_rgb and len(frame.format.components) >= 3
            is_hd = min(frame.width, frame.height) >= _HD_SIDE
            if has_matrix and is_hd and self._untagged_color == "bt601":
                self.alterations.add(Alteration.UNTAGGED_HD)
        if frame.color_primaries in WIDE_PRIMARIES:
            self.alterations.add(Alteration.RECOLOURED)
            options += _NARROWING
        return options


def deinterlace(pictures: Iterator[Picture]) -> Iterator[Picture]:
    """One frame for each frame. Those that are not flagged as interlaced pass as they are."""

    def kind(picture: Picture) -> str | None:
        return _source(picture.frame) if picture.frame.interlaced_frame else None

    for source, alike in groupby(pictures, kind):
        if source is None:
            yield from alike
            continue
        graph, waiting = _new_graph(source, "bwdif=mode=send_frame"), deque[Picture]()
        for picture in chain(alike, [None]):
            graph.vpush(picture and picture.frame)
            waiting += [picture] if picture else []
            with suppress(av.BlockingIOError, av.EOFError):  # it needs the next frame first
                while True:
                    frame, first = graph.vpull(), waiting.popleft()
                    alterations = first.alterations | {Alteration.DEINTERLACED}
                    yield first._replace(frame=frame, alterations=alterations)


def still_to_srgb(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """For a photo that is tagged as video is, such as a camera's HDR picture."""
    colours = _TONE_MAPPING if transfer in HDR_TRANSFERS else _NARROWING
    pixels = np.asarray(image)
    # In tiles of one size, since each new size would build the table of colours again.
    tiles = np.resize(pixels, (math.ceil(pixels.size / (3 * _TILE**2)), _TILE, _TILE, 3))
    for tile in tiles:
        frame = av.VideoFrame.from_ndarray(tile, "rgb24")
        frame.color_primaries, frame.color_trc = primaries, transfer
        tile[:] = _filtered(frame, [f"scale=iw:ih{colours}", "format=rgb24"])
    return Image.fromarray(np.resize(tiles, pixels.shape))


def _flattened(frame: av.VideoFrame, colours: str) -> av.VideoFrame | None:
    """Over white, if any of it is transparent. Scaling first would blend hidden colours in."""
    layout = frame.format
    if not (layout.has_palette or any(part.is_alpha for part in layout.components)):
        return None
    pixels = _filtered(frame, [f"scale=iw:ih:flags=bicubic{colours}", "format=rgba"])
    if pixels[..., 3].min() == 255:
        return None
    flat = over_white(Image.fromarray(pixels)).convert("RGB")
    return av.VideoFrame.from_ndarray(np.asarray(flat), "rgb24")


def _filtered(frame: av.VideoFrame, steps: list[str]) -> np.ndarray:
    graph = _kept_graph(_source(frame), *steps)
    graph.vpush(frame)
    return np.ascontiguousarray(graph.vpull().to_ndarray())


def _source(frame: av.VideoFrame) -> str:
    return (
        f"buffer=video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
        f":colorspace={frame.colorspace}:range={frame.color_range}"
    )


def _new_graph(*steps: str) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.threads = 1
    filters = [graph.add(*step.split("=", 1)) for step in (*steps, "buffersink")]
    graph.link_nodes(*filters).configure()
    return graph


_kept_graph = lru_cache(8)(_new_graph)  # a tone-mapping table takes seconds to build
