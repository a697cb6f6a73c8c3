"""Wan clips from files to Parquet: `stoker run` beside loops over diffusers and DiffSynth.

Whole commands are timed, start-up included, on a small and a large folder. The difference between
the two gives the time of one more clip. The VAE is full size, with seeded weights; the text
encoder is a tiny one on both sides.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import av
import numpy as np
from PIL import Image

from common import interleaved, print_comparison, run_quietly, stoker_run
from support.pipelines import tiny_pipeline
from vae import full_size_vae

DEFAULTS = {
    "cpu": {"shape": "17x96x160", "clips": [1, 9], "peers": ["diffusers", "diffsynth"]},
    "cuda": {"shape": "81x480x832", "clips": [4, 28], "peers": ["diffusers", "diffsynth"]},
}
PEER_PACKAGES = ["diffsynth==2.1.12", "einops"]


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
        "video": {"frames": frames},
        "output": {"path": "encoded"},
    }
    status = stoker_run("EncodeJob", spec, work)
    assert status["samples"]["written"] == len(list((work / source).glob("*.mp4"))), status


def run_peer(peer, work, source, arguments):
    script = Path(__file__).with_name("wan_peer.py").absolute()
    options = [arguments.shape, arguments.device, arguments.peer_packages.absolute()]
    run_quietly([sys.executable, script, peer, source, *options], work)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=DEFAULTS, default="cpu")
    parser.add_argument("--shape", metavar="FRAMESxHxW")
    parser.add_argument("--clips", type=int, nargs=2, metavar=("SMALL", "LARGE"))
    parser.add_argument("--peers", nargs="*", choices=["diffusers", "compiled", "diffsynth"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-packages", type=Path, default=Path("build/peers"))
    parser.set_defaults(**DEFAULTS[parser.parse_args().device])
    arguments = parser.parse_args()
    if "diffsynth" in arguments.peers and not (arguments.peer_packages / "diffsynth").exists():
        install = ["pip", "install", "--no-deps", "--target", arguments.peer_packages]
        run_quietly([sys.executable, "-m", *install, *PEER_PACKAGES], os.curdir)

    with tempfile.TemporaryDirectory() as scratch:
        work, medians = Path(scratch), []
        pipeline = tiny_pipeline("wan")
        pipeline.vae = full_size_vae("wan")
        pipeline.save_pretrained(work / "wan")
        write_video(work / "video.mp4", int(arguments.shape.split("x")[0]))
        runs = {"stoker": run_stoker} | {peer: partial(run_peer, peer) for peer in arguments.peers}
        for clips in arguments.clips:
            source = f"clips-{clips}"
            make_folder(work / source, work / "video.mp4", clips)
            contenders = {name: partial(run, work, source, arguments) for name, run in runs.items()}
            seconds = interleaved(contenders, arguments.rounds)
            print_comparison(f"{clips} clips of {arguments.shape} on {arguments.device}", seconds)
            medians.append({name: statistics.median(times) for name, times in seconds.items()})
        more = arguments.clips[1] - arguments.clips[0]
        each = {name: [(medians[1][name] - medians[0][name]) / more] for name in runs}
        print_comparison("Each further clip", each)


if __name__ == "__main__":
    main()
