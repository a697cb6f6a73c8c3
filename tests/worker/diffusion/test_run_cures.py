"""Each cure that the training loop or the diffusion task names is followed, and works."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from stoker_api.protocol import BadInput
from support import train_faults as faults
from support.cures import changed, delete, write
from support.diffusion import train
from support.encoding import new_process, notes_of
from support.workers import run_job


@pytest.fixture
def spec(encoded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return encoded("pixart").spec("out", {"steps": 2}, lora={"rank": 1})


def trained(spec):
    train(spec)
    shutil.copytree("out", "backup")
    return spec


def restore(spec):
    shutil.copytree("backup/checkpoints", "out/checkpoints", dirs_exist_ok=True)
    return spec


def prompt(**fields):
    return changed("evaluation.prompts", [{"text": "a pier", "steps": 1} | fields])


ELSEWHERE = changed("output.path", "new")
LONGER = changed("training.steps", 3)
WEIGHTS = "out/model/pytorch_lora_weights.safetensors"
SEEDED = [trained, changed("training.seed", 1)]
DAMAGED = [trained, delete("out/checkpoints/*/optimizer*")]
# What is done to a sound job, the words of the cure, and what follows them.
CASES = [
    ([write("out/run.json", "{}")], "Choose another output.path", ELSEWHERE),
    (SEEDED, "Choose another output.path", ELSEWHERE),
    (SEEDED, "delete that folder", delete("out")),
    (DAMAGED, "Restore the files", restore),
    (DAMAGED, "choose another output.path", ELSEWHERE),
    ([trained, delete("out/checkpoints")], "Restore checkpoints/", restore),
    ([trained, delete("out/checkpoints"), delete("out/model")], "choose another", ELSEWHERE),
    (
        [trained, write("out/history.jsonl", "mine\n"), LONGER],
        "Move it away",
        delete("out/history.jsonl"),
    ),
    ([trained, write(WEIGHTS, "mine"), LONGER], "Move it away", delete(WEIGHTS)),
    ([trained, write(WEIGHTS, "mine")], "delete it and run the job again", delete(WEIGHTS)),
    ([trained, changed("training.steps", 1)], "Set training.steps to 2 or more", LONGER),
    ([trained, changed("training.learningRate", 0.01)], "Raise training.steps", LONGER),
    (
        [changed("diffusion.validationFraction", 0.9)],
        "Lower it",
        changed("diffusion.validationFraction", 0.3),
    ),
    (
        [changed("evaluation.metric", "loss")],
        "need diffusion.validationFraction",
        changed("diffusion.validationFraction", 0.3),
    ),
    ([prompt(width=40)], "must be multiples of 16", prompt(width=48)),
    ([prompt(frames=5)], "frames is only for video", prompt()),
    ([prompt(image="a.png")], "takes no image", prompt()),
]


def complaint(spec):
    try:
        train(spec, process=(process := new_process()))
    except BadInput as error:
        return error.message
    return notes_of(process)


@pytest.mark.parametrize(("steps", "words", "follow"), CASES, ids=[case[1] for case in CASES])
def test_a_cure(spec, steps, words, follow):
    for step in steps:
        spec = step(spec)
    assert words in complaint(spec)
    spec = follow(spec)
    train(spec, process=(process := new_process()))
    assert words not in notes_of(process)
    assert Path(spec["output"]["path"], "model", Path(WEIGHTS).name).stat().st_size > 1000


def outcome(spec, **options):
    failure = run_job("TrainJob", spec, Path.cwd(), check=False, **options).failure
    return failure["message"] if failure else "Succeeded"


def test_making_room_on_a_full_disk(spec):
    assert "Make room" in outcome(spec, setup=partial(faults.fill_disk, [2], 0))
    assert outcome(spec) == "Succeeded"


def test_fp8_without_fsdp(spec):
    spec = changed("diffusion.base.precision", "fp8")(spec)
    assert "Use parallelism: ddp" in outcome(changed("training.parallelism", "fsdp")(spec), ranks=2)
    assert outcome(spec, ranks=2) == "Succeeded"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_training_without_the_missing_gpu(spec):
    spec = changed("workers.gpusPerNode", 1)(spec)
    assert "lower workers.gpusPerNode, or set workers.device to cpu" in outcome(spec)
    assert outcome(changed("workers.device", "cpu")(spec)) == "Succeeded"
    assert outcome(changed("workers.gpusPerNode", 0)(spec)) == "Succeeded"
