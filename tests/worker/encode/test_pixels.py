"""A file's pixels are those that the ffmpeg command and Pillow give, whatever varies together."""

import random

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from stoker_worker.media.request import Unusable
from support.encoding import ffmpeg, picture
from support.inputs import real_input
from support.media import (
    GAMUTS,
    clips,
    cut_out,
    difference,
    ffmpeg_pixels,
    film,
    icc_profile,
    in_gamut,
    needs_ffmpeg,
    on_white,
    pixels_of,
    turned,
)

X264 = ["-c:v", "libx264", "-crf", 4, "-preset", "ultrafast"]
CODINGS = [
    *(("mp4", f"yuv{chroma}p{bits}", X264) for chroma in (420, 422, 444) for bits in ("", "10le")),
    ("mov", "yuv422p10le", ["-c:v", "prores_ks"]),
    *(
        ("mkv", layout, ["-c:v", "ffv1"])
        for layout in ("yuv411p", "yuv440p", "yuv420p12le", "yuv422p16le", "gray", "gbrp10le")
    ),
    *(("nut", layout, ["-c:v", "rawvideo"]) for layout in ("nv12", "nv21", "uyvy422", "bgr24")),
]
MATRICES = {"smpte170m": "bt601", "bt709": "bt709", "bt2020nc": "bt2020"}


def target_of(dice):
    return (16 * dice.randint(5, 12), 16 * dice.randint(5, 12)), dice.random() < 0.2


def fitted(image, size, stretch, method):
    return np.asarray(image.resize(size, method) if stretch else ImageOps.fit(image, size, method))


@needs_ffmpeg
@pytest.mark.parametrize("seed", range(2 * len(CODINGS)))
def test_any_video_at_any_size(tmp_path, seed):
    dice, (suffix, layout, codec) = random.Random(seed), CODINGS[seed % len(CODINGS)]
    stored, matrix, tags = (4 * dice.randint(50, 110), 4 * dice.randint(40, 80)), "bt601", []
    if layout.startswith("yuv") and dice.random() < 0.8:
        tag, level = (
            dice.choice(list(MATRICES)),
            dice.choice(["tv", "tv" if suffix == "mov" else "pc"]),
        )
        matrix, tags = MATRICES[tag], ["-colorspace", tag, "-color_range", level]
        tags += ["-color_primaries", "bt709", "-color_trc", "bt709"]  # or QuickTime gets no tags
        tags += ["-vf", f"scale=out_color_matrix={matrix}:out_range={level}"]
    path = film(tmp_path / f"a.{suffix}", picture(seed, *stored), *tags, *codec, "-pix_fmt", layout)
    exact = f"scale=in_color_matrix={matrix}:flags=bicubic+accurate_rnd+full_chroma_int"
    upright = Image.fromarray(ffmpeg_pixels(path, stored, 1, exact)[0])
    if suffix in ("mp4", "mov"):
        degrees, mirrored = dice.choice([0, 90, 180, 270]), dice.random() < 0.3
        path, upright = turned(path, degrees, mirrored), upright.rotate(degrees, expand=True)
        upright = ImageOps.mirror(upright) if mirrored else upright
    for size, stretch in (target_of(dice) for _ in range(8)):
        expected = fitted(upright, size, stretch, Image.Resampling.BICUBIC)
        assert difference(pixels_of(path, size, stretch=stretch)[0], expected) < 3, size


@needs_ffmpeg
def test_colours_that_only_the_container_names(tmp_path):
    tags = ["-colorspace", "bt709", "-color_primaries", "bt709", "-color_trc", "bt709"]
    options = ["-vf", "scale=out_color_matrix=bt709,setparams=colorspace=unknown", *tags]
    image = Image.new("RGB", (32, 32), (200, 40, 60))
    path = film(tmp_path / "a.mov", image, *options, "-c:v", "prores_ks")
    assert difference(pixels_of(path)[0], np.asarray(image)) < 2


@pytest.mark.parametrize("seed", range(42))
def test_any_photo_at_any_size(tmp_path, seed):
    dice, suffix = random.Random(seed), ["png", "jpg", "webp", "tiff", "avif", "heic"][seed % 6]
    upright = stored = picture(seed, dice.randint(100, 400), dice.randint(100, 400))
    options = {"quality": 100, "subsampling": "4:4:4"} if suffix in ("jpg", "avif") else {}
    options |= {"webp": {"lossless": True}, "heic": {"quality": -1, "chroma": 444}}.get(suffix, {})
    if gamut := dice.choice([None, *GAMUTS]):
        stored, options["icc_profile"] = in_gamut(upright, gamut), icc_profile(gamut)
    if suffix != "jpg" and dice.random() < 0.3:
        stored, upright = cut_out(stored), on_white(cut_out(upright))
    orientation, degrees = dice.choice([(1, 0), (3, 180), (6, 90), (8, 270)])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pillow_heif.register_heif_opener()
    path = tmp_path / f"photo.{suffix}"
    stored.rotate(degrees, expand=True).save(path, exif=exif.tobytes(), **options)
    for size, stretch in (target_of(dice) for _ in range(3)):
        expected = fitted(upright, size, stretch, Image.Resampling.LANCZOS)
        assert difference(pixels_of(path, size, stretch=stretch)[0], expected) < 2.5, size


def test_a_profile_of_srgb_changes_no_pixel(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    picture(0).save(tmp_path / "a.png", icc_profile=profile)
    ((cut, pixels),) = clips(tmp_path / "a.png")
    assert np.array_equal(pixels[0], picture(0))
    assert not cut.alterations


def test_a_damaged_profile_is_named_and_passed_over(tmp_path):
    picture(0).save(tmp_path / "a.png", icc_profile=icc_profile("p3")[:140])
    ((cut, pixels),) = clips(tmp_path / "a.png")
    assert np.array_equal(pixels[0], picture(0))
    assert cut.alterations == ("unreadableProfile",)


def test_adobe_rgb_that_only_exif_names(tmp_path):
    exif = Image.Exif()
    interop = {ExifTags.Interop.InteropIndex: "R03"}
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: interop}
    in_gamut(picture(0), "adobe").save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    assert difference(pixels_of(tmp_path / "a.jpg")[0], np.asarray(picture(0))) < 1.5


@needs_ffmpeg
@pytest.mark.parametrize(("primaries", "code"), [("smpte432", 12), ("bt2020", 9)])
@pytest.mark.parametrize("suffix", ["mkv", "png", "heic"])
def test_wide_primaries_are_narrowed(tmp_path, suffix, primaries, code):
    srgb, path = picture(3, 64, 64), tmp_path / f"wide.{suffix}"
    curve = "iec61966-2-1"
    widen = f"format=gbrp,zscale=pin=bt709:tin={curve}:p={primaries}:t={curve}"
    tags = ["-color_primaries", primaries, "-color_trc", curve]
    video = film(
        tmp_path / "wide.mkv", srgb, "-vf", widen, *tags, "-c:v", "ffv1", "-pix_fmt", "bgr0"
    )
    wide = Image.fromarray(ffmpeg_pixels(video, (64, 64), 1, "null")[0])
    if suffix == "png":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([code, 13, 0, 1]))
        wide.save(path, pnginfo=chunks)
    elif suffix == "heic":
        tags = {"color_primaries": code, "transfer_characteristics": 13, "matrix_coefficients": 6}
        pillow_heif.from_pillow(wide).save(path, quality=-1, chroma=444, **tags)
    assert difference(np.asarray(wide), np.asarray(srgb)) > 6
    assert difference(pixels_of(path, (64, 64))[0], np.asarray(srgb)) < 2


@needs_ffmpeg
def test_an_hdr_photo_is_tone_mapped_as_hdr_video_is(tmp_path):
    tags = ["-color_primaries", "bt2020", "-color_trc", "smpte2084"]
    values = picture(0, 64, 64).point(lambda level: 60 + level // 3)
    video = film(tmp_path / "a.mkv", values, *tags, "-c:v", "ffv1", "-pix_fmt", "bgr0")
    tags = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9}
    pillow_heif.from_pillow(values).save(tmp_path / "a.HIF", quality=-1, chroma=444, **tags)
    photo = pixels_of(tmp_path / "a.HIF", (64, 64))[0]
    assert (
        difference(photo, pixels_of(video, (64, 64))[0]) < 4 < difference(photo, np.array(values))
    )


def test_a_real_heic():
    path = real_input("media/sample_still_photo.heic")
    whole = pillow_heif.open_heif(path).to_pillow().convert("RGB")
    expected = fitted(whole, (96, 64), False, Image.Resampling.LANCZOS)
    assert difference(pixels_of(path, (96, 64))[0], expected) < 4


@needs_ffmpeg
def test_phone_hdr_has_its_colours_at_every_size():
    path = real_input("media/dolbyVision-hdr.MOV")
    whole = Image.fromarray(pixels_of(path, (360, 640), frames=(1,))[0])
    for size in [(64, 64), (64, 48), (96, 80)]:  # the crop's offset is 280, 370 and 340
        expected = fitted(whole, size, False, Image.Resampling.BICUBIC)
        assert difference(pixels_of(path, size, frames=(1,))[0], expected) < 3


@needs_ffmpeg
@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("webm", ["-c:v", "libvpx-vp9", "-lossless", 1, "-pix_fmt", "yuva420p"]),
        (
            "webm",
            ["-c:v", "libvpx", "-auto-alt-ref", 0, "-crf", 4, "-b:v", "5M", "-pix_fmt", "yuva420p"],
        ),
        ("mov", ["-c:v", "prores_ks", "-pix_fmt", "yuva444p10le"]),
        ("mov", ["-c:v", "qtrle"]),
    ],
)
def test_transparent_video_is_put_over_white(tmp_path, suffix, options):
    image = cut_out(picture(0, 132, 128))
    pixels = pixels_of(film(tmp_path / f"a.{suffix}", image, *options), window="center")
    expected = fitted(on_white(image), (32, 32), False, Image.Resampling.BICUBIC)
    assert max(difference(frame, expected) for frame in pixels) < 3


@needs_ffmpeg
@pytest.mark.parametrize("order", ["tff", "bff"])
@pytest.mark.parametrize(("suffix", "codec"), [("mp4", X264), ("ts", ["-q:v", 2])])
def test_interlaced_video_is_deinterlaced(tmp_path, order, suffix, codec):
    pan = f"crop=96:64:n*6:0,format=yuv420p,interlace={order}:lowpass=0"
    options = ["-vf", pan, "-flags", "+ildct+ilme", "-top", int(order == "tff"), *codec]
    path = film(tmp_path / f"a.{suffix}", picture(0, 256, 64), *options, frames=9, rate=50)
    ours = pixels_of(path, (96, 64), frames=(9,))
    assert difference(ours, ffmpeg_pixels(path, (96, 64), 9, "bwdif=0")) < 1
    assert difference(ours, ffmpeg_pixels(path, (96, 64), 9, "null")) > 2


def square_on_black(size):
    image = Image.new("RGB", size)
    image.paste(
        "white", (size[0] // 2 - 24, size[1] // 2 - 24, size[0] // 2 + 24, size[1] // 2 + 24)
    )
    return image


@needs_ffmpeg
@pytest.mark.parametrize("change", ["size", "pixel aspect"])
def test_each_frame_is_fitted_by_its_own_shape(tmp_path, change):
    second = (180, 320) if change == "size" else (240, 180)
    for name, size in [("a", (320, 180)), ("b", second)]:
        stored = "null" if change == "size" else f"scale=240:180,setsar={size[0]}/240"
        options = ["-vf", stored, "-c:v", "libx264", "-pix_fmt", "yuv420p"]
        film(tmp_path / f"{name}.ts", square_on_black(size), *options, frames=7)
    path = tmp_path / "call.ts"
    path.write_bytes((tmp_path / "a.ts").read_bytes() + (tmp_path / "b.ts").read_bytes())
    for frame in pixels_of(path, (160, 96), frames=(13,)):
        white = frame[..., 0] > 128
        assert abs(int(white.any(0).sum()) - int(white.any(1).sum())) <= 2


@needs_ffmpeg
@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
@pytest.mark.parametrize("pause", [0, 3600])
def test_joined_recordings_play_on(tmp_path, codec, pause):
    source = ["-f", "lavfi", "-i", "testsrc2=s=64x64:d=2:r=25", "-c:v", codec]
    ffmpeg(*source, tmp_path / "a.ts")
    ffmpeg(*source, "-vf", "negate", "-output_ts_offset", pause, tmp_path / "b.ts")
    path = tmp_path / "joined.ts"
    path.write_bytes((tmp_path / "a.ts").read_bytes() + (tmp_path / "b.ts").read_bytes())
    every = ffmpeg_pixels(path, (64, 64), 100, "null")
    assert difference(pixels_of(path, (64, 64), frames=(97,)), every[:97]) < 1
    assert difference(pixels_of(path, (64, 64), window="center"), every[47:52]) < 1
    assert difference(pixels_of(path, (64, 64), frames=(17,), fps=5), every[2:85:5]) < 1


@needs_ffmpeg
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_lost_packet_is_not_taken_for_a_join(tmp_path, codec):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=320x240:d=1:r=25", "-c:v", codec, tmp_path / "a.ts")
    data = (tmp_path / "a.ts").read_bytes()
    middle = len(data) // 2 // 188 * 188
    (tmp_path / "a.ts").write_bytes(data[:middle] + data[middle + 5 * 188 :])
    with pytest.raises(Unusable, match="damaged"):
        clips(tmp_path / "a.ts", frames=(21,))
