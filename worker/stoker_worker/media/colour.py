"""A picture's colours as sRGB, in which the models were trained."""

import io
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from PIL import ExifTags, Image, ImageChops, ImageCms

from stoker_worker.media.alterations import Alteration
from stoker_worker.media.source_file import SourceFile

# These are code points of ITU-T H.273, which video and the newer image formats share.
UNSPECIFIED = 2
HDR_TRANSFERS = (16, 18)  # PQ and HLG
WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3

_PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_HEADER_BYTES = 2**16
# Pillow passes on neither of these. Each is followed by the primaries and the transfer curve.
_CODE_POINTS = {
    "AVIF": re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL),
    "PNG": re.compile(rb"\0\0\0\x04cICP(.)(.)", re.DOTALL),
}
_ADOBE_GAMMA = 563 / 256
_ADOBE_TO_SRGB = [[1.39836, -0.39836, 0], [0, 1, 0], [0, -0.04293, 1.04293]]  # in linear light

Convert = Callable[[Image.Image], Image.Image]


class Colours(NamedTuple):
    """How to read one file's values."""

    alterations: frozenset[Alteration] = frozenset()
    convert: Convert | None = None
    mode: str = "RGB"  # what `convert` takes

    @classmethod
    def of(cls, image: Image.Image, file: SourceFile) -> "Colours":
        recoloured = frozenset({Alteration.RECOLOURED})
        primaries, transfer = _code_points(image, file)
        # No profile can describe HDR, so one that comes with it is only for older viewers.
        if (profile := image.info.get("icc_profile")) and transfer not in HDR_TRANSFERS:
            try:
                return _profile_colours(bytes(profile), Image.getmodebase(image.mode), image.mode)
            except (OSError, ImageCms.PyCMSError):
                return cls(frozenset({Alteration.UNREADABLE_PROFILE}))
        if primaries in WIDE_PRIMARIES or transfer in HDR_TRANSFERS:
            from stoker_worker.media.video_picture import still_to_srgb

            return cls(recoloured, partial(still_to_srgb, primaries=primaries, transfer=transfer))
        return cls(recoloured, _from_adobe_rgb) if _is_adobe_rgb(image) else cls()

    def to_srgb(self, image: Image.Image) -> Image.Image:
        """8 bits a channel, and no transparency."""
        if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these
            white = 1.0 if image.mode == "F" else 65535
            image = image.convert("F").point(lambda level: level * (255 / white) + 0.5).convert("L")
        if image.has_transparency_data:
            image = over_white(image)
        flat = image if image.mode == self.mode else image.convert(self.mode)
        return self.convert(flat) if self.convert else flat


def over_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


@lru_cache(16)  # a camera puts the same profile into every photo
def _profile_colours(data: bytes, base_mode: str, mode: str) -> Colours:
    profile = ImageCms.ImageCmsProfile(io.BytesIO(data))
    wanted = _PROFILE_MODES.get(profile.profile.xcolor_space)
    fitting = ["CMYK"] if mode == "CMYK" else ["RGB", "L"] if base_mode == "L" else ["RGB"]
    if wanted not in fitting or mode == "LAB":
        return Colours()  # left over from before a change of mode, so viewers pass it over too
    transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), wanted, "RGB")
    if wanted != "CMYK" and _changes_nothing(transform.apply, wanted):
        return Colours()
    return Colours(frozenset({Alteration.RECOLOURED}), transform.apply, wanted)


def _changes_nothing(convert: Convert, mode: str) -> bool:
    """True of the many profiles that describe sRGB, up to their rounding."""
    levels = range(0, 256, 51)
    grid = bytes(value for r in levels for g in levels for b in levels for value in (r, g, b))
    chart = Image.frombytes("RGB", (len(grid) // 3, 1), grid).convert(mode)
    return max(ImageChops.difference(convert(chart), chart.convert("RGB")).tobytes()) <= 2


def _code_points(image: Image.Image, file: SourceFile) -> tuple[int, int]:
    """The primaries and the transfer curve that a picture names, or zeros."""
    if tags := image.info.get("nclx_profile"):
        return tags["color_primaries"], tags["transfer_characteristics"]
    pattern = _CODE_POINTS.get(image.format or "")
    found = pattern and pattern.search(file.head(_HEADER_BYTES))
    return (ord(found[1]), ord(found[2])) if found else (0, 0)


def _is_adobe_rgb(image: Image.Image) -> bool:
    """A camera that is set to Adobe RGB says so in EXIF alone."""
    if image.format not in ("JPEG", "MPO"):
        return False
    exif = image.getexif()
    details = exif.get_ifd(ExifTags.IFD.Exif)
    if details.get(ExifTags.Base.ColorSpace) != 0xFFFF or ExifTags.IFD.Interop not in details:
        return False
    return exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"


def _from_adobe_rgb(image: Image.Image) -> Image.Image:
    import numpy as np  # which a decoder of images can start without

    light = (np.asarray(image, np.float32) / 255) ** _ADOBE_GAMMA
    light = (light @ np.array(_ADOBE_TO_SRGB, np.float32).T).clip(0, 1)
    values = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return Image.fromarray((values * 255).round().astype(np.uint8))
