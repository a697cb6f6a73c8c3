"""A run goes on after its data changed only when told to, and then loses nothing."""

import json
import shutil
from collections import Counter

import pytest
import torch

from stoker_api.protocol import BadInput, Interrupted
from stoker_worker.train.checkpoint.format import _checksum
from stoker_worker.train.loop import Loop
from stoker_worker.train.tasks.diffusion.task import DiffusionTask
from stoker_worker.train.tasks.seq2seq.task import Seq2SeqTask
from support.diffusion import HEIGHT, WIDTH, Encoded, train
from support.encoding import new_process, notes_of, picture
from support.outputs import contents
from support.seq2seq import Job, figures_of, load, make_pairs, plain_loop, save_pairs

ALLOWED = {"allowDataChange": True}
MORE = make_pairs(8, seed=7)


@pytest.fixture
def job(tmp_path, monkeypatch):
    """17 pairs, so 3 steps an epoch, and with `MORE` 4."""
    monkeypatch.chdir(tmp_path)
    return Job(tmp_path, training={"schedule": "constant", "steps": 4}, checkpoint={"keep": 9})


@pytest.fixture
def batches(monkeypatch):
    """The names of each step's samples, by step."""
    found, take = {}, Loop._take_step

    def listing(loop):
        samples = loop._stepper.order.samples(loop._step + 1)
        found[loop._step + 1] = [loop._task.name(sample) for sample in samples]
        return take(loop)

    monkeypatch.setattr(Loop, "_take_step", listing)
    return found


def run(job, pairs=None, **sections):
    """Returns the notes."""
    if pairs:
        save_pairs("train.jsonl", pairs)
    train(job.spec(**sections), process=(process := new_process()))
    return notes_of(process)


def refusal(job, pairs=None, **sections):
    before = contents(job.output)
    with pytest.raises(BadInput) as error:
        run(job, pairs, **sections)
    assert contents(job.output) == before
    return error.value.message


def changes_in(history):
    return {line["step"]: line["dataChange"] for line in history if "dataChange" in line}


def as_an_older_release_left_it(output):
    shutil.rmtree(output / ".stoker/data")
    for file in output.glob("checkpoints/*/checkpoint.json"):
        manifest = json.loads(file.read_text())
        del manifest["stages"], manifest["checksum"]
        file.write_text(json.dumps(manifest | {"checksum": _checksum(manifest)}))


def test_the_refusal_counts_the_changes_and_names_the_field(job):
    run(job)
    corrected = job.pairs[3] | {"target": "bad"}
    message = refusal(job, [*job.pairs[1:3], corrected, *job.pairs[4:], *MORE[:2]])
    assert "2 added (line 17, line 18), 1 removed (line 1), 1 changed (line 3)" in message
    assert "set training.allowDataChange: true" in message
    assert "the samples are the same, but their order" in refusal(job, job.pairs[::-1])
    assert "the data has changed. Nothing was changed. Raise training.steps" in refusal(
        job, training=ALLOWED
    )
    assert "training data, seed" in refusal(job, training=ALLOWED | {"seed": 1})


def test_the_run_equals_one_plain_loop_over_both_datasets(job, batches):
    run(job)
    pairs = job.pairs + MORE
    notes = run(job, pairs, training=ALLOWED | {"steps": 12})
    assert "data changed after step 4 (samples: 8 added)" in notes
    assert changes_in(job.history()) == {5: {"added": 8, "removed": 0, "changed": 0}}
    epochs = [[name for step in range(at, at + 4) for name in batches[step]] for at in (5, 9)]
    assert epochs[0] != epochs[1]
    for epoch in epochs:
        assert Counter(epoch) == {f"line {line}": 1 for line in range(1, 26)}

    model, tokenizer = load(job.model)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    steps = [[pairs[int(name.split()[1]) - 1] for name in names] for names in batches.values()]
    expected = plain_loop(model, tokenizer, steps, optimizer, [3e-3] * 12)
    assert figures_of(job.steps()) == pytest.approx(expected, rel=1e-3)


def test_later_resumes_are_exact_and_need_no_field(job):
    run(job, seq2seq=(seq2seq := {"dropout": 0.1, "validationFraction": 0.2}))
    shutil.copytree(job.output, "alone")
    whole = {"training": ALLOWED | {"steps": 9}, "output": {"path": "alone"}}
    run(job, MORE + job.pairs, seq2seq=seq2seq, **whole)
    run(job, seq2seq=seq2seq, training=ALLOWED | {"steps": 6})
    assert "changed after step 4" in run(job, seq2seq=seq2seq, training={"steps": 9})
    assert job.steps() == job.steps("alone")
    assert job.evaluations()[9] == job.evaluations("alone")[9]


def test_an_epoch_that_is_cut_short_is_done_again(job, monkeypatch):
    sections = {"training": ALLOWED | {"steps": None, "epochs": 3}}
    take = Loop._take_step

    def stop_after_four(loop):
        if loop._step == 4:
            raise Interrupted
        return take(loop)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Loop, "_take_step", stop_after_four)
        run(job, **sections)
    run(job, job.pairs + MORE, checkpoint={"everyEpochs": 1}, **sections)
    assert job.checkpoints() == [4, 8, 12]
    assert "no step was trained" in run(job, **sections)
    assert "Raise training.epochs" in refusal(job, MORE, **sections)
    run(job, training=sections["training"] | {"epochs": 5}, checkpoint={"everyEpochs": 2})
    assert job.checkpoints() == [4, 8, 12, 13, 14]


def test_the_held_out_pairs_stay_the_same(job):
    def held_out(step):
        lines = (job.output / f"samples/step-{step:08d}.jsonl").read_text().splitlines()
        return [json.loads(line)["source"] for line in lines]

    sections = {
        "seq2seq": {"validationFraction": 0.3},
        "evaluation": {"generate": True, "maxNewTokens": 1},
    }
    run(job, **sections)
    gone, corrected, *_ = held_out(4)
    pairs = [each for each in MORE + job.pairs if each["source"] != gone]
    pairs = [each | {"target": "bad"} if each["source"] == corrected else each for each in pairs]
    run(job, pairs, training=ALLOWED | {"steps": 5}, **sections)
    assert held_out(5) == held_out(4)[1:]
    larger = {"seq2seq": {"validationFraction": 0.6}, "training": ALLOWED | {"steps": 6}}
    assert "Restore validationFraction" in refusal(job, **larger)


def test_a_validation_file_cannot_take_in_what_was_ever_trained_on(job):
    seq2seq = {"validation": "dev.jsonl"}
    run(job, seq2seq=seq2seq)
    run(job, job.pairs[1:], seq2seq=seq2seq, training=ALLOWED | {"steps": 5})
    save_pairs("dev.jsonl", [*job.held_out, job.pairs[0], MORE[0]])
    message = refusal(job, seq2seq=seq2seq, training=ALLOWED | {"steps": 6})
    assert "trained on 1 of the samples that would now be held out (validation line 8)" in message


def test_the_best_score_and_patience_start_anew(job, monkeypatch):
    scores = {1: 1.0, 2: 2.0, 3: 3.0, 4: 9.0, 5: 8.0, 6: 8.5, 7: 8.6}
    monkeypatch.setattr(Seq2SeqTask, "evaluate", lambda task, step, _: {"loss": scores[step]})
    sections = {
        "seq2seq": {"validation": "dev.jsonl"},
        "training": ALLOWED | {"steps": 20},
        "evaluation": {"everySteps": 1, "patience": 2, "verdictDelaySteps": 0},
        "checkpoint": {"keep": 1},
    }
    assert "Stopped early, at step 3" in run(job, **sections)
    save_pairs("dev.jsonl", MORE)
    for _ in range(2):
        notes = run(job, **sections)
        assert "Stopped early, at step 7" in notes
        assert "only later steps compete" in notes
        assert json.loads((job.output / "model/stoker.json").read_text())["step"] == 5
        assert job.checkpoints() == [1, 5, 7]
    assert {step: each["loss"] for step, each in job.evaluations().items()} == scores


def test_falling_back_to_before_the_change_meets_it_again(job):
    run(job, checkpoint={"everySteps": 2})
    run(job, job.pairs + MORE, training=ALLOWED | {"steps": 6})
    for step in (4, 6):
        next(job.output.glob(f"checkpoints/step-{step:08d}/optimizer*")).unlink()
    assert "had at step 2: of its samples, 8 added" in refusal(job, training={"steps": 6})
    assert "changed after step 2" in run(job, training=ALLOWED | {"steps": 6})
    assert list(changes_in(job.history())) == [3]
    assert [line["step"] for line in job.steps()] == [1, 2, 3, 4, 5, 6]


def test_a_run_without_a_list_of_its_samples(job):
    run(job)
    as_an_older_release_left_it(job.output)
    assert "change to its training data is not counted" in refusal(job, job.pairs + MORE)
    in_epochs = ALLOWED | {"steps": None, "epochs": 3}
    assert "Give its length as training.steps" in refusal(job, training=in_epochs)
    run(job, training=ALLOWED | {"steps": 5})
    assert changes_in(job.history()) == {5: {}}


def test_a_run_without_a_list_makes_one_from_its_old_data(job):
    seq2seq, longer = {"validationFraction": 0.2}, ALLOWED | {"steps": None, "epochs": 3}
    run(job, seq2seq=seq2seq)
    as_an_older_release_left_it(job.output)
    assert "Run it once with its old data" in refusal(
        job, job.pairs + MORE, seq2seq=seq2seq, training=longer
    )
    run(job, job.pairs, seq2seq=seq2seq)
    assert "8 added" in run(job, job.pairs + MORE, seq2seq=seq2seq, training=longer)
    assert len(job.steps()) == 4 + 3  # two epochs of 14 pairs, and one of 22


def test_two_ranks_agree_on_the_new_epochs(job):
    sections = {
        "seq2seq": {"validationFraction": 0.2},
        "training": ALLOWED | {"steps": None, "epochs": 2},
    }
    run(job, seq2seq=sections["seq2seq"], training={"steps": 3})
    shutil.copytree(job.output, "alone")
    run(job, job.pairs + MORE, output={"path": "alone"}, **sections)
    job.run(ranks=2, **sections)
    assert len(job.steps()) == 6
    assert figures_of(job.steps()) == pytest.approx(figures_of(job.steps("alone")), rel=1e-4)


def test_five_more_photos_and_a_corrected_caption(tmp_path, batches, monkeypatch):
    encoded, output, scored = Encoded("pixart", tmp_path), tmp_path / "run", []

    def evaluate(task, step, budget):
        scored.append([task.name(sample) for sample in task.data.held_out])
        return {"loss": 1.0}

    def go_on(**training):
        spec = encoded.spec(output, training, lora={"rank": 1}, validationFraction=0.34)
        return train(spec)

    monkeypatch.setattr(DiffusionTask, "evaluate", evaluate)
    first = go_on(steps=2)
    for number in range(3, 8):
        picture(number, WIDTH, HEIGHT).save(encoded.source / f"{number}.png")
        (encoded.source / f"{number}.txt").write_text("a gull")
    (encoded.source / "1.txt").write_text("two boats")
    encoded.encode_again(encoded.dataset)
    with pytest.raises(BadInput, match=r"5 added \(3.png, 4.png, 5.png, ...\), 1 changed \(1.png"):
        go_on(steps=5)
    history = go_on(steps=5, **ALLOWED)
    assert history[: len(first)] == first
    assert changes_in(history) == {3: {"added": 5, "removed": 0, "changed": 1}}
    assert scored[0] == scored[1]
    epoch = [name for step in (3, 4, 5) for name in batches[step]]
    assert sorted(epoch + scored[1]) == [f"{number}.png" for number in range(8)]

    for number in range(8):
        picture(20 + number, WIDTH, HEIGHT).save(encoded.source / f"{number}.png")
    encoded.encode_again(encoded.dataset)
    assert changes_in(go_on(steps=6, **ALLOWED))[6] == {"added": 0, "removed": 0, "changed": 8}
    assert scored[2] == scored[0]
