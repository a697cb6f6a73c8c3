"""What a decoder is asked for, and what it answers. Decoders import this, so it stays light."""

import posixpath
from dataclasses import dataclass


def _suffixes(*groups: str) -> frozenset[str]:
    return frozenset(f".{name}" for group in groups for name in group.split())


IMAGE_SUFFIXES = _suffixes(
    "jpg jpeg jpe jfif mpo png apng webp gif bmp dib tif tiff avif heic heif hif",
    "jp2 j2k jpf jpx tga pbm pgm ppm pnm qoi",
)
VIDEO_SUFFIXES = _suffixes(
    "mp4 m4v mov qt 3gp 3g2 f4v mkv webm avi divx wmv asf flv ogv ogm rm rmvb",
    "mpg mpeg mpe m1v m2v vob ts mts m2t m2ts dv mxf nut ivf y4m",
)
# Listed, so that each is reported as a skipped sample.
UNSUPPORTED_SUFFIXES = _suffixes("jxl exr dng cr2 cr3 nef arw raf orf rw2 pef srw")
MAX_CHUNKS = 256  # a sample's rows are held in memory until all are encoded
NO_VIDEO = "is a video, and this model encodes only images"

Box = tuple[int, int, int, int]  # left, top, right, bottom


def suffix_of(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


class Unusable(Exception):
    """A file that gives no rows. The message says why."""


class Skipped(Unusable):
    """A good file that the recipe leaves out."""


@dataclass(frozen=True)
class Framing:
    size: tuple[int, int] | None = None  # width and height; without it, aspect buckets
    resolution: int = 1024
    multiple_of: int = 64
    stretch: bool = False
    min_source: int = 0
    crops: int = 1
    flip: bool = False


@dataclass(frozen=True)
class Timing:
    lengths: tuple[int, ...]  # ascending
    fps: float | None = None
    window: str = "head"
    max_chunks: int | None = None
    repeat_last: bool = False
    untagged_color: str = "bt601"
    max_fps: float | None = None  # without `fps`, a faster video is resampled to this


@dataclass(frozen=True)
class Pairing:
    """The frame rate and the span of time that all of a sample's videos share."""

    fps: float
    seconds: float
    is_longer: bool = False  # this video goes on past that span


@dataclass(frozen=True)
class Survey:
    """What must be known of each of a sample's files before any is cut."""

    size: tuple[int, int]  # upright, in square pixels
    fps: float | None  # None for a still image


@dataclass(frozen=True)
class Request:
    location: str
    framing: Framing
    timing: Timing | None  # None for a model that takes only images
    max_pixels: int
    seed: str = ""  # places an image's extra crops
    pairing: Pairing | None = None


@dataclass(frozen=True, kw_only=True)
class Cut:
    """Where a clip's pixels came from."""

    width: int
    height: int
    source: tuple[int, int]
    box: Box
    frames: int = 1
    padded: bool = False  # its last frame was repeated
    crop: int = 0
    flip: bool = False
    video: bool = False
    chunk: int | None = None
    start: float = 0.0
    fps: float = 0.0
    alterations: tuple[str, ...] = ()
    picks: str = ""  # a hash of the frames' times, if the model's rate or a pairing chose them


@dataclass(frozen=True)
class Digest:
    hash: str
    blocks: list[tuple[int, int]]  # the ranges of blocks that it covers; empty for all
