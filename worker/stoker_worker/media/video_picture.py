"""One video frame as it is meant to be seen: upright, in square pixels, in 8-bit SDR RGB."""

import struct
from functools import lru_cache
from typing import NamedTuple

import av
import av.filter
import numpy as np
from PIL import Image

from stoker_worker.media import image
from stoker_worker.media.recipe import Cut

_UNSPECIFIED = 2
_HDR_TRANSFERS = (16, 18)  # PQ and HLG


class Orientation(NamedTuple):
    """Applied in this order. An angle alone could not tell a turn from a mirrored turn."""

    transposed: bool = False
    mirrored: bool = False
    upended: bool = False

    @classmethod
    def of(cls, picture: av.VideoFrame) -> "Orientation":
        matrix = picture.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)


def to_rgb(
    picture: av.VideoFrame, cut: Cut, orientation: Orientation, untagged_color: str
) -> np.ndarray:
    layout = picture.format
    has_alpha = layout.has_palette or any(part.is_alpha for part in layout.components)
    graph = _graph(
        f"buffer=video_size={picture.width}x{picture.height}:pix_fmt={layout.name}:time_base=1/1"
        f":colorspace={picture.colorspace}:range={picture.color_range}",
        *_fitting(picture, cut, orientation, untagged_color),
        "format=rgba" if has_alpha else "format=rgb24",
        *(
            step
            for step, wanted in zip(("transpose", "hflip", "vflip"), orientation, strict=True)
            if wanted
        ),
    )
    graph.vpush(picture)
    pixels = np.ascontiguousarray(graph.vpull().to_ndarray())
    return np.asarray(image.to_rgb(Image.fromarray(pixels))) if has_alpha else pixels


def _fitting(
    picture: av.VideoFrame, cut: Cut, orientation: Orientation, untagged_color: str
) -> list[str]:
    """Crop and scale in the stored orientation, so that turning handles the fewest pixels."""
    left, top, right, bottom = cut.box
    kept, size = (
        ((right - left) / cut.source[0], (bottom - top) / cut.source[1]),
        (cut.width, cut.height),
    )
    if orientation.transposed:
        kept, size = kept[::-1], size[::-1]
    width, height = max(1, round(picture.width * kept[0])), max(1, round(picture.height * kept[1]))
    corner = f"{(picture.width - width) // 2}:{(picture.height - height) // 2}"
    scale = f"scale={size[0]}:{size[1]}:flags=bicubic"
    if picture.color_trc in _HDR_TRANSFERS:
        scale += ":out_transfer=bt709:out_primaries=bt709:intent=perceptual"  # tone mapping
    elif picture.colorspace == _UNSPECIFIED:
        scale += f":in_color_matrix={untagged_color}"
    return [f"crop={width}:{height}:{corner}:exact=1", scale]


@lru_cache(8)  # a tone-mapping table takes seconds to build
def _graph(*steps: str) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.threads = 1
    filters = [graph.add(*step.split("=", 1)) for step in (*steps, "buffersink")]
    graph.link_nodes(*filters).configure()
    return graph
