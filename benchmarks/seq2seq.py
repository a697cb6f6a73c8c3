"""Times a seq2seq job through `stoker run` beside Seq2SeqTrainer, from launch to saved model.

Both take the same steps at the same precision, evaluate by generation, save at each evaluation and
export the best. Without --model and --data it needs no network: it makes a seeded random T5 and
pairs of made-up words. The median step is given too, which leaves torch.compile's own time out.
"""

import argparse
import json
import shutil
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from common import print_comparison
from programs import compare, peer, stoker_run
from seq2seq_peer import MODES
from support.seq2seq import loss_events

T5_SIZES = {
    "small": {"d_model": 512, "d_ff": 2048, "num_layers": 6, "num_heads": 8},
    "base": {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12},
}
# Steps, steps between evaluations, and validation pairs.
DEFAULTS = {"cpu": (20, 180, 64), "cuda": (1800, 180, 224)}


def make_pairs(folder):
    """Sources of log-normal length, about 20 words, whose targets are their first two thirds."""
    random = np.random.default_rng(0)
    for name, count in [("train", 7000), ("dev", 1000)]:
        with (folder / f"{name}.jsonl").open("w") as file:
            for length in random.lognormal(np.log(20), 0.4, count).astype(int) + 2:
                words = [f"w{number}" for number in random.zipf(1.3, length) % 5000]
                pair = {"source": " ".join(words), "target": " ".join(words[: 2 * length // 3])}
                print(json.dumps(pair), file=file)
    return folder


def make_model(folder, size, train_file):
    """T5's real architecture and vocabulary size, with one token for each common word."""
    rows = map(json.loads, train_file.read_text().splitlines())
    text = " ".join(f"{row['source']} {row['target']}" for row in rows)
    words = [f"▁{word}" for word, _ in Counter(text.split()).most_common(30_000)]
    pieces = ["<pad>", "</s>", "<unk>", "▁", *words, *sorted(set(text) - {" "})]
    transformers.T5Tokenizer(
        vocab=[(piece, -1.0) for piece in pieces], extra_ids=0
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.T5Config(decoder_start_token_id=0, **T5_SIZES[size])
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)


def job_spec(model, train, validation, *, device, precision, batch, steps, every, seed=0):
    data = {"train": str(train), "validation": str(validation), "maxSourceLength": 512}
    training = {"globalBatchSize": batch, "steps": steps, "learningRate": 5e-4, "seed": seed}
    return {
        "workers": {"device": device},
        "seq2seq": {"model": model, **data},
        "training": training | {"precision": precision},
        "evaluation": {"everySteps": every, "metric": "bleu", "maxNewTokens": 64},
        "output": {"path": "output"},
    }


def train(contender, spec, folder):
    """Returns the run, its best BLEU, and the time at which each step ended."""
    shutil.rmtree(folder / "output", ignore_errors=True)
    if contender == "stoker":
        run = stoker_run("TrainJob", spec, folder)
        step_ends = [time for _, time, _ in loss_events(folder / "output")]
        return run, run.status["best"]["value"], step_ends
    run = peer("seq2seq_peer.py", json.dumps(spec), contender, folder=folder)
    result = json.loads(run.output.splitlines()[-1])
    return run, result["best"], result["step_ends"]


def race(title, spec, folder, names, rounds):
    median_steps = {name: [] for name in names}

    def run(name):
        result, bleu, step_ends = train(name, spec, folder)
        median_steps[name].append(np.median(np.diff(step_ends)))
        print(f"{name} took {result.seconds:.1f} s, to BLEU {bleu:.1f}", flush=True)
        return result

    compare(title, {name: partial(run, name) for name in names}, rounds)
    print_comparison("The median step", median_steps)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(DEFAULTS), default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: bf16 on a GPU")
    parser.add_argument("--model", default="small", help="small or base, random; or a real model")
    parser.add_argument("--data", type=Path, help="a folder with train.jsonl and dev.jsonl")
    parser.add_argument("--copies", type=int, default=1, help="of the training file, end to end")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--every", type=int, help="steps between evaluations and saves")
    parser.add_argument("--validation", type=int, help="how many validation pairs to use")
    parser.add_argument("--peers", nargs="*", choices=MODES, default=MODES[:2])
    parser.add_argument("--rounds", type=int, default=1)
    return parser.parse_args()


def main():
    options = parse_arguments()
    given = options.steps, options.every, options.validation
    steps, every, held = (a or b for a, b in zip(given, DEFAULTS[options.device], strict=True))
    precision = options.precision or ("bf16" if options.device == "cuda" else "fp32")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = options.data.absolute() if options.data else make_pairs(folder)
        validation = folder / "validation.jsonl"
        validation.write_text("\n".join((data / "dev.jsonl").read_text().splitlines()[:held]))
        train_file = folder / "copies.jsonl"
        train_file.write_text((data / "train.jsonl").read_text() * options.copies)
        model = (
            str(Path(options.model).absolute()) if Path(options.model).exists() else options.model
        )
        if options.model in T5_SIZES:
            model = make_model(folder / "t5", options.model, data / "train.jsonl")
        sizes = {"batch": options.batch, "steps": steps, "every": min(every, steps)}
        spec = job_spec(
            model,
            train_file,
            validation,
            device=options.device,
            precision=precision,
            **sizes,
        )
        if options.model in T5_SIZES:  # it never learns to stop, so it is stopped at a fair length
            spec["evaluation"]["maxNewTokens"] = 24

        title = f"{options.model} in {precision} on {options.device}: {sizes}, {held} to evaluate"
        race(title, spec, folder, ["stoker", *options.peers], options.rounds)


if __name__ == "__main__":
    main()
