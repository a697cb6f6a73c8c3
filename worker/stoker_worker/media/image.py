"""Images, still and animated, through Pillow."""

import math
from collections.abc import Iterator
from dataclasses import replace

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from stoker_worker.media import geometry
from stoker_worker.media.alterations import Alteration
from stoker_worker.media.colour import Colours
from stoker_worker.media.request import Cut, Request, suffix_of
from stoker_worker.media.source_file import SourceFile
from stoker_worker.media.windows import Frame

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "QOI")
_HEIF_BRANDS = {
    f"ftyp{brand}".encode() for brand in ("heic", "heix", "heim", "heis", "mif1", "msf1")
}
_QUARTER_TURNS = (5, 6, 7, 8)  # of EXIF's orientations
# A JPEG is shrunk as it is decoded, but only to this multiple of its final size.
_DRAFT_MARGIN = 1.5
_DEFAULT_FRAME_MILLISECONDS = 100  # what browsers show for a delay of zero


def open_image(file: SourceFile, request: Request) -> Image.Image | None:
    """Reads only the header. None if this is no image."""
    Image.MAX_IMAGE_PIXELS = None  # our own limit applies
    formats = list(_FORMATS)
    if suffix_of(request.location) in (".tga", ".dib"):  # these have no signature to go by
        formats += ["TGA", "DIB"]
    if file.head(12)[4:] in _HEIF_BRANDS:
        from pillow_heif import register_heif_opener

        register_heif_opener(depth_images=False, aux_images=False, decode_threads=1)
        formats.append("HEIF")
    try:
        image = Image.open(file, formats=formats)  # type: ignore[arg-type]
    except UnidentifiedImageError:
        return None
    geometry.check_pixels(*image.size, request.max_pixels)
    return image


def is_animated(image: Image.Image) -> bool:
    # A camera's JPEG or TIFF may hold several pictures too, but they are not frames.
    return image.format in ("GIF", "WEBP", "PNG", "AVIF") and getattr(image, "is_animated", False)


class Still:
    """A photo, or the first frame of an animation."""

    def __init__(self, image: Image.Image, file: SourceFile) -> None:
        self._image, self._colours = image, Colours.of(image, file)
        # Pillow turns a TIFF itself.
        orientation = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation)
        self.size = image.size[::-1] if orientation in _QUARTER_TURNS else image.size

    def cuts(self, request: Request) -> list[Cut]:
        alterations = self._colours.alterations
        if is_animated(self._image):
            alterations |= {Alteration.FIRST_FRAME}
        if _is_transparent(self._image):
            alterations |= {Alteration.OVER_WHITE}
        centre = geometry.centre_cut(self.size, request.framing)
        centre = replace(centre, alterations=tuple(sorted(alterations)))
        crops = [centre] + [
            replace(centre, crop=crop, box=geometry.extra_box(centre, request.seed, crop))
            for crop in range(1, request.framing.crops)
        ]
        flips = (False, True) if request.framing.flip else (False,)
        return [replace(cut, flip=flip) for cut in crops for flip in flips]

    def pictures(self, request: Request) -> Iterator[tuple[Cut, bytes]]:
        image, cuts = self._image, self.cuts(request)
        scale = _DRAFT_MARGIN * max(_scale(cut) for cut in cuts)
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        ImageOps.exif_transpose(image, in_place=True)
        upright = self._colours.to_srgb(image)
        for cut in cuts:
            if not cut.flip:
                fitted = _fit(upright, cut)
            yield cut, (ImageOps.mirror(fitted) if cut.flip else fitted).tobytes()


def _is_transparent(image: Image.Image) -> bool:
    """Many pictures have an alpha channel and make no use of it."""
    if not image.has_transparency_data:
        return False
    with_alpha = image if "A" in image.getbands() else image.convert("RGBA")
    return with_alpha.getchannel("A").getextrema() != (255, 255)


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
        self._colours = Colours.of(image, file)
        self.size = image.size
        self.stated_fps: float | None = None
        self.alterations = set(self._colours.alterations)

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
        if _is_transparent(frame.picture):
            self.alterations.add(Alteration.OVER_WHITE)
        return _fit(self._colours.to_srgb(frame.picture), cut).tobytes()

    def foresee(self, cut: Cut) -> None:
        self.render(next(self.frames()), cut)
