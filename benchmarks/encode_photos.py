"""Large JPEG photos to bucketed latents and text: `stoker run` beside a batched diffusers loop.

Whole commands are timed, start-up included. The steady rate comes from when each side's output
files were written. The VAE is full size, with seeded weights; the text encoder is a tiny one on
both sides.
"""

import argparse
import io
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from common import interleaved, print_comparison, run_quietly, stoker_run
from support.pipelines import tiny_pipeline
from vae import full_size_vae

DEFAULTS = {"cpu": {"photos": 12, "resolution": 256}, "cuda": {"photos": 400, "resolution": 1024}}
CAMERA_SIZES = [(4032, 3024), (3024, 4032), (6000, 4000), (4032, 3024)]


def jpeg(width, height):
    """Patches of colour under grain, which compresses about as a photo does."""
    random = np.random.default_rng(0)
    coarse = Image.fromarray(random.integers(0, 240, (60, 80, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    data = io.BytesIO()
    grain = random.integers(0, 16, (height, width, 1), np.uint8)
    Image.fromarray(smooth + grain).save(data, "JPEG", quality=92)
    return data.getvalue()


def write_inputs(work, photos):
    pipeline = tiny_pipeline("pixart")
    pipeline.vae = full_size_vae("image")
    pipeline.save_pretrained(work / "model")
    (work / "photos").mkdir()
    files = {size: jpeg(*size) for size in set(CAMERA_SIZES)}
    for number in range(photos):
        # Readers ignore what follows a JPEG, and it makes each file's content its own.
        data = files[CAMERA_SIZES[number % len(CAMERA_SIZES)]] + number.to_bytes(4)
        (work / f"photos/{number:05}.jpg").write_bytes(data)
        (work / f"photos/{number:05}.txt").write_text(f"Coloured glass in the sun, take {number}.")


def steady_seconds(folder):
    """For each photo, after the first quarter."""
    files = sorted(folder.rglob("*.parquet"), key=lambda file: file.stat().st_mtime)
    files = files[len(files) // 4 :]
    rows = sum(pq.read_metadata(file).num_rows for file in files[1:])
    return (files[-1].stat().st_mtime - files[0].stat().st_mtime) / rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=DEFAULTS, default="cpu")
    parser.add_argument("--photos", type=int)
    parser.add_argument("--resolution", type=int)
    parser.add_argument("--rounds", type=int, default=2)
    parser.set_defaults(**DEFAULTS[parser.parse_args().device])
    arguments = parser.parse_args()
    spec = {
        "workers": {"gpusPerNode": int(arguments.device == "cuda")},
        "source": {"path": "photos"},
        "model": {"path": "model"},
        "size": {"resolution": arguments.resolution, "multipleOf": 64},
        "output": {"path": "encoded"},
    }
    peer = [sys.executable, Path(__file__).with_name("encode_photos_peer.py").absolute()]
    steady = {"stoker": [], "diffusers": []}

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        write_inputs(work, arguments.photos)

        def run(name):
            if name == "stoker":
                assert stoker_run("EncodeJob", spec, work)["samples"]["written"] == arguments.photos
            else:
                run_quietly([*peer, arguments.resolution, arguments.device], work)
            steady[name].append(steady_seconds(work / "encoded"))
            shutil.rmtree(work / "encoded")

        seconds = interleaved({name: partial(run, name) for name in steady}, arguments.rounds)
    title = f"{arguments.photos} photos of 12 and 24 MP at {arguments.resolution}"
    print_comparison(f"{title} on {arguments.device}", seconds)
    print_comparison(
        "100 photos at the steady rate", {n: [100 * s for s in steady[n]] for n in steady}
    )


if __name__ == "__main__":
    main()
