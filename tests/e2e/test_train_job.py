"""The real t5-small on two nodes, with the leader deleted on the way, beside a plain loop."""

import json

import pytest
import torch

from stoker_worker.train.batches import SampleOrder
from support.checks import wait_for
from support.cluster import faults
from support.cluster.namespace import manifest
from support.cluster.workloads import put_made, read_steps
from support.inputs import real_input, real_model
from support.seq2seq import figures_of, load, plain_loop, tokenize
from support.workers import run_job

STEPS, BATCH, RATE = 14, 6, 3e-4


def spec(output, steps):
    return {
        "seq2seq": {"model": "models/t5-small", "train": "disfl-qa/train.jsonl", "dropout": 0},
        "training": {
            "globalBatchSize": BATCH,
            "steps": steps,
            "learningRate": RATE,
            "schedule": "constant",
        },
        "output": {"path": output},
    }


@torch.no_grad()
def loss_on(model, tokenizer, pairs):
    return model(**tokenize(tokenizer, pairs)).loss.item()


def train_plainly(model, tokenizer, pairs):
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True)
    order = SampleOrder(len(pairs), BATCH, seed=0)
    batches = [[pairs[row] for row in order.samples(step)] for step in range(1, STEPS + 1)]
    return plain_loop(model, tokenizer, batches, optimizer, [RATE] * STEPS)


def test_two_nodes_fine_tune_t5_as_a_plain_loop_does_though_a_pod_is_deleted(namespace):
    original = real_model("google-t5/t5-small")
    namespace.put(original, "models/t5-small")
    lines = real_input("text/disfl-qa/train.jsonl").read_text().splitlines(keepends=True)
    pairs, unseen = [*map(json.loads, lines[:200])], [*map(json.loads, lines[200:232])]
    put_made(
        namespace, "disfl-qa", lambda to: (to / "train.jsonl").write_text("".join(lines[:200]))
    )

    job = namespace.apply(manifest("TrainJob", "t5", {"nodes": 2}, **spec("runs/t5", STEPS)))
    pods = job.wait_until_working()
    assert len({pod["spec"]["nodeName"] for pod in pods}) == 2
    wait_for(lambda: job.live(pods[0], "stoker_progress_done") >= 3, "three steps")
    faults.delete_pod(job, pods[0])
    status = job.wait_for_phase("Succeeded", timeout=600)
    assert (status["restarts"], status["progress"]["done"]) == (1, STEPS)

    output = namespace.data / "runs/t5"
    steps = read_steps(output)
    assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
    assert status["metrics"]["loss"] == pytest.approx(steps[-1]["loss"], rel=1e-3)

    run_job("TrainJob", spec("runs/t5-alone", 3), namespace.data)
    alone = read_steps(namespace.data / "runs/t5-alone")
    assert figures_of(steps[:3]) == pytest.approx(figures_of(alone), rel=1e-4)

    model, tokenizer = load(original)
    before = loss_on(model, tokenizer, unseen)
    expected = train_plainly(model, tokenizer, pairs)
    assert figures_of(steps[:3]) == pytest.approx(expected[:6], rel=1e-4)
    # Rounding differences grow from there, but far less than a lost or repeated step would show.
    assert figures_of(steps) == pytest.approx(expected, rel=0.1)

    after = loss_on(*load(output / "model"), unseen)
    assert after == pytest.approx(loss_on(model, tokenizer, unseen), rel=0.03)
    assert after < 0.7 * before

    job.delete()
    wait_for(lambda: not job.pods(), "the job's pods to go")
