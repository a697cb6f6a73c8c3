"""Sampling never costs a run its steps or its model."""

import json
from functools import partial

import pytest
import torch

from stoker_api.protocol import ExitCode
from stoker_worker.train.step import Stepper
from support.diffusion import build_task, sample_files, train
from support.encoding import new_process, notes_of
from support.train_faults import fail_in_sampling
from support.workers import run_job

PROMPTS = [{"text": text, "steps": 9, "guidance": 1} for text in ("a pier", "two boats")]


def names(output):
    return [f"{file.parent.name[-1]}/{file.name}" for file in sample_files(output)]


def saved_steps(output):
    return sorted(int(file.parent.name[-8:]) for file in output.glob("checkpoints/*/*.json"))


@pytest.fixture
def attempt(encoded, tmp_path):
    def attempt(number, fault, ranks=1, evaluation=None, **training):
        evaluation = {"prompts": PROMPTS} | (evaluation or {})
        spec = encoded("pixart").spec(tmp_path, {"steps": 2} | training, evaluation)
        setup = fault and partial(fail_in_sampling, 1, fault)
        options = {"uid": "job", "attempt": number, "ranks": ranks, "setup": setup, "check": False}
        return run_job("TrainJob", spec, tmp_path, **options)

    return attempt


@pytest.mark.parametrize(("ranks", "parallelism"), [(1, "ddp"), (2, "fsdp")])
def test_a_stop_is_heard_between_denoising_steps(attempt, tmp_path, ranks, parallelism):
    options = {"ranks": ranks, "parallelism": parallelism, "evaluation": {"everySteps": 1}}
    workers = attempt(1, "stop", **options)
    assert workers.codes == [ExitCode.INTERRUPTED] * ranks
    assert "not heard" not in workers.log
    assert saved_steps(tmp_path) == [1]
    assert not any(attempt(2, None, **options).codes)
    assert names(tmp_path) == [
        f"{n}/{name}.png" for n in "12" for name in ("00-a-pier", "01-two-boats")
    ]


@pytest.mark.parametrize(
    ("fault", "options", "attempts", "cause"),
    [
        ("memory", {}, 1, "the device ran out of memory"),
        ("kill", {}, 3, "its process died"),
        ("memory", {"ranks": 2, "parallelism": "fsdp"}, 2, "the device ran out of memory"),
    ],
)
def test_a_sample_that_fails_costs_only_itself(attempt, tmp_path, fault, options, attempts, cause):
    for number in range(1, attempts + 1):
        workers = attempt(number, fault, **options)
        assert json.loads((tmp_path / "model/stoker.json").read_text())["step"] == 2
        assert any(workers.codes) == (number < attempts)
    assert f"no sample of evaluation.prompts[1]: {cause}" in workers.report()["notes"]["samples"]
    assert names(tmp_path) == ["2/00-a-pier.png"]


def test_a_finished_run_samples_new_prompts_and_keeps_the_old(encoded, tmp_path):
    def run(prompts):
        spec = encoded("pixart").spec(tmp_path, evaluation={"prompts": prompts})
        train(spec, process=(process := new_process()))
        return notes_of(process)

    run(PROMPTS[:1])
    (first,) = sample_files(tmp_path)
    before = first.read_bytes()
    assert "1 prompt(s) without a sample got one" in run(PROMPTS)
    run([PROMPTS[0] | {"seed": 7}])
    assert names(tmp_path) == ["1/00-a-pier-2.png", "1/00-a-pier.png", "1/01-two-boats.png"]
    assert first.read_bytes() == before


def test_new_weights_do_not_depend_on_what_was_loaded_before(encoded, tmp_path):
    # The first job loads the text encoder for its prompt, and the second has no need to.
    weights = [
        build_task(encoded("sd").spec(tmp_path, None, evaluation, lora={})).model.state_dict()
        for evaluation in ({"prompts": PROMPTS}, None)
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("training", "repeats", "steps"),
    [({}, 1, 1000), ({}, 1200, 1200), ({"epochs": 2}, 1, 2), ({"steps": 5}, 1, 5)],
)
def test_the_length_of_training(encoded, tmp_path, training, repeats, steps):
    datasets = [{"path": encoded("pixart").dataset, "repeats": repeats}]
    spec = encoded("pixart").spec(tmp_path, {"steps": None} | training, datasets=datasets)
    stepper = Stepper(build_task(spec))
    stepper.close()
    assert stepper.total == steps


@pytest.mark.parametrize(("lora", "exports"), [({}, ["1", "2"]), (None, [])])
def test_only_a_lora_is_exported_at_every_checkpoint(encoded, tmp_path, lora, exports):
    train(encoded("pixart").spec(tmp_path, {"steps": 2}, None, {"everySteps": 1}, lora=lora))
    assert [folder.name[-1] for folder in sorted(tmp_path.glob("exports/*"))] == exports
