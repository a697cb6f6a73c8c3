"""8-bit AdamW and Prodigy: their numbers, their memory, and their checkpoints."""

import shutil
from functools import partial

import prodigyopt
import pytest
import torch

from stoker_api.base import API_VERSION
from stoker_api.manifests import ManifestError, parse
from stoker_api.train import Training
from stoker_worker.distributed.group import Group
from stoker_worker.train.optim import OPTIMIZERS, base, learning_rate
from support.checks import relative_error
from support.encoding import new_process
from support.outputs import contents
from support.seq2seq import Job, figures_of

SHAPES = [(16, 300), (300, 16), (5, 3, 3, 3), (40,)]


class Bowl:
    """Noisy gradients that lead every weight to a target."""

    def __init__(self):
        self._random = torch.Generator().manual_seed(0)
        self.start = [torch.randn(shape, generator=self._random) / 10 for shape in SHAPES]
        self.weights = [each.clone() for each in self.start]
        matrices, vectors = {"params": self.weights[:-1]}, {"params": self.weights[-1:]}
        self.groups = [matrices, vectors | {"weight_decay": 0.0}]

    def fill_gradients(self, factor=1):
        for weight, start in zip(self.weights, self.start, strict=True):
            noise = torch.randn(weight.shape, generator=self._random) / 10
            weight.grad = (weight - start.flip(0) + noise) * factor

    def moves(self):
        pairs = zip(self.weights, self.start, strict=True)
        return torch.cat([(weight - start).flatten() for weight, start in pairs])


def optimizer_of(weights, training):
    named = {str(number): weight for number, weight in enumerate(weights)}
    return OPTIMIZERS[training.optimizer](named, training, Group(new_process()))


def side_by_side(training, make_reference, steps):
    """How far our moves are from those of the reference, and the rates in effect in each."""
    ours, theirs = Bowl(), Bowl()
    optimizer, reference = optimizer_of(ours.weights, training), make_reference(theirs.groups)
    rates = []
    for step in range(1, steps + 1):
        rate = learning_rate(training, "cosine", step, steps)
        for group in reference.param_groups:
            group["lr"] = rate
        rates.append((optimizer.rate_in_effect(rate), rate * group.get("d", 1)))
        ours.fill_gradients(4)
        optimizer.update(step, rate, 1 / 4)
        theirs.fill_gradients()
        reference.step()
    return relative_error(ours.moves(), theirs.moves()), *zip(*rates, strict=True)


@pytest.mark.parametrize("warmup", [0, 5])
def test_prodigy_matches_its_authors(warmup, monkeypatch):
    monkeypatch.setattr(base, "_BATCH_ELEMENTS", 5000)
    training = Training(optimizer="prodigy", warmup_steps=warmup, weight_decay=0.1)
    options = {"use_bias_correction": True, "safeguard_warmup": bool(warmup)}
    reference = partial(prodigyopt.Prodigy, weight_decay=0.1, **options)

    error, rates, expected = side_by_side(training, reference, 200)

    assert error < 1e-4
    assert rates == pytest.approx(expected, rel=1e-4)
    assert max(rates) > 1e-3


@pytest.mark.parametrize(("steps", "tolerance"), [(1, 1e-5), (100, 0.02)])
def test_8_bit_adamw_follows_adamw(steps, tolerance, monkeypatch):
    monkeypatch.setattr(base, "_BATCH_ELEMENTS", 5000)
    training = Training(optimizer="adamw8bit", learning_rate=3e-3, weight_decay=0.5)
    reference = partial(torch.optim.AdamW, weight_decay=0.5)
    assert side_by_side(training, reference, steps)[0] < tolerance


def test_8_bit_state_takes_a_quarter_even_of_a_narrow_lora():
    weights = [torch.zeros(4, 320), torch.zeros(320, 4)]
    state = optimizer_of(weights, Training(optimizer="adamw8bit")).state
    held = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in state.values()}
    in_fp32 = 2 * sum(each.nbytes for each in weights)
    assert sum(each.nbytes() for each in held.values()) / in_fp32 == pytest.approx(0.254, abs=1e-3)


def test_a_weight_beside_a_far_larger_gradient_is_not_thrown_off():
    weight = torch.zeros(1, 2)
    optimizer = optimizer_of([weight], Training(optimizer="adamw8bit"))
    for step, gradient in enumerate([1e-4, 0.0], 1):
        weight.grad = torch.tensor([[1.0, gradient]])
        optimizer.update(step, 1e-3, 1)
    assert weight.abs().max() < 2.1e-3


@pytest.mark.parametrize(("optimizer", "rate"), [("adamw8bit", 3e-3), ("prodigy", None)])
def test_checkpoints_resume_exactly_and_move_between_layouts(tmp_path, optimizer, rate):
    training = {"optimizer": optimizer, "learningRate": rate, "schedule": "constant"}
    job = Job(tmp_path, "flan", training=training | {"parallelism": "fsdp"})

    def saved(output):
        files = contents(tmp_path / output / "checkpoints/step-00000009")
        return {name: data for name, data in files.items() if name.endswith(".safetensors")}

    job.run(ranks=3, training={"steps": 9}, output={"path": "alone"})
    job.run(ranks=3, training={"steps": 6})
    shutil.copytree(job.output, tmp_path / "moved")
    job.run(ranks=3, uid="resumed", training={"steps": 9})
    assert saved("output") == saved("alone") != {}

    for steps, ranks, parallelism in [(7, 1, "ddp"), (9, 2, "fsdp")]:
        training = {"steps": steps, "parallelism": parallelism}
        job.run(ranks=ranks, uid=f"job-{steps}", training=training, output={"path": "moved"})
    moved, alone = job.steps("moved"), job.steps("alone")
    assert figures_of(moved) == pytest.approx(figures_of(alone), rel=1e-4)
    rates = [line["learningRate"] for line in moved]
    assert rates == pytest.approx([line["learningRate"] for line in alone], rel=1e-2)
    assert rates == [rate] * 9 if rate else rates[0] == 1e-6 and 1.5e-6 < rates[-1] < 0.1


def test_prodigy_has_its_own_default_rate_and_refuses_that_of_adam():
    def rate_of(**training):
        spec = {"seq2seq": {"model": "m", "train": "t"}, "output": {"path": "o"}}
        job = {"apiVersion": API_VERSION, "kind": "TrainJob", "metadata": {"name": "job"}}
        return parse(job | {"spec": spec | {"training": training}}).spec.training.learning_rate

    assert rate_of() == rate_of(optimizer="adamw8bit") == 1e-4
    assert rate_of(optimizer="prodigy") == 1
    assert rate_of(optimizer="prodigy", learningRate=0.5) == 0.5
    with pytest.raises(ManifestError, match="remove learningRate"):
        rate_of(optimizer="prodigy", learningRate=1e-4)
