"""The same training on any number of processes, sharded or not, stopped or not."""

import json
import signal
from collections import Counter
from functools import partial

import pytest

from stoker_worker.dataset import Dataset
from stoker_worker.media.geometry import bucket
from support.checks import wait_for
from support.diffusion import (
    history,
    losses,
    record_samples,
    sample_files,
    train,
    without_text_encoders,
)
from support.encoding import encode, job_spec, picture
from support.workers import Workers, run_job

# The aspect buckets of a real run that threw away every one smaller than its batch of 8.
BUCKETS = [65, 34, 17, 8, 6, 4, 4, 3, 3, 3, 2, 2] + [1] * 11
LORA_FILE = "model/pytorch_lora_weights.safetensors"


def test_every_image_of_every_bucket_trains_once_an_epoch(encoded, tmp_path):
    data, photos = encoded("pixart"), tmp_path / "photos"
    photos.mkdir()
    sizes = {bucket((width, 96), 128, 16): (width, 96) for width in range(24, 385)}
    for size, count in zip(sizes.values(), BUCKETS, strict=False):
        for number in range(count):
            picture(number, *size).save(photos / f"{size[0]}-{number}.png")
    source = {"path": photos, "caption": {"fileName": True}}
    encode(
        job_spec(data.model, source, tmp_path / "data", size={"resolution": 128, "multipleOf": 16})
    )
    examples = Dataset(str(tmp_path / "data")).examples()
    shapes = Counter(example.variants[0].row.shape for example in examples)
    assert sorted(shapes.values(), reverse=True) == BUCKETS

    first_losses = []
    for ranks in (1, 2, 3):
        output, seen = tmp_path / f"run-{ranks}", tmp_path / f"seen-{ranks}"
        seen.mkdir()
        training = {"globalBatchSize": 8, "epochs": 2, "learningRate": 1e-3}
        spec = data.spec(output, training, lora={}, datasets=[{"path": str(tmp_path / "data")}])
        del spec["training"]["steps"]
        run_job("TrainJob", spec, tmp_path, ranks=ranks, setup=partial(record_samples, seen))

        lines = [line for file in seen.iterdir() for line in file.read_text().splitlines()]
        expected = [[epoch, example.id] for epoch in (0, 1) for example in examples]
        assert sorted(map(json.loads, lines)) == expected
        assert len(list(seen.iterdir())) == ranks
        first_losses.append(losses(history(output))[:3])
    assert first_losses[1:] == [pytest.approx(first_losses[0], rel=1e-4)] * 2


@pytest.mark.parametrize(
    ("kind", "lora"), [("wan", None), ("flux", {}), ("sd", None)], ids=["wan", "flux-lora", "sd"]
)
def test_fsdp_trains_evaluates_and_samples_as_one_process_does(kind, lora, encoded, tmp_path):
    prompts = [{"text": "a", "steps": 2}, {"text": "b", "steps": 1}, {"text": "c", "steps": 2}]
    prompts.append({"text": "d", "steps": 2, "guidance": 1, "width": 32})

    def spec(name, **training):
        training |= {"steps": 3, "learningRate": 1e-3, "emaDecay": 0.9, "globalBatchSize": 3}
        datasets = [{"path": encoded(kind).dataset, "repeats": 2}]
        options = {"lora": lora, "validationFraction": 0.3, "datasets": datasets}
        evaluation = {"everySteps": 2, "prompts": prompts}
        return encoded(kind).spec(tmp_path / name, training, evaluation, **options)

    alone = train(spec("alone"))
    sharded = spec("sharded", parallelism="fsdp", gradientCheckpointing=True, microBatchSize=1)
    run_job("TrainJob", sharded, tmp_path, ranks=2)

    for found, expected in zip(history(tmp_path / "sharded"), alone, strict=True):
        assert found.get("eval", found) == pytest.approx(expected.get("eval", expected), rel=1e-4)
    names = [[file.name for file in sample_files(tmp_path / run)] for run in ("alone", "sharded")]
    assert names[0] == names[1] and len(names[0]) == 2 * len(prompts)


def test_fsdp_takes_a_bf16_base_under_fp32_adapters(encoded, tmp_path):
    def spec(name, **training):
        training |= {"steps": 2, "precision": "bf16"}
        return encoded("wan").spec(tmp_path / name, training, lora={})

    run_job("TrainJob", spec("sharded", parallelism="fsdp"), tmp_path, ranks=2)
    assert losses(history(tmp_path / "sharded")) == pytest.approx(losses(train(spec("one"))), 0.01)


def test_a_stopped_run_resumes_to_the_same_bytes_without_its_text_encoder(encoded, tmp_path):
    def spec(name):
        training = {"steps": 20, "learningRate": 1e-3, "emaDecay": 0.9, "globalBatchSize": 2}
        evaluation = {"prompts": [{"text": "a pier", "steps": 2}]}
        options = {"lora": {"dropout": 0.1}, "captionDropout": 0.3}
        return encoded("pixart").spec(tmp_path / name, training, evaluation, **options)

    run_job("TrainJob", spec("whole"), tmp_path, ranks=3)
    with Workers("TrainJob", spec("stopped"), tmp_path, ranks=3) as first:
        wait_for(lambda: first.report().get("done") or any(first.codes), interval=0.005)
        first.signal(signal.SIGTERM)
        first.wait()
    run_job(
        "TrainJob",
        spec("stopped"),
        tmp_path,
        ranks=3,
        uid=first.uid,
        attempt=2,
        setup=without_text_encoders,
    )

    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    assert (stopped / LORA_FILE).read_bytes() == (whole / LORA_FILE).read_bytes()
    assert sample_files(stopped)[0].read_bytes() == sample_files(whole)[0].read_bytes()
    assert history(stopped) == history(whole)
