"""The real t5-small on two nodes, with the leader deleted on the way, beside a plain loop."""

import json

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from stoker_worker.train.batches import Order
from support.cluster import faults
from support.cluster.commands import wait_for
from support.cluster.namespace import manifest
from support.cluster.workloads import put_made, read_steps
from support.inputs import real_input, real_model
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


def loss_on(model, tokenizer, pairs):
    texts = {"text": [p["source"] for p in pairs], "text_target": [p["target"] for p in pairs]}
    batch = tokenizer(**texts, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return model(**batch).loss


def plain_loop(model, tokenizer, pairs):
    """Each step's loss and gradient norm."""
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    order, steps = Order(len(pairs), BATCH, seed=0), []
    for step in range(1, STEPS + 1):
        loss = loss_on(model, tokenizer, [pairs[index] for index in order.samples(step)])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps.append({"loss": loss.item(), "gradNorm": norm.item()})
    return steps


def figures(steps):
    return [step[name] for step in steps for name in ("loss", "gradNorm")]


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
    assert figures(steps[:3]) == pytest.approx(figures(alone), rel=1e-4)

    tokenizer = AutoTokenizer.from_pretrained(output / "model")
    model = AutoModelForSeq2SeqLM.from_pretrained(original).eval()  # so without dropout
    before = loss_on(model, tokenizer, unseen).item()
    expected = plain_loop(model, tokenizer, pairs)
    assert figures(steps[:3]) == pytest.approx(figures(expected[:3]), rel=1e-4)
    # Rounding differences grow from there, but far less than a lost or repeated step would show.
    assert figures(steps) == pytest.approx(figures(expected), rel=1e-2)

    trained = AutoModelForSeq2SeqLM.from_pretrained(output / "model").eval()
    after = loss_on(trained, tokenizer, unseen).item()
    assert after == pytest.approx(loss_on(model, tokenizer, unseen).item(), rel=1e-2)
    assert after < 0.7 * before

    job.delete()
    wait_for(lambda: not job.pods(), "the job's pods to go")
