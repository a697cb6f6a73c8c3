"""Fine-tunes a real model with Stoker and with Seq2SeqTrainer, and prints each one's dev BLEU.

Both get the same steps, batch, rate and precision, and the Trainer uses no accumulation.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import sacrebleu

from seq2seq import job_spec, train


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.jsonl and dev.jsonl")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    files = [options.data.absolute() / f"{name}.jsonl" for name in ("train", "dev")]
    rows = [json.loads(line) for line in files[1].read_text().splitlines()]
    sources, targets = ([row[side] for row in rows] for side in ("source", "target"))
    print(f"copying the input: {sacrebleu.corpus_bleu(sources, [targets]).score:.2f}", flush=True)
    settings = {name: getattr(options, name) for name in ("device", "precision", "batch", "steps")}
    for name, contender in [("Seq2SeqTrainer", "usual"), ("stoker", "stoker")]:
        scores = []
        for seed in options.seeds:
            spec = job_spec(options.model, *files, every=options.steps, seed=seed, **settings)
            with tempfile.TemporaryDirectory() as folder:
                scores.append(train(contender, spec, Path(folder))[1])
        each = ", ".join(f"{score:.2f}" for score in scores)
        print(f"{name}: {statistics.mean(scores):.2f} ({each})", flush=True)


if __name__ == "__main__":
    main()
