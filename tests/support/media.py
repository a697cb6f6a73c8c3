"""Media files as cameras and editors write them, and the pixels that Stoker decodes from them."""

import io
import shutil
import struct
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from stoker_worker.media.decode import decode, probe
from stoker_worker.media.pixels import map_pixels
from stoker_worker.media.request import Framing, Request, Timing
from stoker_worker.media.source_file import SourceFile
from support.encoding import ffmpeg

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg command")

# The chromaticities of red, green and blue, and the gamma. All have the white of D65.
GAMUTS = {
    "p3": ([(0.680, 0.320), (0.265, 0.690), (0.150, 0.060)], 2.2),
    "adobe": ([(0.640, 0.330), (0.210, 0.710), (0.150, 0.060)], 563 / 256),
    "bt2020": ([(0.708, 0.292), (0.170, 0.797), (0.131, 0.046)], 1.8),
}
_D65_TO_D50 = [[1.0478, 0.0229, -0.0501], [0.0295, 0.9905, -0.0170], [-0.0092, 0.0150, 0.7521]]


def request(path, size=(32, 32), frames=(5,), *, stretch=False, max_pixels=10**8, **timing):
    return Request(str(path), Framing(size, stretch=stretch), Timing(frames, **timing), max_pixels)


def clips(*arguments, **options):
    asked, found = request(*arguments, **options), []
    with SourceFile(open(asked.location, "rb")) as file:
        for cut, pixels in decode(file, asked):
            pixels.flush()
            found.append((cut, map_pixels(pixels.fileno(), cut)))
    with SourceFile(open(asked.location, "rb")) as file:
        assert [cut.frames for cut in probe(file, asked)] == [cut.frames for cut, _ in found]
    return found


def pixels_of(*arguments, **options):
    return clips(*arguments, **options)[0][1]


def ffmpeg_pixels(path, size, frames, filters):
    options = ["-vf", filters, "-vsync", "passthrough", "-frames:v", frames, "-pix_fmt", "rgb24"]
    data = ffmpeg("-i", path, "-map", "0:v:0", *options, "-f", "rawvideo", "-")
    return np.frombuffer(data, np.uint8).reshape(-1, size[1], size[0], 3)


def difference(ours, theirs):
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(float) - theirs).mean()


def film(path, image, *options, frames=5, rate=10):
    """A video of one picture, by the ffmpeg command."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(suffix=".png") as still:
        image.save(still.name)
        ffmpeg(
            "-loop", 1, "-framerate", rate, "-i", still.name, "-frames:v", frames, *options, path
        )
    return path


def turned(path, degrees, mirrored):
    """A copy with a display matrix, as a phone writes one."""
    copy = path.with_stem("turned")
    with av.open(path) as source, av.open(copy, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        stream.set_display_rotation(degrees, hflip=mirrored)
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                target.mux(packet)
    return copy


def write_clock(path, seconds, rate, label):
    """Lossless. Each frame is one colour, which spells its time in milliseconds and `label`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rate = Fraction(rate).limit_denominator(1001)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", rate, {"crf": "0", "threads": "1", "g": "12"})
        stream.width, stream.height, stream.pix_fmt = 32, 32, "rgb24"
        for number in range(max(1, round(seconds * rate))):
            colour = (*divmod(round(1000 * number / rate), 256), label)
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), colour, np.uint8), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def read_clock(clip):
    """The label of a clip of `write_clock`, and the time of each of its frames in seconds."""
    colours = np.asarray(clip)[:, 0, 0].astype(int)
    return int(colours[0, 2]), (256 * colours[:, 0] + colours[:, 1]) / 1000


def icc_profile(gamut):
    """A matrix profile of ICC version 2, from the chromaticities."""
    corners, gamma = GAMUTS[gamut]
    primaries = np.array([(x / y, 1, (1 - x - y) / y) for x, y in corners]).T
    matrix = _D65_TO_D50 @ (primaries * np.linalg.solve(primaries, [0.9505, 1, 1.0891]))

    def xyz(values):
        return b"XYZ " + struct.pack(">4x3i", *(round(value * 2**16) for value in values))

    white = xyz(matrix.sum(axis=1))
    tags = {"wtpt": white}
    for channel, column in zip("rgb", matrix.T, strict=True):
        tags[f"{channel}XYZ"] = xyz(column)
        tags[f"{channel}TRC"] = b"curv" + struct.pack(">4xIH6x", 1, round(gamma * 256))
    start = 128 + 4 + 12 * len(tags)
    entries = [struct.pack(">4sII", n.encode(), start + 20 * i, 20) for i, n in enumerate(tags)]
    fields = start + 20 * len(tags), 2, b"mntr", b"RGB ", b"XYZ ", b"acsp", white[8:], len(tags)
    return b"".join(
        [struct.pack(">I4xB3x4s4s4s12x4s28x12s48xI", *fields), *entries, *tags.values()]
    )


def in_gamut(image, gamut):
    """The values that show an sRGB picture's colours under `icc_profile(gamut)`."""
    profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile(gamut)))
    return ImageCms.profileToProfile(image, ImageCms.createProfile("sRGB"), profile)


def cut_out(image):
    """Transparent in its left half, where black is hidden."""
    pixels = np.array(image.convert("RGBA"))
    pixels[:, : image.width // 4 * 2] = 0
    return Image.fromarray(pixels)


def on_white(image):
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
