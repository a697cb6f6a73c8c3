"""Decoded pictures, beside those of the ffmpeg command."""

import contextlib
import io
import os
import signal
import struct
import subprocess
import sys
import zlib

import av
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from stoker_worker.media import geometry, source_file
from stoker_worker.media.decode import decode
from stoker_worker.media.pool import DecoderDied, DecoderPool
from stoker_worker.media.request import Framing, Skipped, Unusable
from stoker_worker.media.source_file import SourceFile
from support.checks import wait_for
from support.encoding import ffmpeg, frame_numbers, picture, write_video
from support.inputs import real_input
from support.media import clips, difference, ffmpeg_pixels, needs_ffmpeg, pixels_of, request, turned


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "upright"),
    [
        ("flower.mp4", (960, 540)),
        ("flower.webm", (960, 540)),
        ("friday.mp4", (640, 480)),
        ("nasa_13013.mp4", (320, 180)),
        ("nasa_13013_rotated.mp4", (270, 480)),
        ("bt709_full_range.mp4", (1280, 720)),
        ("test_non_zero_start.mp4", (199, 112)),
        ("discard_first_keyframe.mp4", (64, 64)),
        ("sample_android_slow_motion.mp4", (1280, 720)),
        ("no_duration.webm", (1280, 720)),
    ],
)
def test_real_videos_match_ffmpeg(name, upright):
    path = real_input(f"media/{name}")
    ((cut, pixels),) = clips(path, (160, 128), stretch=True)
    assert cut.source == upright
    assert difference(pixels, ffmpeg_pixels(path, (160, 128), 5, "scale=160:128")) < 1.5


@needs_ffmpeg
def test_a_mirrored_turn_is_not_taken_for_a_plain_one():
    path = real_input("media/sample_rotate_and_reflect.mp4")
    stored = next(av.open(path).decode(video=0)).to_image().transpose(Image.Transpose.TRANSPOSE)
    expected = np.asarray(stored.resize((96, 144), Image.Resampling.BICUBIC))
    assert difference(pixels_of(path, (96, 144))[0], expected) < 2.5


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_every_display_matrix(tmp_path, degrees, mirrored):
    stored = write_video(tmp_path / "plain.mp4", 5, size=(48, 32))
    path = turned(tmp_path / "plain.mp4", degrees, mirrored)
    expected = np.rot90(stored, degrees // 90, axes=(1, 2))
    expected = expected[:, :, ::-1] if mirrored else expected
    margin = slice(8, 40)
    cropped = expected[:, margin] if degrees % 180 else expected[:, :, margin]
    assert np.array_equal(pixels_of(path), cropped)


@needs_ffmpeg
def test_wide_pixels_are_made_square_before_cropping(tmp_path):
    path = tmp_path / "anamorphic.mp4"
    ffmpeg("-f", "lavfi", "-i", "testsrc2=320x240:d=0.2", "-vf", "setsar=2", path)
    ((cut, pixels),) = clips(path, (120, 120))
    assert (cut.source, cut.box) == ((640, 240), (200, 0, 440, 240))
    assert (
        difference(pixels, ffmpeg_pixels(path, (120, 120), 5, "crop=120:240,scale=120:120")) < 1.5
    )


@needs_ffmpeg
def test_an_untagged_video_takes_the_chosen_matrix():
    path = real_input("media/test_non_zero_start.mp4")
    matrices = ("bt601", "bt709")
    ours = [pixels_of(path, (200, 112), stretch=True, untagged_color=m) for m in matrices]
    theirs = [ffmpeg_pixels(path, (200, 112), 5, f"scale=in_color_matrix={m}") for m in matrices]
    assert max(map(difference, ours, theirs)) < 0.5 * difference(ours[0], theirs[1])


@needs_ffmpeg
def test_hdr_is_tone_mapped():
    path = real_input("media/dolbyVision-hdr.MOV")
    ((cut, pixels),) = clips(path, (90, 160), repeat_last=True)
    assert cut.source == (720, 1280)
    assert np.array_equal(pixels[3], pixels[4])  # its header promises five frames, and it has four
    mapping = "zscale=t=linear,format=gbrpf32le,zscale=p=bt709,tonemap=hable:desat=0,zscale=t=bt709"
    mapped = ffmpeg_pixels(path, (90, 160), 4, f"{mapping},scale=90:160")
    washed_out = ffmpeg_pixels(path, (90, 160), 4, "scale=90:160")
    colour = [np.ptp(each, axis=-1).mean() for each in (washed_out, pixels, mapped)]
    assert colour[1] > 1.7 * colour[0]
    assert colour[1] == pytest.approx(colour[2], rel=0.35)
    assert difference(pixels[:4], mapped) < 15


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "size", "frames", "filters"),
    [
        ("Landscape_1.jpg", (180, 120), 1, "scale=180:120:flags=lanczos+full_chroma_int"),
        ("pil_sample_cmyk.jpg", (100, 100), 1, "null"),
        ("grayscale_16bit.png", (64, 48), 1, "null"),
        ("transparent.png", (200, 150), 1, "white"),
        ("pigs_in_a_polka.gif", (314, 273), 5, "white"),
    ],
)
def test_real_images_match_ffmpeg(name, size, frames, filters):
    if filters == "white":
        filters = "format=rgba,split[a][b];[a]lutrgb=255:255:255:255[w];[w][b]overlay=format=rgb"
    path = real_input(f"media/{name}")
    assert difference(pixels_of(path, size), ffmpeg_pixels(path, size, frames, filters)) < 2.5


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation(tmp_path, suffix, orientation):
    upright = np.asarray(picture(0, 384, 192))
    stored = upright.swapaxes(0, 1) if orientation > 4 else upright
    flipped_axes = [(), (1,), (0, 1), (0,), (), (0,), (0, 1), (1,)]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"photo.{suffix}"
    Image.fromarray(np.flip(stored, flipped_axes[orientation - 1])).save(path, exif=exif)
    expected = Image.fromarray(upright[:, 96:288]).resize((32, 32), Image.Resampling.LANCZOS)
    assert difference(pixels_of(path)[0], np.asarray(expected)) < 3


def test_an_animated_webp_is_a_video_whatever_its_name(tmp_path):
    frames = [picture(seed) for seed in range(6)]
    options = {"save_all": True, "append_images": frames[1:], "duration": 50, "lossless": True}
    frames[0].save(tmp_path / "download.jpg", "WEBP", **options)
    ((cut, pixels),) = clips(tmp_path / "download.jpg", window="center", frames=(1, 5))
    assert cut.fps == 20
    assert np.array_equal(pixels, np.stack(frames[:5]))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[0, 1, 2, 3, 4]]),
        ({"window": "center"}, [[48, 49, 50, 51, 52]]),
        ({"window": "uniform"}, [[0, 25, 50, 75, 100]]),
        ({"window": "center", "fps": 20}, [[49, 49, 50, 50, 51]]),
        ({"frames": (5, 9, 105)}, [list(range(9))]),
        ({"frames": (105,), "repeat_last": True}, [[*range(101), 100, 100, 100, 100]]),
        (
            {"frames": (9, 45), "window": "chunk"},
            [[*range(45)], [*range(45, 90)], [*range(90, 99)]],
        ),
        ({"window": "chunk", "max_chunks": 2}, [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]),
    ],
)
def test_windows(tmp_path, suffix, options, expected):
    write_video(tmp_path / f"clip.{suffix}", 101, g="12")
    found = clips(tmp_path / f"clip.{suffix}", **options)
    assert [frame_numbers(pixels) for _, pixels in found] == expected
    assert [cut.start for cut, _ in found] == pytest.approx([frames[0] / 10 for frames in expected])


@needs_ffmpeg
@pytest.mark.parametrize("name", ["sample_android_slow_motion.mp4", "test_non_zero_start.mp4"])
def test_resampling_goes_by_timestamp_as_ffmpeg_does(name):
    path = real_input(f"media/{name}")
    ours = pixels_of(path, (64, 64), stretch=True, fps=16)
    every = ffmpeg_pixels(path, (64, 64), 99, "scale=64:64")
    theirs = ffmpeg_pixels(path, (64, 64), 5, "setpts=PTS-STARTPTS,fps=16,scale=64:64")

    def numbers(frames):
        return [int(np.argmin([difference(frame, each) for each in every])) for frame in frames]

    assert numbers(ours) == numbers(theirs) != [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", ["flower.mp4", "nasa_13013.mp4", "discard_first_keyframe.mp4"])
def test_jumping_gives_the_frames_that_playing_does(name):
    path = real_input(f"media/{name}")
    every = np.concatenate([p for _, p in clips(path, frames=(1, 5), window="chunk")])
    picks = np.linspace(0, len(every) - 1, 5).round().astype(int)
    assert np.array_equal(pixels_of(path, window="uniform"), every[picks])


def test_a_short_clip_is_skipped_by_its_true_length():
    with pytest.raises(Skipped, match="too short: 25 of 29 frames"):  # its header says 30
        clips(real_input("media/discard_first_keyframe.mp4"), frames=(29,))


@pytest.mark.parametrize(
    "name", ["flower.mp4", "flower.webm", "friday.mp4", "Landscape_1.jpg", "pigs_in_a_polka.gif"]
)
def test_a_truncated_file_is_never_padded(tmp_path, name):
    data = real_input(f"media/{name}").read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) // 2])
    with DecoderPool(60) as decoders, pytest.raises(Unusable, match="truncated"):
        decoders.decode(request(tmp_path / name, frames=(81,), repeat_last=True), lambda *_: None)


def test_damage_is_not_concealed(tmp_path):
    data = bytearray(real_input("media/flower.mp4").read_bytes())
    with av.open(io.BytesIO(data)) as container:
        packet = [packet for packet in container.demux(video=0) if packet.size > 2000][1]
    data[packet.pos + 200 : packet.pos + packet.size] = bytes(packet.size - 200)
    (tmp_path / "damaged.mp4").write_bytes(data)
    with pytest.raises(Unusable):
        clips(tmp_path / "damaged.mp4", frames=(81,))


def test_a_playlist_named_like_a_video_is_not_followed(tmp_path):
    write_video(tmp_path / "other.mp4", 5)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(Unusable), contextlib.chdir(tmp_path):
        clips(tmp_path / "list.mp4")


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0))
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    with pytest.raises(Unusable, match=r"60000x60000 is over the limit.*decoding\.maxPixels"):
        clips(tmp_path / "huge.png")
    for suffix in ("mp4", "mkv", "ts"):
        write_video(tmp_path / f"large.{suffix}", 5, size=(256, 256))
        with pytest.raises(Unusable, match=r"decoding\.maxPixels"):
            clips(tmp_path / f"large.{suffix}", max_pixels=10_000)


@needs_ffmpeg
def test_a_two_hour_video_is_not_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(source_file, "BLOCK_BYTES", 2**16)
    ffmpeg("-f", "lavfi", "-i", "testsrc2=64x64:r=10:d=10", tmp_path / "ten-seconds.mp4")
    path = tmp_path / "film.mp4"
    ffmpeg("-stream_loop", 719, "-i", tmp_path / "ten-seconds.mp4", "-c", "copy", path)
    with SourceFile(path.open("rb")) as file:
        ((cut, _),) = decode(file, request(path, frames=(81,)))
        digest = file.digest()
    read = sum(end - start for start, end in digest.blocks) * 2**16
    assert cut.frames == 81
    assert 0 < read < path.stat().st_size / 5

    def rehashed():
        with SourceFile(path.open("rb")) as file:
            return file.digest_of(digest.blocks)

    assert rehashed() == digest
    with path.open("r+b") as stream:
        stream.seek(5000)
        stream.write(b"changed")
    assert rehashed() != digest


sides = st.integers(1, 20_000)


@given(
    sides, sides, st.sampled_from([256, 624, 1024]), st.sampled_from([16, 64]), st.integers(1, 15)
)
def test_buckets_and_crops(width, height, resolution, multiple, crop):
    cut = geometry.centre_cut((width, height), Framing(resolution=resolution, multiple_of=multiple))
    assert cut.width % multiple == cut.height % multiple == 0
    assert cut.width * cut.height == pytest.approx(resolution**2, rel=0.3)
    assert geometry.bucket((height, width), resolution, multiple) == (cut.height, cut.width)
    for left, top, right, bottom in (cut.box, geometry.extra_box(cut, "id", crop)):
        assert 0 <= left < right <= width
        assert 0 <= top < bottom <= height
        if min(width, height) > 200:
            assert (right - left) / (bottom - top) == pytest.approx(
                cut.width / cut.height, rel=0.03
            )


def decoder_processes(parent=None):
    def is_decoder(child):
        with contextlib.suppress(psutil.Error):
            return "stoker_worker.media.server" in child.cmdline()

    return list(filter(is_decoder, psutil.Process(parent).children()))


@pytest.mark.parametrize(
    ("number", "error", "message"),
    [(signal.SIGSTOP, Unusable, "timed out"), (signal.SIGSEGV, DecoderDied, "crashed its decoder")],
)
def test_a_decoder_that_hangs_or_crashes_is_replaced(tmp_path, number, error, message):
    write_video(tmp_path / "clip.mp4", 10)
    asked = request(tmp_path / "clip.mp4", window="chunk")
    wait_for(lambda: not decoder_processes())
    with DecoderPool(2) as decoders:
        with pytest.raises(error, match=message):
            decoders.decode(asked, lambda *_: decoder_processes()[0].send_signal(number))
        wait_for(lambda: not decoder_processes())
        found = []
        decoders.decode(asked, lambda _, pixels: found.extend(frame_numbers(pixels)))
        assert found == list(range(10))
        assert not any("libtorch" in map_.path for map_ in decoder_processes()[0].memory_maps())


def test_a_stuck_decoder_dies_with_its_worker(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    script = (
        "from stoker_worker.media.pool import DecoderPool; DecoderPool(600).hash('pipe.mp4', [])"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as worker:
        (decoder,) = wait_for(lambda: decoder_processes(worker.pid))
        wait_for(lambda: decoder.num_threads() > 1 and decoder.status() == psutil.STATUS_SLEEPING)
        worker.kill()
    wait_for(lambda: not decoder.is_running() or decoder.status() == psutil.STATUS_ZOMBIE)
