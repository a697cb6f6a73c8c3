"""The CUDA paths, against the CPU's."""

import pytest

from support.seq2seq import Job, figures_of
from support.train_faults import limit_gpu_memory, pose_as_separate_nodes

pytestmark = pytest.mark.gpu
CUDA = {"device": "cuda"}


# By the sixth step each shape has been seen twice, so T5 is replaying CUDA graphs.
@pytest.mark.parametrize(
    ("kind", "training", "seq2seq"),
    [
        ("t5", {}, {}),
        ("flan", {"microBatchSize": 3, "emaDecay": 0.9}, {"labelSmoothing": 0.1}),
        ("flan", {"gradientCheckpointing": True, "optimizer": "adafactor"}, {}),
        ("t5", {}, {"lora": {"rank": 2}}),
        ("bart", {}, {}),
    ],
)
def test_steps_and_evaluation_match_the_cpu(tmp_path, kind, training, seq2seq):
    job = Job(
        tmp_path,
        kind,
        seq2seq=seq2seq | {"validation": "dev.jsonl"},
        training=training | {"steps": 8, "learningRate": 1e-3, "precision": "fp32"},
        evaluation={"everySteps": 4, "metric": "chrf"},
    )
    job.run(output={"path": "cpu"})
    job.run(workers=CUDA)
    assert figures_of(job.steps()) == pytest.approx(figures_of(job.steps("cpu")), rel=2e-3)
    assert job.evaluations()[8]["loss"] == pytest.approx(job.evaluations("cpu")[8]["loss"], 2e-3)
    job.run(workers=CUDA, training={"precision": "auto"}, output={"path": "bf16"})
    losses = [[line["loss"] for line in job.steps(output)] for output in ("bf16", "cpu")]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)


def test_dropout_is_new_in_each_replay_and_the_same_after_a_resume(tmp_path):
    training = {"steps": 6, "learningRate": 0, "precision": "fp32"}
    job = Job(tmp_path, pairs=1, workers=CUDA, seq2seq={"dropout": 0.3}, training=training)
    job.run(output={"path": "alone"})
    assert len({line["loss"] for line in job.steps("alone")}) == 6
    job.run(training={"steps": 3})
    job.run(uid="longer")
    assert figures_of(job.steps()) == pytest.approx(figures_of(job.steps("alone")), rel=1e-4)


def test_a_real_lack_of_memory_shrinks_the_budget(tmp_path):
    training = {"globalBatchSize": 2000, "precision": "fp32"}
    job = Job(tmp_path, "byt5", pairs=6000, workers=CUDA, training=training)
    job.run(output={"path": "roomy"})
    assert "Out of memory: going on" in job.run(setup=limit_gpu_memory).log
    assert figures_of(job.steps()) == pytest.approx(figures_of(job.steps("roomy")), rel=1e-3)


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_two_ranks_over_nccl_match_one(tmp_path, parallelism):
    training = {
        "steps": 6,
        "learningRate": 1e-3,
        "schedule": "constant",
        "parallelism": parallelism,
    }
    sections = {"seq2seq": {"validation": "dev.jsonl"}, "evaluation": {"metric": "chrf"}}
    job = Job(tmp_path, "flan", workers=CUDA, training=training, **sections)
    job.run(output={"path": "one"})
    log = job.run(ranks=2, setup=pose_as_separate_nodes, training={"steps": 5}).log
    assert "NCCL connected over NET/Socket" in log
    job.run(uid="longer")
    assert figures_of(job.steps()) == pytest.approx(figures_of(job.steps("one")), rel=0.05)
