"""Sources to encode, and an independent reader of the output."""

import io
import json
import subprocess
import uuid
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image

from stoker_api.encode import EncodeJobSpec
from stoker_worker.encode.run import run
from stoker_worker.runtime.process import Process
from stoker_worker.storage import open_store
from support.checks import relative_error


def picture(seed, width=32, height=32):
    """Smooth, so that it survives resizing, and unlike any other seed's."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def png(seed, width=32, height=32):
    data = io.BytesIO()
    picture(seed, width, height).save(data, "PNG")
    return data.getvalue()


def write_photos(location, count, start=0):
    """Returns their ids. Photo n is `picture(n)`, with the caption "photo n"."""
    store = open_store(str(location))
    for number in range(start, start + count):
        store.write(f"{number:03}.png", png(number))
        store.write(f"{number:03}.txt", f"photo {number}".encode())
    return [f"{number:03}.png" for number in range(start, start + count)]


def write_video(path, frames, *, seed=0, size=(32, 32), rate=10, **options):
    """Lossless RGB. Returns its pixels; the first pixel's red and green count the frames."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    base = np.asarray(picture(seed, *size))
    pixels = np.stack([np.roll(base, number, axis=1) for number in range(frames)])
    pixels[:, 0, 0, 1], pixels[:, 0, 0, 0] = np.divmod(np.arange(frames), 256)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", rate, {"crf": "0", "threads": "1", **options})
        (stream.width, stream.height), stream.pix_fmt = size, "rgb24"
        for frame in pixels:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return pixels


def frame_numbers(pixels):
    return (pixels[:, 0, 0, 0] + 256 * pixels[:, 0, 0, 1].astype(int)).tolist()


def ffmpeg(*arguments):
    command = ["ffmpeg", "-v", "error", "-nostdin", "-y", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True).stdout


def job_spec(model, source, output, **fields):
    source = source if isinstance(source, dict) else {"path": source}
    return {
        "source": source | {"path": str(source["path"])},
        "model": model if isinstance(model, dict) else {"path": model},
        "size": {"width": 32, "height": 32},
        "output": {"path": str(output)},
    } | fields


def new_process(device="cpu", **fields):
    return Process(**{"job_uid": uuid.uuid4().hex, "device": torch.device(device)} | fields)


def notes_of(process):
    """What the job's status would say, after its first sentence."""
    return " ".join(process.reporter.state.get("notes", {}).values())


def encode(spec, device="cpu", process=None, **fields):
    """Run a job in this process, and return its counts of samples."""
    process = process or new_process(device, **fields)
    run(EncodeJobSpec.model_validate(spec), process)
    return {name: count for name, count in process.reporter.state["samples"].items() if count}


def read_rows(location, stream=""):
    """By id, from every *.parquet under a stream's folder, as FastVideo finds them."""
    store, rows = open_store(str(location)), {}
    for entry in store.list(stream):
        if entry.key.endswith(".parquet"):
            assert entry.key.startswith(f"{stream}/combined_parquet_dataset/".lstrip("/"))
            for row in pq.read_table(io.BytesIO(store.read(entry.key))).to_pylist():
                assert row["id"] not in rows, f"{row['id']} is there twice"
                rows[row["id"]] = row
    return rows


def tensor(row, name="vae_latent"):
    values = np.frombuffer(row[f"{name}_bytes"], row[f"{name}_dtype"])
    return torch.from_numpy(values.reshape(row[f"{name}_shape"]).copy())


def read_report(location):
    lines = open_store(str(location)).read("report.jsonl").splitlines()
    return {entry["id"]: entry for entry in map(json.loads, lines)}


@torch.no_grad()
def reference_latent(vae, pixels):
    """diffusers' posterior mean of one picture [H, W, 3] or clip [T, H, W, 3]."""
    scaled = torch.from_numpy(np.array(pixels)).float() / 127.5 - 1
    return vae.encode(scaled.movedim(-1, 0)[None]).latent_dist.mean[0]


def assert_photos_encoded(location, ids, vae):
    """The output is whole, and holds each of `write_photos`' ids once, with its own latent."""
    store = open_store(str(location))
    assert json.loads(store.read("dataset.json"))["complete"]
    rows = read_rows(location)
    assert sorted(rows) == sorted(ids)
    for name, row in rows.items():
        number = int(name.removesuffix(".png"))
        assert row["caption"] == f"photo {number}"
        assert relative_error(tensor(row), reference_latent(vae, picture(number))) < 1e-4
