"""Large JPEG photos to bucketed latents and text: `stoker run` beside a batched diffusers loop.

Whole commands are timed, start-up included, on a small and a large folder. The difference between
the two gives the time of one more photo. The VAE is full size, with seeded weights; the text
encoder is a tiny one on both sides.
"""

import argparse
import io
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from programs import compare_at_two_sizes, peer, stoker_run
from support.pipelines import tiny_pipeline
from vae import full_size_vae

DEFAULTS = {
    "cpu": {"photos": [4, 40], "resolution": 256},
    "cuda": {"photos": [200, 2000], "resolution": 1024},
}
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


def make_folder(folder, photos):
    folder.mkdir()
    files = {size: jpeg(*size) for size in set(CAMERA_SIZES)}
    for number in range(photos):
        # Readers ignore what follows a JPEG, and it makes each file's content its own.
        data = files[CAMERA_SIZES[number % len(CAMERA_SIZES)]] + number.to_bytes(4)
        (folder / f"{number:05}.jpg").write_bytes(data)
        (folder / f"{number:05}.txt").write_text(f"Coloured glass in the sun, take {number}.")


def encode(contender, work, source, arguments):
    shutil.rmtree(work / "encoded", ignore_errors=True)
    if contender == "diffusers":
        options = source, arguments.resolution, arguments.device
        return peer("encode_photos_peer.py", *options, folder=work)
    spec = {
        "workers": {"gpusPerNode": int(arguments.device == "cuda")},
        "source": {"path": source},
        "model": {"path": "model"},
        "size": {"resolution": arguments.resolution, "multipleOf": 64},
        "output": {"path": "encoded"},
    }
    run = stoker_run("EncodeJob", spec, work)
    assert run.status["samples"]["written"] == len(list((work / source).glob("*.jpg"))), run
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=DEFAULTS, default="cpu")
    parser.add_argument("--photos", type=int, nargs=2, metavar=("SMALL", "LARGE"))
    parser.add_argument("--resolution", type=int)
    parser.add_argument("--rounds", type=int, default=2)
    parser.set_defaults(**DEFAULTS[parser.parse_args().device])
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        pipeline = tiny_pipeline("pixart")
        pipeline.vae = full_size_vae("image")
        pipeline.save_pretrained(work / "model")

        def contenders(photos):
            source = f"photos-{photos}"
            make_folder(work / source, photos)
            names = "stoker", "diffusers"
            return {name: partial(encode, name, work, source, arguments) for name in names}

        what = f"photo of 12 or 24 MP at {arguments.resolution} on {arguments.device}"
        compare_at_two_sizes(what, arguments.photos, contenders, arguments.rounds)


if __name__ == "__main__":
    main()
