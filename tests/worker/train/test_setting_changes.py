"""A changed setting takes effect and is named, or is refused. Divergence is never silent."""

import json
from functools import partial

import pytest
import torch

from stoker_api import manifests
from stoker_api.base import API_VERSION
from stoker_api.protocol import BadInput
from stoker_worker.train.checkpoint.saving import Saver
from stoker_worker.train.optim import AdamW
from support import train_faults as faults
from support.diffusion import losses, train
from support.encoding import new_process, notes_of
from support.outputs import contents
from support.seq2seq import Job, load


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Job(tmp_path, seq2seq={"validation": "dev.jsonl"}, training={"schedule": "constant"})


def run(job, process=None, **sections):
    """Returns the notes."""
    train(job.spec(**sections), process=(process := process or new_process()))
    return notes_of(process)


@pytest.mark.parametrize(
    ("section", "field", "value"),
    [
        ("training", "learningRate", 0.01),
        ("training", "schedule", "cosine"),
        ("training", "weightDecay", 0.1),
        ("training", "precision", "bf16"),
        ("seq2seq", "labelSmoothing", 0.1),
        ("evaluation", "metric", "chrf"),
    ],
)
def test_a_change_is_refused_until_there_are_steps_for_it(job, section, field, value):
    run(job)
    found, change = contents(job.output), {section: {field: value}}
    with pytest.raises(BadInput, match=rf"{section}\.{field} is {value} .*Raise training\.steps"):
        run(job, **change)
    assert contents(job.output) == found

    longer = change | {"training": change.get("training", {}) | {"steps": 5}}
    for _ in range(2):
        assert f"from step 4, {section}.{field} is {value}" in run(job, **longer)
    if field == "learningRate":
        assert [line[field] for line in job.steps()] == [3e-3] * 3 + [0.01] * 2


def test_the_same_settings_again_are_said_to_train_nothing(job):
    assert not run(job)
    assert "no step was trained" in run(job, training={"microBatchSize": 2, "warmupSteps": 0})
    assert "evaluation.everySteps has no effect" in run(job, evaluation={"everySteps": 1})


def test_fewer_steps_are_refused_unless_the_job_was_shortened_as_it_ran(job):
    run(job, new_process(job_uid="running"))
    with pytest.raises(BadInput, match=r"training\.steps asks for 2 steps.* to 3 or more"):
        run(job, training={"steps": 2})
    restarted = new_process(job_uid="running", attempt=2)
    assert "the run is at step 3, and ends there" in run(job, restarted, training={"steps": 2})


def test_a_run_that_stopped_early_takes_no_more_steps_without_more_patience(job):
    still = {"learningRate": 0.0, "steps": 6}
    evaluation = {"everySteps": 1, "patience": 2, "verdictDelaySteps": 0}
    assert "Stopped early, at step 3 of 6" in run(job, training=still, evaluation=evaluation)
    with pytest.raises(BadInput, match=r"training\.steps is 9 .*Raise evaluation\.patience"):
        run(job, training=still | {"steps": 9}, evaluation=evaluation)
    run(job, training=still | {"steps": 9}, evaluation=evaluation | {"patience": 4})
    assert len(job.steps()) == 5


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"learningRate": 3e4}, "learningRate: must be at most 1"),
        ({"learningRate": 0.5, "weightDecay": 10}, "times weightDecay must be below 1"),
    ],
)
def test_a_ruinous_rate_is_refused(job, training, message):
    document = {"apiVersion": API_VERSION, "kind": "TrainJob", "metadata": {"name": "a"}}
    with pytest.raises(manifests.ManifestError, match=message):
        manifests.parse(document | {"spec": job.spec(training=training)})


@pytest.fixture
def ruin(monkeypatch):
    """`ruin({step: factor})` makes those steps multiply every weight, while the rate is high."""

    def ruin(factors):
        update = AdamW.update

        def ruinous(self, step, rate, scale):
            update(self, step, rate, scale)
            for parameter in self._by_decay[0.0].values() if rate > 1e-3 else ():
                parameter.data *= factors.get(step, 1)

        monkeypatch.setattr(AdamW, "update", ruinous)

    return ruin


def test_a_last_step_that_is_not_finite_is_neither_saved_nor_exported(job, ruin):
    ruin({3: torch.inf})
    sections = {"checkpoint": {"everySteps": 1}, "seq2seq": {"validation": None}}
    with pytest.raises(BadInput, match=r"Step 3 left weights that are not finite"):
        run(job, **sections)
    assert job.checkpoints() == [1, 2]
    assert not (job.output / "model").exists()
    run(job, training={"learningRate": 1e-4}, **sections)
    assert all(each.isfinite().all() for each in load(job.output / "model")[0].parameters())


def test_a_run_that_ends_far_above_its_first_loss_says_so(job, ruin):
    ruin({2: 30})
    assert "so training has diverged" in run(job)
    assert "diverged" not in run(job, training={"learningRate": 1e-4}, output={"path": "other"})


def test_a_lower_rate_goes_on_from_before_the_ruin(job, ruin, monkeypatch):
    save = Saver.save

    def save_and_wait(saver, *arguments):
        """A run that fails drops the saves that are still queued."""
        save(saver, *arguments)
        saver.finish()

    monkeypatch.setattr(Saver, "save", save_and_wait)
    ruin({2: 30, 7: torch.inf})
    sections = {"checkpoint": {"everySteps": 1}, "seq2seq": {"validation": None}}
    with pytest.raises(BadInput, match=r"lower training\.learningRate") as failure:
        run(job, training={"steps": 9}, **sections)
    assert "sound" not in failure.value.message
    notes = run(job, training={"steps": 9, "learningRate": 1e-4}, **sections)
    assert "step 6 is ruined" in notes
    assert max(losses(job.history())) < 2 * losses(job.history())[0]
    assert json.loads((job.output / "model/stoker.json").read_text())["step"] == 9


def test_ranks_that_start_from_other_weights_are_refused(job):
    failure = job.run(ranks=2, setup=partial(faults.nudge_weights, 1), check=False).failure
    assert "Rank 1 differs from rank 0 in its initial weights" in failure["message"]
