"""Wan clips from files to Parquet: `stoker run` beside loops over diffusers and DiffSynth.

Whole commands are timed, start-up included, on a small and a large folder. The difference between
the two gives the time of one more clip. The VAE is full size, with seeded weights; the text
encoder is a tiny one on both sides.
"""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path

import av
import numpy as np
from PIL import Image

from programs import compare_at_two_sizes, peer, stoker_run
from support.pipelines import tiny_pipeline
from vae import full_size_vae

PEERS = ["diffusers", "diffsynth", "compiled"]
DEFAULTS = {
    "cpu": {"shape": "17x96x160", "clips": [1, 10], "peers": PEERS[:2]},
    "cuda": {"shape": "81x480x832", "clips": [4, 40], "peers": PEERS},
}


def write_video(path, frames):
    """A pan over a textured picture, in 720p H.264 at a camera's bit rate."""
    random = np.random.default_rng(0)
    coarse = Image.fromarray(random.integers(0, 256, (90, 200, 3), np.uint8))
    picture = np.asarray(coarse.resize((1280 + 3 * frames, 720), Image.Resampling.BICUBIC))
    with av.open(path, "w") as container:
        options = {"preset": "fast", "b": "8M"}
        stream = container.add_stream("libx264", 30, options, width=1280, height=720)
        for left in range(0, 3 * frames, 3):
            pixels = np.ascontiguousarray(picture[:, left : left + 1280])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def make_folder(folder, video, clips):
    folder.mkdir()
    for clip in range(clips):
        # Players ignore a `free` box, and it makes each file's content its own.
        box = b"\0\0\0\x0cfree" + clip.to_bytes(4)
        (folder / f"{clip}.mp4").write_bytes(video.read_bytes() + box)
        (folder / f"{clip}.txt").write_text(f"A slow pan over coloured glass, take {clip}.")


def run_stoker(work, source, arguments):
    frames, height, width = map(int, arguments.shape.split("x"))
    shutil.rmtree(work / "encoded", ignore_errors=True)
    spec = {
        "workers": {"gpusPerNode": int(arguments.device == "cuda")},
        "source": {"path": source},
        "model": {"path": "wan"},
        "size": {"width": width, "height": height, "fit": "stretch"},
        "video": {"frames": frames, "fps": "source"},
        "output": {"path": "encoded"},
    }
    run = stoker_run("EncodeJob", spec, work)
    assert run.status["samples"]["written"] == len(list((work / source).glob("*.mp4"))), run
    return run


def run_peer(name, work, source, arguments):
    return peer("wan_peer.py", name, source, arguments.shape, arguments.device, folder=work)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=DEFAULTS, default="cpu")
    parser.add_argument("--shape", metavar="FRAMESxHxW")
    parser.add_argument("--clips", type=int, nargs=2, metavar=("SMALL", "LARGE"))
    parser.add_argument("--peers", nargs="*", choices=PEERS)
    parser.add_argument("--rounds", type=int, default=2)
    parser.set_defaults(**DEFAULTS[parser.parse_args().device])
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        pipeline = tiny_pipeline("wan")
        pipeline.vae = full_size_vae("wan")
        pipeline.save_pretrained(work / "wan")
        write_video(work / "video.mp4", int(arguments.shape.split("x")[0]))
        runs = {"stoker": run_stoker} | {name: partial(run_peer, name) for name in arguments.peers}

        def contenders(clips):
            source = f"clips-{clips}"
            make_folder(work / source, work / "video.mp4", clips)
            if "compiled" in runs and clips == arguments.clips[0]:
                runs["compiled"](work, source, arguments)  # fills its cache, which takes minutes
            return {name: partial(run, work, source, arguments) for name, run in runs.items()}

        what = f"clip of {arguments.shape} on {arguments.device}"
        compare_at_two_sizes(what, arguments.clips, contenders, arguments.rounds)


if __name__ == "__main__":
    main()
