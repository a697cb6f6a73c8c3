"""From one media file to its clips. This runs inside a decoder process."""

from collections.abc import Iterator
from typing import BinaryIO

from PIL import Image

from stoker_worker.media import geometry, image, windows
from stoker_worker.media.pixels import new_pixel_file
from stoker_worker.media.recipe import (
    IMAGE_SUFFIXES,
    NO_VIDEO,
    Cut,
    Request,
    Skipped,
    Unusable,
    suffix_of,
)
from stoker_worker.media.source_file import SourceFile


def decode(file: SourceFile, request: Request) -> Iterator[tuple[Cut, BinaryIO]]:
    opened = _open(file, request)
    if isinstance(opened, Image.Image):
        for cut, data in image.stills(opened, request):
            pixels = new_pixel_file()
            pixels.write(data)
            yield cut, pixels
    elif request.timing:
        cut = geometry.centre_cut(opened.size, request.framing)
        yield from windows.clips(opened, cut, request.timing, request.max_frames)


def probe(file: SourceFile, request: Request) -> list[Cut]:
    """The shapes that `decode` will give, at a fraction of its cost."""
    opened = _open(file, request)
    if isinstance(opened, Image.Image):
        return image.still_cuts(opened, request)
    assert request.timing
    cut = geometry.centre_cut(opened.size, request.framing)
    return windows.expected_cuts(opened, cut, request.timing)


def _open(file: SourceFile, request: Request) -> Image.Image | windows.Movie:
    """By content, since downloads often have the wrong extension."""
    if not file.size:
        raise Unusable("the file is empty")
    if picture := image.open_image(file, request.max_pixels):
        if request.timing and image.is_animated(picture):
            return image.Animation(picture, file, request.max_pixels)
        return picture
    if suffix_of(request.location) in IMAGE_SUFFIXES:
        raise Unusable("damaged, or not an image")
    if request.timing is None:
        raise Skipped(NO_VIDEO)
    from stoker_worker.media.video import Video  # FFmpeg triples the time a decoder takes to start

    return Video(file, request.max_pixels, request.timing.untagged_color)
