"""How long training pauses for each checkpoint, on storage so slow that a save takes 30 s.

The model is a seeded random T5 of t5-small's size, whose checkpoint is 726 MB.
"""

import argparse
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import transformers

import common  # noqa: F401  (it puts the tests' support on the path)
from seq2seq import make_model, make_pairs
from support.checks import wait_for
from support.train_faults import slow_storage
from support.workers import Workers

CHECKPOINT_BYTES = 726e6
SAVED = re.compile(r"Saved step (\d+) in ([\d.]+) s; training paused for ([\d.]+) s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--save-seconds", type=float, default=30)
    parser.add_argument("--saves", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        train = make_pairs(Path(scratch)) / "train.jsonl"
        model = make_model(Path(scratch, "t5"), "small", train)
        spec = {
            "workers": {"device": options.device},
            "seq2seq": {"model": model, "train": str(train)},
            "training": {"globalBatchSize": 4, "steps": 1_000_000},
            "checkpoint": {"everySteps": 5},  # far more often than the storage allows
            "output": {"path": "output"},
        }
        setup = partial(slow_storage, CHECKPOINT_BYTES / options.save_seconds)
        with Workers("TrainJob", spec, scratch, setup=setup) as workers:

            def enough():
                assert workers.codes == [None], workers.log
                return len(SAVED.findall(workers.log)) >= options.saves

            wait_for(lambda: workers.report().get("done") or enough())
            started = time.monotonic()
            wait_for(enough, timeout=3600, interval=0.5)
            for step, took, paused in SAVED.findall(workers.log):
                print(f"step {step}: saved in {took} s, training paused {paused} s")
            report, seconds = workers.report(), time.monotonic() - started
    lost = report["stages"]["checkpoint"]
    print(f"{report['done']} steps in {seconds:.0f} s, of which {lost:.2f} s went to checkpoints")


if __name__ == "__main__":
    main()
