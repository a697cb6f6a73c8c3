"""Images, still and animated, through Pillow."""

import math
from collections.abc import Iterator
from dataclasses import replace

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from stoker_worker.media import geometry
from stoker_worker.media.recipe import Cut, Request
from stoker_worker.media.source_file import SourceFile
from stoker_worker.media.windows import Frame

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000")
# A JPEG is shrunk as it is decoded, but only to this multiple of its final size.
_DRAFT_MARGIN = 1.5
_DEFAULT_FRAME_MILLISECONDS = 100  # what browsers show for a delay of zero


def open_image(file: SourceFile, max_pixels: int) -> Image.Image | None:
    """Reads only the header. None if this is no image."""
    Image.MAX_IMAGE_PIXELS = None  # our own limit applies
    try:
        image = Image.open(file, formats=_FORMATS)  # type: ignore[arg-type]
    except UnidentifiedImageError:
        return None
    geometry.check_pixels(*image.size, max_pixels)
    return image


def is_animated(image: Image.Image) -> bool:
    # A camera's JPEG or TIFF may hold several pictures too, but they are not frames.
    return image.format in ("GIF", "WEBP", "PNG", "AVIF") and getattr(image, "is_animated", False)


def still_cuts(image: Image.Image, request: Request) -> list[Cut]:
    # Pillow turns a TIFF itself.
    turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (
        5,
        6,
        7,
        8,
    )
    centre = geometry.centre_cut(image.size[::-1] if turned else image.size, request.framing)
    crops = [centre] + [
        replace(centre, crop=crop, box=geometry.extra_box(centre, request.seed, crop))
        for crop in range(1, request.framing.crops)
    ]
    flips = (False, True) if request.framing.flip else (False,)
    return [replace(cut, flip=flip) for cut in crops for flip in flips]


def stills(image: Image.Image, request: Request) -> Iterator[tuple[Cut, bytes]]:
    cuts = still_cuts(image, request)
    scale = _DRAFT_MARGIN * max(_scale(cut) for cut in cuts)
    image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    ImageOps.exif_transpose(image, in_place=True)
    upright = to_rgb(image)
    for cut in cuts:
        if not cut.flip:
            fitted = _fit(upright, cut)
        yield cut, (ImageOps.mirror(fitted) if cut.flip else fitted).tobytes()


def to_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB, over white where it is transparent."""
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these
        white = 1.0 if image.mode == "F" else 65535
        image = image.convert("F").point(lambda level: level * (255 / white) + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _scale(cut: Cut) -> float:
    left, top, right, bottom = cut.box
    return max(cut.width / (right - left), cut.height / (bottom - top))


def _fit(image: Image.Image, cut: Cut) -> Image.Image:
    left, top, right, bottom = cut.box
    (width, height), (full_width, full_height) = image.size, cut.source
    box = (
        left * width / full_width,
        top * height / full_height,
        right * width / full_width,
        bottom * height / full_height,
    )
    return image.resize((cut.width, cut.height), Image.Resampling.LANCZOS, box, reducing_gap=3.0)


class Animation:
    """An animated GIF, WebP, PNG or AVIF, as a `Movie`."""

    def __init__(self, image: Image.Image, file: SourceFile, max_pixels: int) -> None:
        self._image, self._file, self._max_pixels = image, file, max_pixels
        self.size = image.size

    def frames(self) -> Iterator[Frame]:
        time = 0.0
        for number in range(getattr(self._image, "n_frames", 1)):
            self._image.seek(number)
            geometry.check_pixels(*self._image.size, self._max_pixels)
            self._image.load()
            self._file.on_progress()
            duration = (self._image.info.get("duration") or _DEFAULT_FRAME_MILLISECONDS) / 1000
            yield Frame(time, duration, self._image.copy())
            time += duration

    def timeline(self) -> Iterator[Frame]:
        return (frame._replace(picture=None) for frame in self.frames())

    def frames_from(self, times: list[float]) -> Iterator[Frame]:
        return self.frames()

    def render(self, frame: Frame, cut: Cut) -> bytes:
        return _fit(to_rgb(frame.picture), cut).tobytes()
