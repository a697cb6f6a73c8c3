"""A denoiser that comes as one file trains as the model that it stands for."""

import json

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers

from stoker_api.protocol import BadInput
from stoker_worker.diffusion.denoiser_file import DenoiserFile
from stoker_worker.weights.hub import Hub
from support.diffusion import build_task, losses, train
from support.pipelines import in_scaled_fp8, original_unet, save_tensors, tiny_pipeline

V_PREDICTION = {"prediction_type": "v_prediction"}
ZERO_SNR = V_PREDICTION | {"rescale_betas_zero_snr": True}


def unet_file(kind, folder, *extra_keys):
    extra = {key: torch.zeros(0) for key in extra_keys}
    return save_tensors(original_unet(tiny_pipeline(kind).unet) | extra, folder / "unet.sft")


@pytest.mark.parametrize(
    ("kind", "layers", "layout"),
    [
        ("sdxl", r"time_embed\.\d|label_emb\.0\.\d", "old"),
        ("sd", r"time_embed\.\d|to_[qkv]", "new"),
        ("wan", r"to_[qkv]|linear_\d", "old"),
    ],
)
def test_an_fp8_files_scales_are_applied(kind, layers, layout, encoded, tmp_path):
    pipeline = tiny_pipeline(kind)
    weights = pipeline.transformer.state_dict() if kind == "wan" else original_unet(pipeline.unet)
    stored, true = in_scaled_fp8(weights, layers, layout)

    scaled, plain = (
        build_task(encoded(kind).spec(tmp_path, model=save_tensors(tensors, tmp_path / name)))
        for tensors, name in [(stored, "scaled.sft"), (true, "plain.sft")]
    )

    torch.testing.assert_close(scaled.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert (scaled.base.identity, plain.base.identity) == ({"fp8 scaling": True}, {})
    assert scaled.identity.keys() - plain.identity.keys() == {"fp8 scaling"}


def test_a_flux_file_is_scaled_before_its_layers_are_split(tmp_path):
    # diffusers' converter knows only the published width, so these layers have a single input.
    ends = [f"{each}_in.{side}_layer" for each in ("time", "vector") for side in ("in", "out")]
    ends += ["txt_in", "img_in", "final_layer.linear", "final_layer.adaLN_modulation.1"]
    rows = dict.fromkeys(ends, 6) | {"single_blocks.0.linear1": 7 * 3072}
    rows |= {f"single_blocks.0.{layer}": 6 for layer in ("modulation.lin", "linear2")}
    norms = ["single_blocks.0.norm"]
    for side in ("double_blocks.0.img", "double_blocks.0.txt"):
        rows |= {f"{side}_{n}": 6 for n in ("mod.lin", "attn.qkv", "attn.proj", "mlp.0", "mlp.2")}
        norms.append(f"{side}_attn.norm")
    weights = {f"{layer}.weight": torch.randn(count, 1) for layer, count in rows.items()}
    weights |= {f"{layer}.bias": torch.randn(count) for layer, count in rows.items()}
    weights |= {f"{n}.{of}_norm.scale": torch.randn(2) for n in norms for of in ("query", "key")}
    stored, true = in_scaled_fp8(weights, "")
    file = save_tensors(stored | {"stranger": torch.ones(1)}, tmp_path / "flux.safetensors")
    model = tiny_pipeline("flux").transformer

    found = DenoiserFile(Hub().locate(file), {}).weights_for(model, model.config, torch.float32)

    expected = convert_flux_transformer_checkpoint_to_diffusers(true)
    torch.testing.assert_close(found, expected | {"stranger": torch.ones(1)}, rtol=0, atol=0)


def test_no_tensor_is_dropped_unseen(encoded, tmp_path, caplog):
    data = encoded("sd")
    inside = unet_file("sd", tmp_path, "model.diffusion_model.time_embed.cond_proj.weight")
    with pytest.raises(BadInput, match=r"1 unused \(time_embed\.cond_proj\.weight\)"):
        build_task(data.spec(tmp_path, model=inside))

    beside = unet_file("sd", tmp_path, "control_model.gain", "alphas_cumprod", "model_ema.decay")
    build_task(data.spec(tmp_path, model=beside))
    assert "1 tensors outside its denoiser and encoders" in caplog.text
    assert "(control_model.gain)" in caplog.text

    with pytest.raises(BadInput, match="holds edm_mean"):
        build_task(data.spec(tmp_path, model=unet_file("sd", tmp_path, "edm_mean")))


@pytest.mark.parametrize(
    ("kind", "marks", "chosen", "meant"),
    [
        ("sdxl", ["v_pred"], None, V_PREDICTION),
        ("sdxl", ["v_pred", "ztsnr"], None, ZERO_SNR),
        ("sd", ["v_pred", "ztsnr"], None, ZERO_SNR | {"_class_name": "DDIMScheduler"}),
        ("sdxl", ["v_pred", "ztsnr"], {"rescale_betas_zero_snr": False}, V_PREDICTION),
        ("sdxl", ["v_pred", "ztsnr"], {"prediction_type": "epsilon"}, {}),
    ],
)
def test_a_files_marks_set_the_objective(kind, marks, chosen, meant, encoded, tmp_path):
    data, file = encoded(kind), unet_file(kind, tmp_path, *marks)

    found = losses(train(data.spec(tmp_path / "file", model=file, scheduler=chosen)))

    expected = losses(train(data.spec(tmp_path / "pipeline", lora={}, scheduler=meant)))
    assert found == pytest.approx(expected, rel=1e-5)
    saved = json.loads((tmp_path / "file/model/scheduler/scheduler_config.json").read_text())
    assert saved["prediction_type"] == meant.get("prediction_type", "epsilon")
    assert saved["rescale_betas_zero_snr"] == meant.get("rescale_betas_zero_snr", False)


def test_sampling_at_zero_snr_starts_from_pure_noise(encoded, tmp_path):
    file = unet_file("sd", tmp_path, "v_pred", "ztsnr")
    task = build_task(encoded("sd").spec(tmp_path, model=file))

    sampler = task.objective.sampler(4, (4, 4, 6), torch.device("cpu"))

    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    stock = diffusers.EulerDiscreteScheduler(timestep_spacing="trailing", **betas, **ZERO_SNR)
    stock.set_timesteps(4)
    assert sampler.config.prediction_type == "v_prediction" and sampler.timesteps[0] == 999
    torch.testing.assert_close(sampler.sigmas, stock.sigmas)


@pytest.mark.parametrize(
    ("marks", "chosen", "identity"),
    [
        ([], None, {}),
        (["v_pred", "ztsnr"], ZERO_SNR, {}),
        (["v_pred", "ztsnr"], None, {"objective": ZERO_SNR}),
        (["v_pred", "ztsnr"], V_PREDICTION, {"objective": {"rescale_betas_zero_snr": True}}),
    ],
)
def test_a_runs_identity_changes_only_with_its_objective(
    marks, chosen, identity, encoded, tmp_path
):
    file = unet_file("sdxl", tmp_path, *marks)
    task = build_task(encoded("sdxl").spec(tmp_path, model=file, scheduler=chosen))
    assert task.base.identity == identity
    assert task.identity.get("objective") == identity.get("objective")
