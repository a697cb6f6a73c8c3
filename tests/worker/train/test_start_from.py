"""A new run takes the weights of another's step, and nothing else."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from stoker_api.protocol import BadInput
from support.diffusion import Encoded, losses, train
from support.encoding import new_process, notes_of
from support.seq2seq import Job, figures_of, load, plain_loop, save_model

LORA = {"rank": 2, "alpha": 3}


@pytest.fixture
def job(tmp_path):
    """Every step has all 8 pairs."""
    return Job(tmp_path, pairs=8, training={"schedule": "constant"}, checkpoint={"everySteps": 1})


def every_file(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def new_run(job, step=None, name="new", training=None, **sections):
    start = {"startFrom": {"path": str(job.output), "step": step}}
    output = {"path": str(job.folder / name)}
    return {"training": start | (training or {}), "output": output, **sections}


def run(job, **sections):
    """Returns the notes."""
    train(job.spec(**sections), process=(process := new_process()))
    return notes_of(process)


def test_it_equals_a_plain_loop_from_that_steps_model_under_ddp_and_fsdp(job):
    ema = {"emaDecay": 0.5}
    run(job, training=ema | {"steps": 2})
    model, tokenizer = load(shutil.copytree(job.output / "model", job.folder / "second"))
    run(job, training=ema)
    before = every_file(job.output)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    expected = plain_loop(model, tokenizer, [job.pairs] * 3, optimizer, [3e-3] * 3)

    assert "started from the weights of step 2" in run(job, **new_run(job, 2))
    job.run(ranks=2, **new_run(job, 2, "sharded", {"parallelism": "fsdp"}))
    for name in ("new", "sharded"):
        assert [line["step"] for line in job.steps(name)] == [1, 2, 3]
        assert figures_of(job.steps(name)) == pytest.approx(expected, rel=1e-4)
    assert every_file(job.output) == before


def test_the_moving_average_starts_there_too(job):
    run(job)
    run(job, **new_run(job, training={"emaDecay": 0.9, "learningRate": 0.0, "steps": 1}))
    first, second = (
        load_file(job.folder / name / "model/model.safetensors") for name in ("output", "new")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_it_resumes_after_the_other_run_is_deleted(job):
    lora = {"seq2seq": {"lora": LORA}}
    run(job, **lora)
    run(job, **new_run(job, name="alone", **lora))
    run(job, **new_run(job, training={"steps": 1}, **lora))
    assert job.steps("new")[0]["loss"] < job.steps()[-1]["loss"]
    shutil.rmtree(job.output)
    run(job, **new_run(job, training={"steps": 2}, **lora))
    with pytest.raises(BadInput, match=r"started from step 3 of .* remove training\.startFrom"):
        run(job, **new_run(job, 2, **lora))
    assert "of step 3" in run(job, **new_run(job, training={"startFrom": None}, **lora))
    assert job.history("new") == job.history("alone")


def test_refusals(job):
    run(job, checkpoint={"keep": 2})
    before = every_file(job.output)
    flan = save_model(job.folder / "flan", "flan")
    cases = {
        "has not kept step 1. Set training.startFrom.step to one that it has: 2, 3": new_run(
            job, 1
        ),
        "does not fit .* absent there": new_run(job, seq2seq={"model": flan}),
        "a whole model, and this job trains a LoRA": new_run(job, seq2seq={"lora": LORA}),
        "this job's own output": new_run(job, name="output"),
        "has no run.json": new_run(job, training={"startFrom": {"path": job.model}}),
    }
    for message, sections in cases.items():
        with pytest.raises(BadInput, match=message):
            run(job, **sections)
    assert every_file(job.output) == before
    next(job.output.glob("checkpoints/step-00000003/model*")).write_bytes(b"torn")
    with pytest.raises(BadInput, match=r"Step 3 of .* is damaged"):
        run(job, **new_run(job))
    assert "of step 2" in run(job, **new_run(job, 2))


@pytest.mark.parametrize("lora", [LORA, LORA | {"kind": "lokr"}, None])
def test_a_diffusion_run_starts_with_that_steps_export(tmp_path, lora):
    encoded, other = Encoded("pixart", tmp_path), tmp_path / "other"
    every_step = {"everySteps": 1, "keep": 1}
    train(encoded.spec(other, {"steps": 2, "learningRate": 0.01}, checkpoint=every_step, lora=lora))

    def start(name, step, lora=lora):
        training = {"learningRate": 0.0, "startFrom": {"path": str(other), "step": step}}
        return losses(train(encoded.spec(tmp_path / name, training, lora=lora)))

    def weights(folder):
        return load_file(max(folder.rglob("*pytorch*.safetensors"), key=_is_denoisers))

    from_checkpoint = start("latest", None)
    expected = weights(other / "model")
    torch.testing.assert_close(weights(tmp_path / "latest/model"), expected, rtol=0, atol=0)
    if not lora:
        return
    start("pruned", 1)
    expected = weights(other / "exports/step-00000001")
    torch.testing.assert_close(weights(tmp_path / "pruned/model"), expected, rtol=1e-6, atol=0)
    shutil.rmtree(other / "checkpoints")
    assert start("exported", None) == pytest.approx(from_checkpoint, rel=1e-6)
    with pytest.raises(BadInput, match="alpha 3, and this job trains a LoRA of rank 2 and alpha 2"):
        start("weaker", 1, lora | {"alpha": 2})
    with pytest.raises(BadInput, match=r"does not fit .* absent here"):
        start("narrower", 1, lora | {"targetModules": ["to_q"]})


def _is_denoisers(file):
    return file.parent.name != "vae"
