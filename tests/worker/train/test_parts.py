"""Properties of the loop's pure parts."""

from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

from stoker_api import manifests
from stoker_api.base import API_VERSION
from stoker_api.train import Training
from stoker_worker.distributed.group import nccl_transports
from stoker_worker.train.batches import SampleOrder, deal
from stoker_worker.train.optim import learning_rate
from stoker_worker.train.tasks.seq2seq import operations, t5_greedy
from stoker_worker.train.tasks.seq2seq.splitting import Prices, cheapest_split
from support.inputs import real_model
from support.seq2seq import load


def every_way_to_cut(count):
    for cuts in range(count):
        for places in combinations(range(1, count), cuts):
            yield [slice(*ends) for ends in pairwise([0, *places, count])]


@given(st.integers(1, 200), st.integers(1, 40), st.integers(0, 2**31 - 1), st.integers(0, 3))
def test_an_epoch_has_every_sample_once(size, batch, seed, epoch):
    order = SampleOrder(size, batch, seed)
    first = epoch * order.steps_per_epoch + 1
    steps = [order.samples(step) for step in range(first, first + order.steps_per_epoch)]
    assert sorted(sample for step in steps for sample in step) == list(range(size))
    assert all(len(step) == batch for step in steps[:-1])
    assert SampleOrder(size, batch, seed).samples(first + len(steps) - 1) == steps[-1]


def test_the_order_never_changes_between_releases():
    order = SampleOrder(10, 5, seed=0)
    assert [order.samples(1), order.samples(3)] == [[1, 3, 0, 7, 9], [0, 9, 4, 8, 5]]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=8), st.integers(1, 5))
def test_dealing_keeps_every_sample_and_is_as_even_as_can_be(costs, ranks):
    shares = deal(range(len(costs)), costs, ranks)
    assert len(shares) == ranks
    assert [sample for share in shares for sample in share] == list(range(len(costs)))
    ways = (way for way in every_way_to_cut(len(costs)) if len(way) <= ranks)
    best = min(max(sum(costs[part]) for part in way) for way in ways)
    assert max(sum(costs[sample] for sample in share) for share in shares) == best


lengths = st.lists(st.tuples(st.integers(1, 99), st.integers(1, 99)), min_size=1, max_size=7)


@given(lengths, st.integers(1, 800), st.integers(1, 7))
def test_the_split_is_the_cheapest_that_fits(pairs, budget, rows):
    sources, targets = np.array(pairs).T

    def price(parts):
        counts = [len(sources[part]) for part in parts]
        padded = [len(sources[p]) * (sources[p].max() + targets[p].max()) for p in parts]
        fits = all(
            n == 1 or (n <= rows and size <= budget) for n, size in zip(counts, padded, strict=True)
        )
        return sum(padded) + 60 * len(parts) if fits else np.inf

    parts = cheapest_split(sources, targets, Prices(60, 1, 0), budget, rows)
    assert [pair for part in parts for pair in pairs[part]] == pairs
    assert price(parts) == min(map(price, every_way_to_cut(len(pairs))))


@pytest.mark.parametrize("warmup", [0, 4])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("linear", "linear"),
        ("cosine", "cosine"),
        ("constant", "constant_with_warmup"),
        ("inverseSqrt", "inverse_sqrt"),
    ],
)
def test_schedules_match_transformers(ours, theirs, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = transformers.get_scheduler(theirs, optimizer, warmup, 20)
    training = Training(learning_rate=0.5, warmup_ratio=warmup / 20)
    for step in range(1, 21):
        assert learning_rate(training, ours, step, 20) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cross_entropy_matches_torch(smoothing, dtype):
    torch.manual_seed(0)
    logits = torch.randn(6, 50, dtype=dtype, requires_grad=True)
    labels = torch.tensor([0, 49, operations.IGNORED, 7, 7, operations.IGNORED])
    ours = operations.summed_cross_entropy(logits, labels, smoothing)
    theirs = F.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=smoothing)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, logits) for loss in (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_drops_at_its_rate_and_keeps_the_mean(dtype):
    torch.manual_seed(0)
    first, second = (operations.dropout(torch.ones(1001, 999, dtype=dtype), 0.1) for _ in range(2))
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=2e-3)
    assert first.float().mean() == pytest.approx(1, abs=4e-3)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=1e-3)


def test_nccl_transports_are_read_from_its_log():
    log = """
    a:1:2 [0] NCCL INFO Using network IB
    a:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM
    a:1:2 [0] NCCL INFO Channel 01/0 : 9[1] -> 0[0] [receive] via NET/IB/3/GDRDMA
    a:1:2 [0] NCCL INFO Channel 02/0 : 0[0] -> 8[0] [send] via NET/IB/2(1)/GDRDMA
    """
    assert nccl_transports(log) == "NET/IB/GDRDMA, P2P/CUMEM"
    assert nccl_transports("NCCL INFO Using network Socket") == "Socket"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"training": {"precision": "fp16"}}, "precision"),
        ({"training": {"steps": 1, "epochs": 1}}, "steps or epochs"),
        ({"custom": {"command": ["true"]}}, "exactly one of"),
        ({"evaluation": {"metric": "bleu"}}, "needs seq2seq.validation"),
        ({"output": None}, "output.path is required"),
    ],
)
def test_contradictory_specs_are_refused(change, words):
    spec = {"seq2seq": {"model": "m", "train": "t.csv"}, "output": {"path": "o"}} | change
    spec = {name: value for name, value in spec.items() if value}
    job = {"apiVersion": API_VERSION, "kind": "TrainJob", "metadata": {"name": "a"}, "spec": spec}
    with pytest.raises(Exception, match=words):
        manifests.parse(job)


def test_greedy_generation_matches_transformers_on_real_weights():
    model, tokenizer = load(real_model("google-t5/t5-small"))
    sentences = ["Yes.", "The house is very old and stands by the sea.", "Thank you very much."]
    texts = [f"translate English to German: {sentence}" for sentence in sentences]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    assert t5_greedy.is_plain(model)
    with torch.no_grad():
        states = model.encoder(**inputs).last_hidden_state
        ours = t5_greedy.generate(model, states, inputs["attention_mask"], limit=9)
    theirs = model.generate(**inputs, max_new_tokens=9).tolist()
    assert ours == [[token for token in row if token != tokenizer.pad_token_id] for row in theirs]
    assert len(set(map(len, ours))) == 3
    model.generation_config.no_repeat_ngram_size = 3
    assert not t5_greedy.is_plain(model)
