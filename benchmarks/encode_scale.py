"""An EncodeJob's bookkeeping at scale: planning, an unchanged rerun, `inspect` and `verify`.

Samples are pairs of files with a 500-character caption in a CSV table, as in the paired-video job.
Every file is a hard link to one tiny picture.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

from common import spread
from programs import stoker, write_job
from stoker_worker.encode.execute.prepare import Preparer
from support.encoding import encode, job_spec, png
from support.pipelines import save_pipeline

STREAMS = {"gt": "{video path}", "corrupted": "generated/{id}.png"}
LINKS_PER_FILE = 50_000  # ext4 allows 65,000


def write_source(root, samples):
    (root / "generated").mkdir(parents=True)
    with (root / "metadata.csv").open("w") as table:
        table.write("id,video path,caption\n")
        for number in range(samples):
            folder = f"videos/group_{number // 5000:04}"
            if number % 5000 == 0:
                (root / folder).mkdir(parents=True)
            if 2 * number % LINKS_PER_FILE == 0:
                (original := root / f"original-{number}").write_bytes(png(0, 16, 16))
            os.link(original, f"{root}/{folder}/{number:036}.png")
            os.link(original, f"{root}/generated/{number:036}.png")
            table.write(f"{number:036},{folder}/{number:036}.png,{number} {'a long scene ' * 38}\n")


def write_inputs(work, samples):
    write_source(work / f"source-{samples}", samples)
    source = {"path": work / f"source-{samples}", "metadata": "metadata.csv", "id": "{id}"}
    model = {"path": str(work / "model"), "maxTokens": 4}
    size = {"width": 16, "height": 16}
    return job_spec(model, source | {"streams": STREAMS}, work / f"encoded-{samples}", size=size)


def encode_quickly(spec):
    """The first run is not what is measured. All files are alike, so one result serves them all."""
    real, first = Preparer.prepare, []

    def prepare(self, prepared):
        if not first:
            real(self, prepared)
            first.append(prepared)
        for name in ("job", "text_key", "text", "media", "pixels"):
            setattr(prepared, name, getattr(first[0], name))
        prepared.caption = prepared.sample.caption

    with patch.object(Preparer, "prepare", prepare):
        encode(spec | {"decoding": {"processes": 1}})


def measure(title, rounds, *arguments, folder):
    runs = [stoker(*arguments, folder=folder) for _ in range(rounds)]
    seconds, peak = [run.seconds for run in runs], max(run.peak_mib for run in runs)
    print(f"{title:40} {spread(seconds)}, {peak:4.0f} MiB in its largest process", flush=True)
    return runs[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"type": int, "nargs": "*", "metavar": "SAMPLES"}
    parser.add_argument("--plan", default=[62_000, 620_000], **sizes)
    parser.add_argument("--rerun", default=[6_200, 62_000], **sizes)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        save_pipeline("pixart", work / "model")
        for samples in sorted({*arguments.plan, *arguments.rerun}):
            spec = write_inputs(work, samples)
            job = write_job("EncodeJob", spec, work), "-o", "json"

            def timed(command, *options, samples=samples):
                title = f"stoker {command}, {samples:,} pairs"
                return measure(title, arguments.rounds, command, *options, folder=work)

            if samples in arguments.plan:
                assert json.loads(timed("plan", *job).output)[0]["encode"] == samples
            if samples in arguments.rerun:
                encode_quickly(spec)
                assert timed("run", *job).status["samples"]["reused"] == samples
                for command in ("inspect", "verify"):
                    timed(command, spec["output"]["path"])


if __name__ == "__main__":
    main()
