"""A generated picture or video, as a file."""

import io
import re
from fractions import Fraction

import av
import torch
from PIL import Image

from stoker_worker.diffusion.sampler import PreparedPrompt


def sample_file(prepared: PreparedPrompt, pixels: torch.Tensor) -> tuple[str, bytes]:
    """The name and content of a file for uint8 [T, H, W, 3]."""
    words = re.findall(r"[a-z0-9]+", prepared.prompt.text.lower())
    stem = "-".join([f"{prepared.number:02}", *words])[:60].rstrip("-")
    frames, file = pixels.contiguous().numpy(), io.BytesIO()
    if len(frames) == 1:
        Image.fromarray(frames[0]).save(file, "PNG")
        return f"{stem}.png", file.getvalue()
    with av.open(file, "w", format="mp4") as container:
        # Tagged with the matrix that the conversion uses, or players would guess it from the size.
        options = {"crf": "16", "x264-params": "colormatrix=smpte170m"}
        stream = container.add_stream(
            "libx264", Fraction(prepared.fps).limit_denominator(1001), options
        )
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return f"{stem}.mp4", file.getvalue()
