"""Wan2.2's two experts, however they are kept, and Wan's original folders."""

import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file

from stoker_api.protocol import BadInput
from stoker_worker.train.task import MicroBatch
from support.checks import relative_error
from support.diffusion import build_task, history, losses, train
from support.families import CASES
from support.pipelines import save_tensors
from support.workers import run_job

CASE = CASES["wan-a14b"]
PROMPT = {"text": "A pier", "steps": 4, "seed": 5}
LORA = "pytorch_lora_weights.safetensors"


def save_original(denoiser, folder):
    """As Wan's own repositories hold a denoiser: in shards, under a config of their own."""
    folder.mkdir(parents=True)
    tensors, shards = list(CASE.in_single_file(denoiser).items()), {}
    for number in range(2):
        name = f"diffusion_pytorch_model-0000{number + 1}-of-00002.safetensors"
        save_tensors(dict(tensors[number::2]), folder / name)
        shards |= {key: name for key, _ in tensors[number::2]}
    index = json.dumps({"weight_map": shards})
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(index)
    config = {"_class_name": "WanModel", "num_heads": denoiser.config.num_attention_heads}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "t2v"}))
    return str(folder)


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    folder, pipeline = tmp_path_factory.mktemp("kept"), CASE.pipeline()
    for name, denoiser in [("high", pipeline.transformer), ("low", pipeline.transformer_2)]:
        save_original(denoiser, folder / f"original/{name}_noise_model")
        save_tensors(CASE.in_single_file(denoiser), folder / f"wan2.2_t2v_{name}_noise_14B.sft")
    (folder / "alone").mkdir()
    shutil.copy(folder / "wan2.2_t2v_low_noise_14B.sft", folder / "alone")
    shutil.copy(folder / "wan2.2_t2v_low_noise_14B.sft", folder / "renamed.sft")
    return folder


@pytest.mark.parametrize(("kind", "boundary"), [("wan-a14b", 875), ("wan-a14b-i2v", 900)])
def test_each_expert_trains_on_its_own_levels(kind, boundary, studies, tmp_path):
    task = build_task(studies(kind).train_spec(tmp_path, timesteps={"min": 0.5}))

    batches = [task.load(MicroBatch((0, 1, 2), epoch)) for epoch in range(30)]

    high, low = (
        torch.cat([each[name]["timestep"] for each in batches]) for name in ("high", "low")
    )
    assert boundary <= high.min() < boundary + 10 and 500 <= low.min() < 550
    assert boundary - 20 < low.max() <= boundary and high.max() > 970


def test_both_experts_in_one_job_learn_what_each_does_alone(studies, tmp_path):
    def run(expert):
        training = {"steps": 2, "learningRate": 0.01, "maxGradNorm": 0}
        spec = studies("wan-a14b").train_spec(tmp_path / expert, training, lora={}, expert=expert)
        return losses(train(spec))[0]

    assert run("both") == pytest.approx((run("high") + run("low")) / 2, rel=1e-5)
    for name in ("high", "low"):
        together, alone = (
            load_file(tmp_path / run / "model" / name / LORA) for run in ("both", name)
        )
        assert [each.name for each in (tmp_path / name / "model").glob("*/")] == [name]
        for key, tensor in alone.items():
            assert (
                relative_error(together[key], tensor) < 0.02
            )  # Adam's epsilon, under half the loss


@pytest.mark.parametrize(
    ("model", "expert", "trained"),
    [
        ("original", None, "both"),
        ("original/low_noise_model", None, "low"),
        ("wan2.2_t2v_high_noise_14B.sft", None, "high"),
        ("wan2.2_t2v_high_noise_14B.sft", "both", "both"),
        ("{pipeline}/transformer_2", None, "low"),
    ],
)
def test_experts_train_and_sample_alike_however_they_are_kept(
    model, expert, trained, kept, studies, sampled, tmp_path
):
    """The dataset is one that was encoded for Wan2.1."""
    study, pipeline = studies("wan"), str(studies("wan-a14b").model)

    def run(name, **fields):
        spec = study.train_spec(tmp_path / name, {"learningRate": 0.05}, PROMPT, lora={}, **fields)
        return losses(train(spec))

    found = run("found", model=str(kept / model.format(pipeline=pipeline)), expert=expert)

    assert found == run("expected", model=pipeline, expert=trained)
    assert relative_error(*sampled) < 1e-5


def test_one_whole_expert_is_exported_beside_the_other(kept, studies, sampled, tmp_path):
    study, file = studies("wan"), str(kept / "wan2.2_t2v_low_noise_14B.sft")
    train(study.train_spec(tmp_path, {"learningRate": 0.01}, PROMPT, model=file))

    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "model")

    assert relative_error(study.drawn_by(pipeline, PROMPT), sampled[0]) < 1e-4
    torch.testing.assert_close(
        pipeline.transformer.state_dict(), CASE.pipeline().transformer.state_dict()
    )


def test_one_expert_trains_and_samples_under_fsdp(studies, tmp_path):
    def spec(name, **training):
        return studies("wan-a14b").train_spec(
            tmp_path / name, training | {"steps": 2}, PROMPT, lora={}, expert="low"
        )

    run_job("TrainJob", spec("sharded", parallelism="fsdp"), tmp_path, ranks=2)

    assert losses(history(tmp_path / "sharded")) == pytest.approx(losses(train(spec("one"))), 1e-4)
    assert len(list(tmp_path.glob("sharded/samples/*/*.mp4"))) == 1


def test_refusals_about_experts_name_their_cure(kept, studies, tmp_path, caplog):
    spec, alone = studies("wan-a14b").train_spec, str(kept / "alone/wan2.2_t2v_low_noise_14B.sft")
    for cure, fields in [
        ("remove diffusion.expert", {"model": alone, "expert": "both"}),
        ("remove the prompts", {"model": alone, "prompt": PROMPT}),
        ("remove diffusion.expert", {"model": str(studies("wan").model), "expert": "low"}),
        ("set diffusion.expert to the other", {"timesteps": {"max": 0.8}}),
    ]:
        with pytest.raises(BadInput, match=cure):
            build_task(spec(tmp_path, **fields))
    assert build_task(spec(tmp_path, model=alone)).base.trained == ["low"]
    assert build_task(spec(tmp_path, timesteps={"max": 0.8}, expert="low")).base.trained == ["low"]

    build_task(spec(tmp_path, model=str(kept / "renamed.sft")))
    assert "set diffusion.expert to high or low" in caplog.text
    named = build_task(spec(tmp_path, model=str(kept / "renamed.sft"), expert="low"))
    assert named.base.identity == {"expert": {"low": (0, 0.875)}}


@pytest.mark.parametrize("kind", ["wan", "wan-i2v", "wan-flf"])
@pytest.mark.parametrize("form", ["folder", "file"])
def test_an_original_takes_its_config_from_its_shapes(kind, form, studies, tmp_path):
    """It is larger than the denoiser of the pipeline that encoded the dataset."""
    small = CASES[kind].pipeline().transformer
    sizes = {"num_layers": 3, "num_attention_heads": 3, "ffn_dim": 40}
    sizes["added_kv_proj_dim"] = small.config.added_kv_proj_dim and 48
    large = type(small).from_config(small.config, **sizes)
    model = save_original(large, tmp_path / "original")
    if form == "file":
        model = save_tensors(CASE.in_single_file(large), tmp_path / "large.safetensors")

    task = build_task(studies(kind).train_spec(tmp_path / "run", model=model))

    assert task.model.config.num_attention_heads == 3
    torch.testing.assert_close(task.model.state_dict(), large.state_dict())


def test_a_given_first_frame_is_clean_and_adds_nothing_to_the_loss(studies, tmp_path):
    study = studies("wan-5b-i2v")
    task, pipeline = build_task(study.train_spec(tmp_path)), study.case.pipeline()
    batch = task.load(MicroBatch((0,), 0))[""]

    config = pipeline.vae.config
    mean, std = (
        torch.tensor(each).view(-1, 1, 1, 1) for each in (config.latents_mean, config.latents_std)
    )
    noisy = batch["noisy"].clone()
    noisy[0, :, :1] = ((study.latent_of(pipeline.vae) - mean) / std)[:, :1]
    timesteps = torch.tensor([[0, 0, *[float(batch["timestep"])] * 2]])
    text, _ = pipeline.encode_prompt("a Pier", None, False, max_sequence_length=512)
    error = pipeline.transformer(noisy, timesteps, text).sample - batch["target"]
    assert task.loss({"": batch}).item() == pytest.approx(
        error[:, :, 1:].square().mean().item(), 1e-4
    )
