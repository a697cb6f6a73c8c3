"""An EncodeJob's bookkeeping at scale: planning, an unchanged rerun, `inspect` and `verify`.

Samples are pairs of files with a 500-character caption in a CSV table, as in the paired-video job.
Every file is a hard link to one tiny picture.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil

import common  # noqa: F401
from stoker_worker.encode.prepare import Preparer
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


def write_job(work, samples):
    write_source(work / f"source-{samples}", samples)
    source = {"path": work / f"source-{samples}", "metadata": "metadata.csv", "id": "{id}"}
    model = {"path": str(work / "model"), "maxTokens": 4}
    size = {"width": 16, "height": 16}
    spec = job_spec(model, source | {"streams": STREAMS}, work / f"encoded-{samples}", size=size)
    job = {"apiVersion": "stoker.dev/v1alpha1", "kind": "EncodeJob", "metadata": {"name": "scale"}}
    (work / "job.json").write_text(json.dumps(job | {"spec": spec}))
    return spec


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


def largest_process(root):
    """Sampled, since the kernel's own peak starts at that of the process that forked it."""
    with suppress(psutil.Error):
        return max(each.memory_info().rss for each in [root, *root.children(recursive=True)])
    return 0


def measure(title, work, *arguments):
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, "-m", "stoker_cli", *map(str, arguments)]
        process = psutil.Popen(command, cwd=work, stdout=output, stderr=errors)
        while process.poll() is None:
            peak = max(peak, largest_process(process))
            time.sleep(0.1)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{title} failed:\n{output.read()}{errors.read()}")
        seconds = time.perf_counter() - start
        print(
            f"{title:44} {seconds:6.1f} s, {peak / 2**20:5.0f} MiB in its largest process",
            flush=True,
        )
        return output.read()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", type=int, default=620_000, metavar="SAMPLES", help="0 skips it")
    parser.add_argument("--rerun", type=int, default=62_000, metavar="SAMPLES", help="0 skips it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        save_pipeline("pixart", work / "model")
        if samples := arguments.plan:
            write_job(work, samples)
            printed = measure(
                f"stoker plan, {samples:,} pairs", work, "plan", "job.json", "-o", "json"
            )
            assert json.loads(printed)[0]["encode"] == samples
        if samples := arguments.rerun:
            spec = write_job(work, samples)
            encode_quickly(spec)
            title = f"stoker run, {samples:,} pairs, unchanged"
            printed = measure(title, work, "run", "job.json", "-o", "json")
            assert json.loads(printed)["items"][0]["status"]["samples"]["reused"] == samples
            for command in ("inspect", "verify"):
                measure(
                    f"stoker {command}, {samples:,} pairs", work, command, spec["output"]["path"]
                )


if __name__ == "__main__":
    main()
