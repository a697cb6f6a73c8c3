"""What a job exports, loaded into stock pipelines, gives what the trainer itself sampled."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from stoker_api.protocol import BadInput
from stoker_worker.diffusion import sampler
from support.checks import relative_error
from support.diffusion import HEIGHT, WIDTH, build_task, losses, sample_files, train
from support.pipelines import tiny_pipeline

LORA = {"rank": 4, "alpha": 12}  # a scale of 3, which a careless reader would lose
QUICKLY = {"steps": 2, "learningRate": 0.02}
PROMPT = {"text": "A pier", "steps": 3, "seed": 5}


@pytest.fixture
def sampled(monkeypatch):
    """The latents that the trainer samples."""
    latents, denoise = [], sampler.denoise
    monkeypatch.setattr(sampler, "denoise", lambda *a: latents.append(denoise(*a)) or latents[-1])
    return latents


def stock_latent(pipeline, kind, prompt):
    pipeline.set_progress_bar_config(disable=True)
    options = {"width": WIDTH, "height": HEIGHT, "num_inference_steps": prompt["steps"]}
    if "negative" in prompt:
        options["negative_prompt"] = prompt["negative"]
    if kind == "pixart":
        options |= {"use_resolution_binning": False, "clean_caption": False}
    generator = torch.Generator().manual_seed(prompt["seed"])
    return pipeline(prompt=prompt["text"], generator=generator, output_type="latent", **options)[0][
        0
    ]


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        (
            "sd",
            "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_out_0.lora_up.weight",
        ),
        ("flux", "transformer.single_transformer_blocks.0.attn.to_q.lora_A.weight"),
        ("pixart", "transformer.transformer_blocks.1.attn2.to_k.lora_B.weight"),
        ("wan", "diffusion_model.blocks.1.cross_attn.o.lora_A.weight"),
    ],
)
def test_training_goes_on_from_either_layout(kind, key, encoded, tmp_path):
    data = encoded(kind)
    train(data.spec(tmp_path / "first", QUICKLY, lora=LORA))
    assert key in load_file(tmp_path / "first/model/comfyui/lora.safetensors")
    first = load_file(tmp_path / "first/model/pytorch_lora_weights.safetensors")

    for name, layout in [("second", "model"), ("third", "model/comfyui/lora.safetensors")]:
        start = {"startFrom": str(tmp_path / "first" / layout)}
        (line,) = train(data.spec(tmp_path / name, {"learningRate": 0}, lora=start))
        again = load_file(tmp_path / name / "model/pytorch_lora_weights.safetensors")
        torch.testing.assert_close(again, first)
        assert line["gradNorm"] > 0


def test_a_loras_own_alpha_is_kept_and_a_foreign_one_is_refused(encoded, tmp_path):
    data = encoded("sd")
    train(data.spec(tmp_path / "first", QUICKLY, lora=LORA))
    tensors = load_file(tmp_path / "first/model/comfyui/lora.safetensors")
    halved = {key: each / 2 if key.endswith("alpha") else each for key, each in tensors.items()}
    save_file(halved, tmp_path / "half.safetensors")
    start = {"startFrom": str(tmp_path / "half.safetensors")}

    train(data.spec(tmp_path / "second", {"learningRate": 0}, lora=start))

    for key, tensor in load_file(tmp_path / "second/model/comfyui/lora.safetensors").items():
        torch.testing.assert_close(tensor, tensors[key] / (2 if "lora_up" in key else 1))
    for other in ("flux", "wan"):
        with pytest.raises(BadInput, match=f"not a plain LoRA of this {other} model"):
            build_task(encoded(other).spec(tmp_path / other, lora=start))


def test_the_parts_of_a_lora_that_are_left_out_are_named(encoded, tmp_path, caplog):
    data = encoded("sd")
    train(data.spec(tmp_path / "first", QUICKLY, lora=LORA))
    tensors = load_file(tmp_path / "first/model/comfyui/lora.safetensors")
    text = "lora_te_text_model_encoder_layers_0_mlp_fc1"
    tensors |= {f"{text}.lora_{side}.weight": torch.ones(4, 4) for side in ("down", "up")}
    tensors[next(iter(tensors)).partition(".")[0] + ".dora_scale"] = torch.ones(4)
    save_file(tensors, tmp_path / "more.safetensors")

    build_task(data.spec(tmp_path / "a", lora={"startFrom": str(tmp_path / "first/model")}))
    assert "left out" not in caplog.text
    build_task(data.spec(tmp_path / "b", lora={"startFrom": str(tmp_path / "more.safetensors")}))
    assert "the text encoder's part is left out" in caplog.text
    assert "1 tensors that no plain LoRA has are left out" in caplog.text


def test_every_checkpoints_lora_outlives_it(encoded, tmp_path):
    spec = encoded("sd").spec(tmp_path, {"steps": 3}, None, {"everySteps": 1, "keep": 1}, lora={})
    train(spec)
    files = sorted(tmp_path.glob("exports/*/pytorch_lora_weights.safetensors"))
    assert len({file.read_bytes() for file in files}) == 3
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == 1


@pytest.mark.parametrize("named", ["pipeline", "parts"])
def test_a_whole_model_is_exported_as_a_pipeline(named, encoded, sampled, tmp_path):
    data, prompt, options = encoded("sdxl"), PROMPT | {"negative": "fog"}, {}
    if named == "parts":
        parts = dict.fromkeys(["vae", "textEncoder", "textEncoder2"], data.model)
        dataset = data.encode_again(tmp_path / "dataset", parts | {"family": "sdxl"})
        options = {"model": f"{data.model}/unet", "datasets": [{"path": dataset}]}
    training = {"steps": 2, "learningRate": 0.005, "emaDecay": 0.5}
    train(data.spec(tmp_path / "run", training, {"prompts": [prompt]}, **options))

    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "run/model")

    assert relative_error(stock_latent(pipeline, "sdxl", prompt), sampled[0]) < 1e-4
    assert relative_error(stock_latent(tiny_pipeline("sdxl"), "sdxl", prompt), sampled[0]) > 1e-2


def test_a_model_from_scratch_learns_and_loads(encoded, sampled, tmp_path):
    config = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "sample_size": 8}
    scheduler = {"_class_name": "DDIMScheduler", "prediction_type": "v_prediction"}
    training = {"steps": 40, "learningRate": 0.005}
    spec = encoded("pixart").spec(
        tmp_path, training, {"prompts": [PROMPT]}, model=None, config=config, scheduler=scheduler
    )

    history = losses(train(spec))

    assert sum(history[-10:]) < 0.8 * sum(history[:10])
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "model")
    assert relative_error(stock_latent(pipeline, "pixart", PROMPT), sampled[0]) < 1e-4
    decoded = pipeline.vae.decode(sampled[0][None] / pipeline.vae.config.scaling_factor).sample
    picture = pipeline.image_processor.postprocess(decoded.detach())[0]
    assert np.abs(np.array(Image.open(sample_files(tmp_path)[0]), int) - picture).max() <= 1
