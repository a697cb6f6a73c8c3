"""What a decoder is asked for, and what it answers. Decoders import this, so it stays light."""

import posixpath
from dataclasses import dataclass

IMAGE_SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".apng",
        ".webp",
        ".gif",
        ".bmp",
        ".tif",
        ".tiff",
        ".avif",
        ".jp2",
    ]
)
VIDEO_SUFFIXES = frozenset(
    [
        ".mp4",
        ".m4v",
        ".mov",
        ".mkv",
        ".webm",
        ".avi",
        ".mpg",
        ".mpeg",
        ".ts",
        ".mts",
        ".m2ts",
        ".wmv",
        ".flv",
        ".3gp",
        ".ogv",
        ".mxf",
        ".y4m",
    ]
)
# Listed, so that they are reported rather than passed over.
UNSUPPORTED_SUFFIXES = frozenset(
    [".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"]
)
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


@dataclass(frozen=True)
class Request:
    location: str
    framing: Framing
    timing: Timing | None  # None for a model that takes only images
    max_pixels: int
    seed: str = ""  # places an image's extra crops
    max_frames: int | None = None  # over all chunks, to match a shorter stream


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


@dataclass(frozen=True)
class Digest:
    hash: str
    blocks: list[tuple[int, int]]  # the ranges of blocks that it covers; empty for all
