"""From one media file to its clips. This runs inside a decoder process."""

from collections.abc import Iterator
from typing import BinaryIO

from stoker_worker.media import geometry, image, windows
from stoker_worker.media.alterations import Alteration
from stoker_worker.media.pairing import PairedMovie, seconds_of
from stoker_worker.media.pixels import new_pixel_file
from stoker_worker.media.request import (
    IMAGE_SUFFIXES,
    NO_VIDEO,
    Cut,
    Request,
    Skipped,
    Survey,
    Unusable,
    suffix_of,
)
from stoker_worker.media.source_file import SourceFile


def decode(file: SourceFile, request: Request) -> Iterator[tuple[Cut, BinaryIO]]:
    opened = _open(file, request)
    if isinstance(opened, image.Still):
        for cut, data in opened.pictures(request):
            pixels = new_pixel_file()
            pixels.write(data)
            yield cut, pixels
    else:
        yield from _clipper(opened, request).clips()


def probe(file: SourceFile, request: Request) -> list[Cut]:
    """The cuts that `decode` will give, as far as headers and a first frame show them."""
    opened = _open(file, request)
    if isinstance(opened, image.Still):
        return opened.cuts(request)
    return _clipper(opened, request).expected_cuts()


def survey(file: SourceFile, request: Request) -> Survey:
    opened = _open(file, request)
    return Survey(opened.size, None if isinstance(opened, image.Still) else windows.rate_of(opened))


def measure(file: SourceFile, request: Request) -> float:
    """How long a video lasts, up to the seconds of the request's pairing."""
    opened = _open(file, request)
    assert request.pairing and not isinstance(opened, image.Still)
    return seconds_of(opened, request.pairing.seconds)


def _clipper(movie: windows.Movie, request: Request) -> windows.Clipper:
    assert request.timing
    cut = geometry.centre_cut(movie.size, request.framing)
    if request.framing.crops > 1 or request.framing.flip:
        movie.alterations.add(Alteration.NO_VARIANTS)
    paired = PairedMovie(movie, request.pairing) if request.pairing else movie
    return windows.Clipper(paired, cut, request.timing)


def _open(file: SourceFile, request: Request) -> image.Still | windows.Movie:
    """By content, since downloads often have the wrong extension."""
    if not file.size:
        raise Unusable("the file is empty")
    if picture := image.open_image(file, request):
        if request.timing and image.is_animated(picture):
            return image.Animation(picture, file, request.max_pixels)
        return image.Still(picture, file)
    if suffix_of(request.location) in IMAGE_SUFFIXES:
        raise Unusable("damaged, or not an image")
    if request.timing is None:
        raise Skipped(NO_VIDEO)
    from stoker_worker.media.video import (
        VideoFile,
    )  # FFmpeg triples the time a decoder takes to start

    return VideoFile(file, request)
