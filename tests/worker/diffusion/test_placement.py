"""Every way to hold and run the denoiser gives the gradient of the plain one."""

import pytest
import torch

from stoker_api.protocol import BadInput
from stoker_worker.diffusion import placement
from stoker_worker.diffusion.placement import Recompute
from stoker_worker.train.task import MicroBatch
from stoker_worker.train.tasks.diffusion.task import DiffusionTask
from support.checks import relative_error
from support.diffusion import build_task, losses, sample_files, train
from support.pipelines import KINDS

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def gradient(task, batches=((0, 1),)):
    trained = [each for each in task.model.parameters() if each.requires_grad]
    for number, parameter in enumerate(trained):  # a new LoRA's zeros would hide half of it
        generator = torch.Generator().manual_seed(number)
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 10)
    for samples in batches:
        task.backward(task.load(MicroBatch(samples, 0)), 1.0)
    return torch.cat([each.grad.flatten() for each in trained])


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("kind", ["flux", "sd", "wan"])
@pytest.mark.parametrize(
    ("base", "tolerance"),
    [
        ({"offload": True}, 1e-5),
        ({"precision": "bf16"}, 0.05),
        ({"precision": "fp8"}, 0.15),
        ({"precision": "fp8", "offload": True}, 0.15),
    ],
    ids=["offload", "bf16", "fp8", "fp8-offload"],
)
def test_a_smaller_base(kind, base, tolerance, device, encoded, tmp_path):
    data = encoded(kind)
    task = build_task(data.spec(tmp_path, lora={}, base=base, compile=False), device)

    found = gradient(task)

    arithmetic = {"precision": "bf16" if base == {"precision": "bf16"} else "auto"}
    plain = data.spec(tmp_path, arithmetic, lora={}, base={"precision": "fp32"}, compile=False)
    expected = gradient(build_task(plain, device))
    assert relative_error(found, expected) < (
        tolerance if device == "cpu" else max(tolerance, 0.05)
    )
    blocks = task.blocks()
    linear = [m for block in blocks for m in block.modules() if isinstance(m, torch.nn.Linear)]
    frozen = [layer.weight for layer in linear if not layer.weight.requires_grad]
    assert {weight.is_meta for weight in frozen} == {base.get("offload", False)}
    if dtype := {"fp8": torch.float8_e4m3fn, "bf16": torch.bfloat16}.get(base.get("precision")):
        assert {weight.dtype for weight in frozen} == {dtype}


@pytest.mark.parametrize(
    ("kind", "device"),
    [("flux", "cpu")]
    + [pytest.param(kind, "cuda", marks=pytest.mark.gpu) for kind in ("flux", "wan-i2v", "pixart")],
)
def test_compiled_blocks_that_keep_their_attention(kind, device, encoded, tmp_path, monkeypatch):
    data = encoded(kind)
    wide = data.encode_again(tmp_path / "wide", size={"width": 80, "height": 64})
    datasets = [{"path": data.dataset}, {"path": wide}]
    spec = data.spec(tmp_path / "run", lora={}, compile=False, datasets=datasets)
    # A second shape compiles again, for any shape. That takes long on a CPU.
    batches = [(0, 1), (3, 4)] if device == "cuda" else [(0, 1)]
    expected, task = gradient(build_task(spec, device), batches), build_task(spec, device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compile_whole = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f: compile_whole(f, backend=backend, fullgraph=True)
    )

    with torch._dynamo.config.patch(suppress_errors=False, recompile_limit=8):
        placement.arrange_passes(task.denoisers, Recompute.ALL_BUT_ATTENTION, compiled=True)
        torch._dynamo.config.suppress_errors = False
        found = gradient(task, batches)

    assert relative_error(found, expected) < (1e-5 if device == "cpu" else 0.05)


def test_one_sample_that_does_not_fit_turns_checkpointing_on(encoded, tmp_path, monkeypatch):
    data, loss = encoded("pixart"), DiffusionTask.loss
    expected = losses(train(data.spec(tmp_path / "roomy", {"steps": 2}, lora={})))

    def tight(task, batch):
        if len(batch[""]["noisy"]) > 1 or not task.model.gradient_checkpointing or hopeless:
            raise torch.OutOfMemoryError
        return loss(task, batch)

    monkeypatch.setattr(DiffusionTask, "loss", tight)
    hopeless = False
    found = losses(train(data.spec(tmp_path / "tight", {"steps": 2}, lora={})))
    assert found == pytest.approx(expected, rel=1e-5)
    hopeless = True
    with pytest.raises(BadInput, match="alone does not fit"):
        train(data.spec(tmp_path / "hopeless", lora={}))


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "whole"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "wan-flf"])
def test_a_job_on_the_gpu_follows_the_cpu(kind, lora, encoded, tmp_path):
    data = encoded(kind)
    image = {"image": str(data.source / "0.mp4")} if kind == "wan-i2v" else {}
    evaluation = {"prompts": [{"text": "a pier", "steps": 2, **image}]}
    options = {"lora": lora, "validationFraction": 0.3, "compile": False}

    on_gpu = train(data.spec(tmp_path / "gpu", {"steps": 2}, evaluation, **options), "cuda")

    on_cpu = train(data.spec(tmp_path / "cpu", {"steps": 2}, evaluation, **options))
    assert losses(on_gpu) == pytest.approx(losses(on_cpu), rel=0.03)
    assert on_gpu[-1]["eval"]["loss"] == pytest.approx(on_cpu[-1]["eval"]["loss"], rel=0.03)
    assert len(sample_files(tmp_path / "gpu")) == 1
