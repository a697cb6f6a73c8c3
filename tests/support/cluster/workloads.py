"""Small jobs of each kind, on seeded inputs and tiny models of the real classes."""

import json
import tempfile
from pathlib import Path

from support.cluster.namespace import manifest
from support.encoding import write_photos
from support.pipelines import save_pipeline
from support.seq2seq import make_pairs, save_model, save_pairs


def put_made(namespace, name, make):
    """Puts what `make(folder)` writes on the volume, unless an earlier test has. Returns `name`."""
    if not (namespace.data / name).exists():
        with tempfile.TemporaryDirectory() as folder:
            make(Path(folder))
            namespace.put(folder, name)
    return name


def photos(namespace, count):
    return put_made(namespace, f"photos-{count}", lambda folder: write_photos(folder, count))


def pipeline(namespace):
    return put_made(namespace, "models/pixart", lambda folder: save_pipeline("pixart", folder))


def encode_job(namespace, name, count, side, **spec):
    defaults = {
        "source": {"path": photos(namespace, count)},
        "model": {"path": pipeline(namespace)},
        "size": {"width": side, "height": side},
        "output": {"path": f"encoded/{name}"},
    }
    return manifest("EncodeJob", name, **defaults | spec)


def seq2seq_job(namespace, name, steps, **spec):
    """Dropout is on, so a resume must restore the random state too."""
    pairs = put_made(namespace, "pairs", lambda to: save_pairs(to / "train.jsonl", make_pairs(203)))
    defaults = {
        "seq2seq": {
            "model": put_made(namespace, "models/t5", save_model),
            "train": f"{pairs}/train.jsonl",
        },
        "training": {"globalBatchSize": 8, "steps": steps, "learningRate": 1e-3},
        "output": {"path": f"runs/{name}"},
    }
    return manifest("TrainJob", name, **defaults | spec)


def read_steps(output):
    """The lines of history.jsonl that record a step."""
    lines = map(json.loads, (output / "history.jsonl").read_text().splitlines())
    return [line for line in lines if "loss" in line]
