"""A step is the same whatever the processes, the sharding and the micro-batches."""

import json
from functools import partial

import pytest
import torch
import transformers

from stoker_api.protocol import ExitCode
from stoker_worker.train.batches import SampleOrder
from support import train_faults as faults
from support.inputs import real_input, real_model
from support.seq2seq import Job, figures_of, load, plain_loop


def expected_figures(job, make_optimizer=None, smoothing=0.0, batch_size=8):
    model, tokenizer = load(job.model)
    order, steps = SampleOrder(len(job.pairs), batch_size, seed=0), job.steps()
    batches = [[job.pairs[index] for index in order.samples(line["step"])] for line in steps]
    optimizer = (make_optimizer or partial(torch.optim.AdamW, weight_decay=0))(model.parameters())
    rates = [line["learningRate"] for line in steps]
    figures = plain_loop(model, tokenizer, batches, optimizer, rates, smoothing)
    return pytest.approx(figures, rel=1e-4), model


# 17 pairs in batches of 8: the third step has one sample, fewer than there are processes.
@pytest.mark.parametrize(
    ("kind", "ranks", "training"),
    [
        ("t5", 1, {}),
        ("t5", 1, {"microBatchSize": 1}),
        ("t5", 2, {"microBatchSize": 3}),
        ("t5", 3, {}),
        ("t5", 2, {"parallelism": "fsdp"}),
        ("flan", 3, {"parallelism": "fsdp", "microBatchSize": 2, "gradientCheckpointing": True}),
        ("flan", 1, {"gradientCheckpointing": True}),
        ("mt5", 1, {}),
        ("byt5", 1, {}),
        ("bart", 1, {"microBatchSize": 3}),
        ("bart", 3, {"microBatchSize": 2}),
        ("bart", 2, {"parallelism": "fsdp"}),
        ("marian", 2, {"parallelism": "fsdp"}),
        ("m2m_100", 1, {"microBatchSize": 3}),
    ],
)
def test_steps_match_a_plain_loop(tmp_path, kind, ranks, training):
    job = Job(tmp_path, kind, training=training | {"steps": 4})
    job.run(ranks=ranks)
    expected, _ = expected_figures(job)
    assert figures_of(job.steps()) == expected
    assert [line["learningRate"] for line in job.steps()] == pytest.approx(
        [3e-3, 2.25e-3, 1.5e-3, 0.75e-3]
    )


def test_real_t5_small_matches_a_plain_loop(tmp_path):
    rows = real_input("text/disfl-qa/train.jsonl").read_text().splitlines()[:23]
    training = {"globalBatchSize": 20, "gradientCheckpointing": True}
    job = Job(tmp_path, training=training | {"learningRate": 3e-4})
    job.pairs, job.model = list(map(json.loads, rows)), str(real_model("google-t5/t5-small"))
    (tmp_path / "train.jsonl").write_text("\n".join(rows))
    job.run(ranks=2, seq2seq={"model": job.model})
    assert figures_of(job.steps()) == expected_figures(job, batch_size=20)[0]


@pytest.mark.parametrize(("ranks", "parallelism"), [(1, "ddp"), (3, "fsdp")])
def test_adafactor_matches_transformers(tmp_path, ranks, parallelism):
    job = Job(tmp_path, training={"optimizer": "adafactor", "parallelism": parallelism})
    job.run(ranks=ranks)
    adafactor = partial(transformers.Adafactor, lr=1, scale_parameter=False, relative_step=False)
    expected, model = expected_figures(job, adafactor)
    assert figures_of(job.steps()) == expected
    exported = load(job.output / "model")[0].state_dict()
    torch.testing.assert_close(exported, model.state_dict(), atol=1e-4, rtol=1e-4)


def test_weight_decay_spares_norms_and_labels_are_smoothed(tmp_path):
    job = Job(tmp_path, training={"weightDecay": 20.0}, seq2seq={"labelSmoothing": 0.2})
    job.run()

    def adamw(parameters):
        parameters = list(parameters)
        matrices = {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 20.0}
        vectors = {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0}
        return torch.optim.AdamW([matrices, vectors])

    assert figures_of(job.steps()) == expected_figures(job, adamw, smoothing=0.2)[0]


@pytest.mark.parametrize(("ranks", "parallelism"), [(1, "ddp"), (2, "fsdp")])
def test_bf16_is_close_and_keeps_fp32_weights(tmp_path, ranks, parallelism):
    job = Job(tmp_path, "flan", training={"precision": "bf16", "parallelism": parallelism})
    job.run(ranks=ranks, seq2seq={"validation": "dev.jsonl"})
    exact = expected_figures(job)[0].expected
    assert figures_of(job.steps()) == pytest.approx(exact, rel=0.05)
    assert figures_of(job.steps()) != pytest.approx(exact, rel=1e-5)
    assert load(job.output / "model")[0].dtype == torch.float32


@pytest.mark.parametrize("kind", ["t5", "bart", "m2m_100"])
def test_recomputation_draws_the_same_dropout(tmp_path, kind):
    job = Job(tmp_path, kind, seq2seq={"dropout": 0.3})
    job.run()
    job.run(training={"gradientCheckpointing": True}, output={"path": "again"})
    assert figures_of(job.steps("again")) == pytest.approx(figures_of(job.steps()), rel=1e-5)
    assert figures_of(job.steps()) != expected_figures(job)[0]


def test_out_of_memory_shrinks_the_budget_and_keeps_the_samples(tmp_path):
    job = Job(tmp_path, seq2seq={"validation": "dev.jsonl"})
    workers = job.run(ranks=2, setup=partial(faults.run_out_of_memory, 1, 1))
    assert "Out of memory: going on" in workers.log
    expected, _ = expected_figures(job)
    assert figures_of(job.steps()) == expected
    assert list(job.evaluations()) == [3]


def test_out_of_memory_under_fsdp_restarts_without_failing(tmp_path):
    job = Job(tmp_path, training={"parallelism": "fsdp"})
    fault = partial(faults.run_out_of_memory, 2, 1)
    for attempt in range(1, 6):
        workers = job.run(ranks=2, setup=fault, attempt=attempt, check=False)
        if not any(workers.codes):
            break
        assert "Out of memory: restarting" in workers.log
        assert workers.report(1)["failure"]["reason"] == "OutOfMemory"
        assert workers.codes[1] not in (ExitCode.CRASHED, ExitCode.BAD_INPUT)
    assert attempt > 1
    assert figures_of(job.steps()) == expected_figures(job)[0]


def test_a_sample_that_cannot_fit_is_named(tmp_path):
    workers = Job(tmp_path).run(setup=partial(faults.run_out_of_memory, 0, 0), check=False)
    assert workers.codes == [ExitCode.BAD_INPUT]
    assert workers.failure["reason"] == "OutOfMemory"
    assert "Training on line" in workers.failure["message"]


def test_a_non_finite_loss_reaches_no_checkpoint(tmp_path):
    job = Job(tmp_path, checkpoint={"everySteps": 1})
    workers = job.run(ranks=2, setup=partial(faults.overflow_at, 2, 1), check=False)
    assert workers.failure["reason"] == "NonFiniteLoss"
    assert "Step 2" in workers.failure["message"]
    assert job.checkpoints() in ([], [1])
    job.run(attempt=2)
    assert figures_of(job.steps()) == expected_figures(job)[0]


def test_the_moving_average_is_what_is_exported(tmp_path):
    job = Job(tmp_path, training={"emaDecay": 0.2, "steps": 2, "schedule": "constant"})
    job.run(ranks=2, training={"parallelism": "fsdp"}, seq2seq={"validation": "dev.jsonl"})
    average = load(job.model)[0].shared.weight.detach()
    for step, decay in [(1, 2 / 11), (2, 0.2)]:
        job.run(training={"emaDecay": None, "steps": step}, output={"path": "plain"})
        average = decay * average + (1 - decay) * load(tmp_path / "plain/model")[0].shared.weight
    torch.testing.assert_close(load(job.output / "model")[0].shared.weight, average)
