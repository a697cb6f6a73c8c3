"""A TrainJob changes no byte that it did not write, and never ends with less than it found."""

import json
import random
import shutil

import pytest

from stoker_api.protocol import BadInput
from support.diffusion import train
from support.encoding import new_process, notes_of
from support.outputs import contents, damage_some, put
from support.seq2seq import Job

TRAINED = 4
SECTIONS = {
    "seq2seq": {"validation": "dev.jsonl"},
    "training": {"steps": TRAINED, "schedule": "constant"},
    "evaluation": {"generate": True, "maxNewTokens": 2},
    "checkpoint": {"everySteps": 2},
}
FOREIGN = [
    "history.jsonl",
    "run.json",
    "model/README.md",
    "model/config.json",
    "samples/mine.png",
    "samples/step-00000006.jsonl",
    "checkpoints/step-00000002/merged.safetensors",
    "checkpoints/step-00000009/notes.txt",
    "checkpoints/step-7/model.bin",
    "events.out.tfevents.1.mine",
    "exports/mine.safetensors",
]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("finished"), **SECTIONS)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(job.folder)
        train(job.spec())
    return job


@pytest.fixture
def run(finished, tmp_path, monkeypatch):
    """Runs a job over a copy of the finished one's output. Returns its reason, and its message."""
    monkeypatch.chdir(finished.folder)
    shutil.copytree(finished.output, tmp_path, dirs_exist_ok=True)

    def run(steps, output=tmp_path):
        spec = finished.spec(training={"steps": steps}, output={"path": str(output)})
        try:
            train(spec, process=(process := new_process()))
        except BadInput as error:
            return error.reason, error.message
        return "Succeeded", notes_of(process)

    return run


def model_step(output):
    return json.loads((output / "model/stoker.json").read_text())["step"]


@pytest.mark.parametrize("seed", range(2 * len(FOREIGN)))
def test_foreign_files_are_never_changed(run, tmp_path, seed):
    dice, output = random.Random(seed), tmp_path if seed % 2 else tmp_path / "new"
    theirs = put(output, [FOREIGN[seed // 2], dice.choice(FOREIGN[4:])])
    found = contents(output)
    reason, _ = run(6, output)
    if reason == "Succeeded":
        assert model_step(output) == 6
        assert contents(output).items() >= theirs.items()
    else:
        assert reason == "OutputNotEmpty"
        assert contents(output) == found


@pytest.mark.parametrize("seed", range(40))
def test_a_damaged_output_never_loses_more(run, tmp_path, seed):
    dice = random.Random(seed)
    patterns = ["checkpoints", "checkpoints/*", "checkpoints/*/*", "checkpoints/*4/*", "model/*"]
    damage_some(dice, tmp_path, [*patterns, "*.json*", ".stoker", ".stoker/sequence/*"])
    found, steps = contents(tmp_path), dice.choice([1, 3, TRAINED, 6])
    reason, message = run(steps)
    left = contents(tmp_path)
    if reason != "Succeeded":
        assert reason in ("OutputNotEmpty", "CheckpointsDamaged", "SettingTooLate"), message
        assert left == found
        return
    assert model_step(tmp_path) >= TRAINED
    weights = left["model/model.safetensors"]
    assert len(weights) > 100_000 or "has changed since" in message
    if steps <= TRAINED:  # nothing newer can have taken their place
        assert left.keys() >= {key for key in found if key.startswith("checkpoints")}


def test_a_model_is_not_replaced_by_a_less_trained_one(run, tmp_path):
    shutil.rmtree(tmp_path / "checkpoints/step-00000004")
    found = contents(tmp_path)
    assert "would go back to step 2 and end at 3" in run(3)[1]
    assert contents(tmp_path) == found
    shutil.rmtree(tmp_path / "checkpoints")
    assert [run(steps)[0] for steps in (2, 9)] == ["OutputNotEmpty"] * 2
    assert contents(tmp_path)["model/model.safetensors"] == found["model/model.safetensors"]


@pytest.mark.parametrize("lost", ["optimizer*", "checkpoint.json"])
def test_a_lone_checkpoint_that_lacks_a_file_is_kept(run, tmp_path, lost):
    for folder in ("model", "checkpoints/step-00000002"):
        shutil.rmtree(tmp_path / folder)
    next(tmp_path.glob(f"checkpoints/*/{lost}")).unlink()
    found = contents(tmp_path)
    assert run(6)[0] == "CheckpointsDamaged"
    assert contents(tmp_path) == found


def test_a_damaged_checkpoint_is_neither_pruned_nor_counted(finished, run, tmp_path):
    shutil.rmtree(tmp_path / "model")
    next(tmp_path.glob("checkpoints/*4/optimizer*")).unlink()
    (weights,) = tmp_path.glob("checkpoints/*4/model*")
    spec = finished.spec(training={"steps": 9}, output={"path": str(tmp_path)})
    train(spec | {"checkpoint": {"everySteps": 3}}, process=(process := new_process()))
    assert "step 4 is damaged" in notes_of(process)
    assert [path.name[-1] for path in sorted(tmp_path.glob("checkpoints/*"))] == ["4", "6", "9"]
    assert weights.exists()
