"""Planning WebDataset shards: the first time, and from the listings that a run keeps.

Each sample is a tiny picture and a caption. Every shard is a hard link to one tar file, so the
disk's speed plays no part.
"""

import argparse
import io
import json
import os
import tarfile
import tempfile
from pathlib import Path

from encode_scale import measure
from programs import write_job
from stoker_api.encode import EncodeJobSpec
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.encode.recipe import Recipe
from stoker_worker.sources.scan import SourceFindings, scan
from stoker_worker.storage import open_store
from stoker_worker.weights.hub import Hub
from support.encoding import job_spec, png
from support.pipelines import save_pipeline


def write_shards(folder, shards, samples_each):
    folder.mkdir()
    picture = png(0, 16, 16)
    with tarfile.open(first := folder / "00000.tar", "w") as tar:
        for number in range(samples_each):
            for suffix, data in (("png", picture), ("txt", b"a long scene " * 20)):
                member = tarfile.TarInfo(f"{number:09}.{suffix}")
                # As in WebDataset's own writer, a time with a fraction adds a second header.
                member.size, member.mtime = len(data), 1.5
                tar.addfile(member, io.BytesIO(data))
    for shard in range(1, shards):
        os.link(first, folder / f"{shard:05}.tar")


def keep_listings(spec):
    """What a run does before it encodes."""
    spec = EncodeJobSpec.model_validate(spec)
    recipe, output = Recipe(spec, Encoder(spec.model, Hub())), open_store(spec.output.path)
    for _ in scan(recipe, output, "benchmark", SourceFindings(), may_write=True):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=1000)
    parser.add_argument("--samples-each", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    samples = arguments.shards * arguments.samples_each
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        model = save_pipeline("pixart", work / "model")
        write_shards(work / "shards", arguments.shards, arguments.samples_each)
        spec = job_spec(str(model), work / "shards", work / "encoded")
        command = "plan", write_job("EncodeJob", spec, work), "-o", "json"

        def plan(title):
            run = measure(f"{samples:,} samples, {title}", arguments.rounds, *command, folder=work)
            assert json.loads(run.output)[0]["encode"] == samples

        plan("from the shards")
        keep_listings(spec)
        plan("from kept listings")


if __name__ == "__main__":
    main()
