"""Small jobs of each kind, on seeded inputs and tiny models of the real classes."""

import json
import random
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
import transformers
from PIL import Image

from support.cluster.namespace import manifest
from support.pipelines import save_pipeline, t5_tokenizer

WORDS = ("coal", "fire", "steam", "iron", "shovel", "boiler", "ember", "piston")


def put_made(namespace, name, make):
    """Puts what `make(folder)` writes on the volume, unless an earlier test has. Returns `name`."""
    if not (namespace.data / name).exists():
        with tempfile.TemporaryDirectory() as folder:
            make(Path(folder))
            namespace.put(folder, name)
    return name


def photos(namespace, count):
    def make(folder):
        for index in range(count):
            draws = np.random.default_rng(index)
            blocks = Image.fromarray(draws.integers(256, size=(4, 4, 3), dtype=np.uint8))
            blocks.resize((64, 64)).save(folder / f"{index:04}.png")
            (folder / f"{index:04}.txt").write_text(" ".join(draws.choice(WORDS, 3)))

    return put_made(namespace, f"photos-{count}", make)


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
    """Learns to reverse sentences, with dropout on."""

    def make_model(folder):
        torch.manual_seed(0)
        sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
        config = transformers.T5Config(vocab_size=128, decoder_start_token_id=0, **sizes)
        transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
        t5_tokenizer().save_pretrained(folder)

    def make_pairs(folder):
        draws = random.Random(0)
        sentences = [draws.choices(WORDS, k=draws.randint(2, 9)) for _ in range(203)]
        rows = [{"source": " ".join(s), "target": " ".join(reversed(s))} for s in sentences]
        (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    defaults = {
        "seq2seq": {
            "model": put_made(namespace, "models/tiny-t5", make_model),
            "train": put_made(namespace, "reversed", make_pairs) + "/train.jsonl",
        },
        "training": {"globalBatchSize": 8, "steps": steps, "learningRate": 1e-3},
        "output": {"path": f"runs/{name}"},
    }
    return manifest("TrainJob", name, **defaults | spec)


def read_dataset(output):
    """Each row's tensors by id, read with pyarrow alone. An id that comes twice is an error."""
    rows = {}
    for path in sorted(output.glob("combined_parquet_dataset/**/*.parquet")):
        for row in pq.read_table(path).to_pylist():
            assert row["id"] not in rows, f"{row['id']} is in the dataset twice"
            rows[row["id"]] = {
                name: np.frombuffer(row[f"{name}_bytes"], row[f"{name}_dtype"]).reshape(
                    row[f"{name}_shape"]
                )
                for name in ("vae_latent", "text_embedding")
            }
    return rows


def read_steps(output):
    """The lines of history.jsonl that record a step."""
    lines = map(json.loads, (output / "history.jsonl").read_text().splitlines())
    return [line for line in lines if "loss" in line]


def relative_error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
