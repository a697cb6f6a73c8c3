"""Checkpoints: exact resume, SIGTERM, damage, a full disk, and whose output it is."""

import json
import shutil
from functools import partial

import pytest
from safetensors.torch import load_file

from stoker_api.protocol import ExitCode
from stoker_worker.storage import open_store
from support import train_faults as faults
from support.checks import wait_for
from support.outputs import contents
from support.seq2seq import Job, figures_of, loss_events, save_model
from support.workers import Workers

EVERY_STEP = {"everySteps": 1, "keep": 2}


def results(output):
    """All but the bookkeeping, and TensorBoard's files, which hold clock times."""
    return {key: data for key, data in contents(output).items() if not key.startswith("events")}


@pytest.mark.parametrize(("parallelism", "kills"), [("ddp", range(1, 8)), ("fsdp", [2, 5])])
def test_three_ranks_killed_after_any_step_end_with_the_same_bytes(tmp_path, parallelism, kills):
    job = Job(
        tmp_path,
        "flan",
        seq2seq={"dropout": 0.1, "validation": "dev.jsonl"},
        training={"steps": 20, "parallelism": parallelism, "warmupSteps": 2, "emaDecay": 0.9},
        evaluation={"everySteps": 2, "patience": 2, "verdictDelaySteps": 1},
        checkpoint=EVERY_STEP,
    )
    losses = partial(faults.script_losses, {2: 1.0, 4: 2.0, 6: 3.0})
    job.run(ranks=3, setup=losses, output={"path": "alone"})
    assert [line["step"] for line in job.steps("alone")] == list(range(1, 8))
    assert job.checkpoints("alone") == [2, 6, 7]
    for step in kills:
        setup = partial(faults.together, [losses, partial(faults.kill_at, step)])
        assert all(job.run(ranks=3, setup=setup, attempt=step, check=False).codes)
    assert "Resumed from" in job.run(ranks=3, setup=losses, attempt=99).log
    assert results(job.output) == results(tmp_path / "alone")


def test_a_checkpoint_loads_at_any_process_count(tmp_path):
    job = Job(tmp_path, "flan", training={"steps": 5, "schedule": "constant"})
    job.run(output={"path": "alone"})
    layouts = [(3, "fsdp"), (2, "fsdp"), (1, "ddp"), (2, "fsdp"), (2, "ddp")]
    for steps, (ranks, parallelism) in enumerate(layouts, 1):
        job.run(
            ranks=ranks, uid=f"job-{steps}", training={"steps": steps, "parallelism": parallelism}
        )
    assert figures_of(job.steps()) == pytest.approx(figures_of(job.steps("alone")), rel=1e-4)


@pytest.mark.parametrize("moment", ["step", "evaluation"])
def test_sigterm_to_one_rank_saves_and_loses_no_step(tmp_path, moment):
    job = Job(tmp_path, seq2seq={"dropout": 0.1, "validation": "dev.jsonl"})
    sections = {"training": {"steps": 4}, "evaluation": {"everySteps": 3}}
    stop = partial(faults.terminate_in, moment, 3 if moment == "evaluation" else 2, 1)
    assert job.run(ranks=2, setup=stop, check=False, **sections).codes == [ExitCode.INTERRUPTED] * 2
    assert job.checkpoints() == [job.steps()[-1]["step"]] == [3 if moment == "evaluation" else 2]
    job.run(ranks=2, attempt=2, **sections)
    job.run(ranks=2, output={"path": "alone"}, **sections)
    assert job.history() == job.history("alone")


def test_sigterm_in_the_last_step_is_not_success(tmp_path):
    job = Job(tmp_path)
    workers = job.run(setup=partial(faults.terminate_in, "step", 3, 0), check=False)
    assert workers.codes == [ExitCode.INTERRUPTED]
    assert job.checkpoints() == [3]


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def test_damage_loses_only_the_newest_checkpoint(tmp_path):
    job = Job(tmp_path, seq2seq={"dropout": 0.1}, checkpoint=EVERY_STEP)
    job.run()
    whole = results(job.output)
    damages = [
        ("optimizer*", flip_a_bit, "does not match its hash"),
        ("checkpoint.json", flip_a_bit, "checkpoint.json"),
        ("model*", lambda file: file.write_bytes(file.read_bytes()[:999]), "match its hash"),
        ("model*", lambda file: file.unlink(), "is missing"),
    ]
    for pattern, damage, message in damages:
        damage(next(job.output.glob(f"checkpoints/step-00000003/{pattern}")))
        log = job.run().log
        assert "The checkpoint of step 3 is damaged" in log
        assert message in log
        assert "Resumed from the checkpoint of step 2" in log
        assert results(job.output) == whole

    for file in job.output.glob("checkpoints/*/model*"):
        flip_a_bit(file)
    assert job.run(check=False).failure["reason"] == "CheckpointsDamaged"
    assert job.checkpoints() == [2, 3]


def test_a_half_written_checkpoint_is_skipped(tmp_path):
    job = Job(tmp_path, checkpoint=EVERY_STEP)
    job.run(setup=partial(faults.kill_before_commit, 3), check=False)
    assert "step 3 is incomplete" in job.run(attempt=2).log
    assert [line["step"] for line in job.steps()] == [1, 2, 3]


@pytest.mark.parametrize(("ranks", "parallelism"), [(1, "ddp"), (2, "fsdp")])
def test_a_full_disk_costs_that_checkpoint_only(tmp_path, ranks, parallelism):
    job = Job(tmp_path, checkpoint=EVERY_STEP, training={"parallelism": parallelism, "steps": 4})
    workers = job.run(ranks=ranks, setup=partial(faults.fill_disk, [2, 4], ranks - 1), check=False)
    assert "The checkpoint of step 2 was not saved" in workers.log
    assert workers.failure["reason"] == "OutputFull"
    assert sorted(path.name[-1] for path in job.output.glob("checkpoints/*")) == ["1", "3"]


def test_training_goes_on_while_storage_is_stuck(tmp_path):
    job = Job(tmp_path, training={"steps": 50}, checkpoint=EVERY_STEP)
    hold = partial(faults.hold_checkpoints_until, tmp_path / "go")
    with Workers("TrainJob", job.spec(), tmp_path, setup=hold) as workers:
        wait_for(lambda: workers.report().get("done") == 50)
        assert not job.checkpoints()
        (tmp_path / "go").touch()
        assert workers.wait() == [0]
    assert job.checkpoints()[-1] == 50


def test_the_best_weights_outlast_stuck_storage(tmp_path):
    job = Job(tmp_path, training={"steps": 50, "schedule": "constant"})
    spec = job.spec(seq2seq={"validation": "dev.jsonl"}, evaluation={"everySteps": 1})
    losses = partial(faults.script_losses, {step: abs(step - 40) for step in range(51)})
    hold = partial(faults.hold_checkpoints_until, tmp_path / "go")
    with Workers("TrainJob", spec, tmp_path, setup=partial(faults.together, [losses, hold])) as run:
        wait_for(lambda: run.report().get("done") == 50)
        (tmp_path / "go").touch()
        assert run.wait() == [0]
    assert [folder.name for folder in job.output.glob("checkpoints/best-*")] == ["best-00000040"]
    shutil.rmtree(job.output / "model")
    job.run(setup=losses, seq2seq={"validation": "dev.jsonl"})
    job.run(training={"steps": 40}, output={"path": "forty"})
    best = (tmp_path / "forty/model/model.safetensors").read_bytes()
    assert (job.output / "model/model.safetensors").read_bytes() == best


def test_saves_by_epochs_and_by_minutes(tmp_path):
    job = Job(tmp_path, training={"steps": None, "epochs": 2})
    job.run(checkpoint={"everyEpochs": 1, "keep": 9})
    assert job.checkpoints() == [3, 6]
    job.run(checkpoint={"everyMinutes": 1e-9, "keep": 9}, output={"path": "often"})
    assert job.checkpoints("often") == [1, 2, 3, 4, 5, 6]


def test_another_runs_output_is_refused_untouched(tmp_path):
    job = Job(tmp_path)
    job.run()
    before = results(job.output)
    others = {
        "model": {"seq2seq": {"model": save_model(tmp_path / "other", seed=1)}},
        "globalBatchSize": {"training": {"globalBatchSize": 4}},
    }
    for name, sections in others.items():
        failure = job.run(check=False, uid=name, **sections).failure
        assert failure["reason"] == "OutputMismatch"
        assert f"a different {name}." in failure["message"]
        assert results(job.output) == before
    failure = job.run(
        check=False, output={"path": str(shutil.copytree(job.model, tmp_path / "x/model").parent)}
    ).failure
    assert "something else" in failure["message"]

    moved = shutil.copytree(job.model, tmp_path / "moved")
    job.run(uid="longer", seq2seq={"model": str(moved)}, training={"steps": 5})
    assert [line["step"] for line in job.steps()] == [1, 2, 3, 4, 5]


def test_checkpoints_hold_no_pickle_and_tensorboard_matches_the_history(tmp_path):
    job = Job(tmp_path)
    job.run()
    folder = job.output / "checkpoints/step-00000003"
    manifest = json.loads((folder / "checkpoint.json").read_text())
    assert manifest["format"] == 1
    assert len(list(folder.iterdir())) == len(manifest["files"]) + 1
    for file in manifest["files"]:
        assert load_file(folder / file["name"]).keys() == file["spans"].keys()

    losses = {step: loss for step, _, loss in loss_events(job.output)}
    assert losses == pytest.approx({line["step"]: line["loss"] for line in job.steps()})


def test_data_and_output_on_s3(tmp_path, s3):
    job, store = Job(tmp_path), open_store(s3)
    store.upload("train.jsonl", tmp_path / "train.jsonl")
    remote = {"seq2seq": {"train": f"{s3}/train.jsonl"}, "output": {"path": f"{s3}/run"}}
    job.run(training={"steps": 2, "schedule": "constant"}, **remote)
    job.run(training={"steps": 4, "schedule": "constant"}, uid="longer", **remote)
    job.run(training={"steps": 4, "schedule": "constant"})
    for key in ["history.jsonl", "model/model.safetensors"]:
        assert store.read(f"run/{key}") == (job.output / key).read_bytes()
