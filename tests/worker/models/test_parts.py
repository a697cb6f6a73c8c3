"""Models as people keep them: pipelines, separate parts and single files."""

import logging
import os
import re
import shutil
import subprocess
import sys

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import save_file

from stoker_api.encoder import EncoderSpec
from stoker_api.protocol import BadInput
from stoker_worker.autoencoders.kl import KlAutoencoder
from stoker_worker.autoencoders.wan import WanAutoencoder
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.weights.hub import Hub
from support.checks import relative_error
from support.inputs import real_model
from support.pipelines import (
    in_scaled_fp8,
    layer_format,
    original_image_vae,
    pictures,
    plain_image_vae,
    save_pipeline,
    save_tensors,
    save_wan_originals,
    tiny_pipeline,
)


def encoder_of(**fields):
    return Encoder(EncoderSpec.model_validate(fields), Hub())


def encode(encoder):
    pixels = pictures(1, 5 if encoder.geometry.video else 1, 32, 32)
    return encoder.encode_pixels(pixels) | encoder.encode_captions(["a pier"])[0]


def assert_same_tensors(one, other):
    found, expected = encode(one), encode(other)
    assert found.keys() == expected.keys()
    assert all(relative_error(found[name], expected[name]) < 1e-5 for name in expected)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    saved = {kind: save_pipeline(kind, root / kind) for kind in ("wan", "pixart", "flux")}
    return saved | {"other": save_pipeline("pixart", root / "other", seed=1)}


def test_wans_original_files_are_the_same_model_as_its_pipeline(folders, tmp_path):
    originals = save_wan_originals(tiny_pipeline("wan"), tmp_path)
    from_files, from_pipeline = encoder_of(**originals), encoder_of(path=folders["wan"])

    assert_same_tensors(from_files, from_pipeline)
    latent = torch.randn(16, 2, 2, 2)
    assert torch.equal(from_files.decode(latent), from_pipeline.decode(latent))
    described = from_files.describe()
    assert described["normalisation"] == from_pipeline.describe()["normalisation"]
    for field, part in from_pipeline.components.by_field.items():
        assert part.matches(described["parts"][field])


def test_our_original_layout_is_the_one_that_diffusers_converts(tmp_path):
    pipeline = tiny_pipeline("wan")
    original = torch.load(save_wan_originals(pipeline, tmp_path)["vae"])
    converted = diffusers.loaders.single_file_utils.convert_wan_vae_to_diffusers(original)
    torch.testing.assert_close(converted, dict(pipeline.vae.state_dict()))


@torch.no_grad()
def test_wans_original_clip_file(folders, tmp_path):
    """The expected features come from a plain transformer over the original tensors."""
    torch.manual_seed(0)
    block = torch.nn.TransformerEncoderLayer(
        32, 16, 48, 0, "gelu", batch_first=True, norm_first=True
    )
    names = {"self_attn.in_proj_": "attn.to_qkv.", "self_attn.out_proj": "attn.proj"}
    names |= {"linear1": "mlp.0", "linear2": "mlp.2"}
    shapes = {"cls_embedding": (1, 1, 32), "pos_embedding": (1, 17, 32), "head": (32, 8)}
    shapes |= {
        f"{norm}_norm.{kind}": (32,) for norm in ("pre", "post") for kind in ("weight", "bias")
    }
    shapes["patch_embedding.weight"] = (32, 3, 8, 8)
    visual = {name: torch.randn(shape) for name, shape in shapes.items()}
    for key, tensor in block.state_dict().items():
        key = re.sub("|".join(names), lambda match: names[match[0]], key)
        visual |= {f"transformer.{layer}.{key}": tensor for layer in (0, 1)}
    whole = {f"visual.{key}": tensor for key, tensor in visual.items()}
    torch.save(whole | {"log_scale": torch.ones(())}, tmp_path / "clip.pth")
    encoder = encoder_of(
        path=folders["wan"], conditioning="firstFrame", imageEncoder=str(tmp_path / "clip.pth")
    )
    pixels = pictures(1, 5, 32, 32)

    found = encoder.encode_pixels(pixels)["clip_feature"]

    constants = transformers.utils.constants
    mean, std = torch.tensor([constants.OPENAI_CLIP_MEAN, constants.OPENAI_CLIP_STD])
    scaled = ((pixels[:, 0] / 255 - mean) / std).permute(0, 3, 1, 2)
    patches = torch.conv2d(scaled, visual["patch_embedding.weight"], stride=8).flatten(2).mT
    tokens = torch.cat([visual["cls_embedding"], patches], dim=1) + visual["pos_embedding"]
    normed = torch.layer_norm(tokens, [32], visual["pre_norm.weight"], visual["pre_norm.bias"])
    assert relative_error(found, block(normed)) < 1e-5

    torch.save(whole | {"adapter.weight": torch.ones(2, 2)}, tmp_path / "clip.pth")
    with pytest.raises(BadInput, match=r"1 unused \(adapter\.weight\)"):
        Encoder(encoder.spec, Hub()).load_pixels()


def test_separate_parts_and_single_files_equal_their_pipeline(folders, tmp_path):
    flux = folders["flux"]
    t5 = tiny_pipeline("flux").text_encoder_2.state_dict()
    save_file({k: v for k, v in t5.items() if "embed_tokens" not in k}, tmp_path / "t5.safetensors")
    apart = encoder_of(
        family="flux",
        vae=f"{flux}/vae",
        textEncoder=flux,
        textEncoder2=str(tmp_path / "t5.safetensors"),
        tokenizer2=f"{flux}/tokenizer_2",
    )
    assert_same_tensors(apart, encoder_of(path=flux))


def test_an_image_vae_in_its_original_layout(folders, tmp_path):
    stock = plain_image_vae()
    stock.save_pretrained(tmp_path / "vae")
    original = original_image_vae(stock) | {"loss.logvar": torch.ones(())}
    torch.save({"state_dict": original, "global_step": 1}, tmp_path / "vae.ckpt")

    assert_same_tensors(
        encoder_of(path=folders["pixart"], vae=str(tmp_path / "vae.ckpt")),
        encoder_of(path=folders["pixart"], vae=str(tmp_path / "vae")),
    )


@pytest.mark.parametrize("layout", ["old", "new"])
@pytest.mark.parametrize("field", ["vae", "textEncoder"])
def test_an_fp8_files_scales_are_applied(field, layout, folders, tmp_path):
    if field == "vae":
        weights, layers = original_image_vae(plain_image_vae()), "conv_in|conv_out"
    else:
        weights, layers = tiny_pipeline("pixart").text_encoder.state_dict(), r"\.[qkvo]|wi_0|wo"
    stored, true = in_scaled_fp8(weights, layers, layout)
    scaled, plain = (
        encoder_of(path=folders["pixart"], **{field: save_tensors(tensors, tmp_path / name)})
        for tensors, name in [(stored, "scaled.sft"), (true, "plain.sft")]
    )

    assert_same_tensors(scaled, plain)
    assert plain.components.by_field[field].matches(scaled.describe()["parts"][field])
    # Rows that were encoded without the scales are redone, and no others.
    for encoder, keeps_its_key in [(scaled, False), (plain, True)]:
        part = encoder.components.by_field[field]
        assert (part.identity == (part.digest, part.config)) == keeps_its_key


@pytest.mark.parametrize(
    ("tensors", "scheme"),
    [
        ({"weight.quant_state.bitsandbytes__nf4": torch.ones(4, dtype=torch.uint8)}, "NF4"),
        ({"weight_scale_2": torch.ones(())}, "NVFP4"),
        ({"comfy_quant": layer_format("int8_tensorwise")}, "int8_tensorwise"),
        ({"weight": torch.ones(32, 32, dtype=torch.int8)}, "int8 weights"),
        ({"weight_scale": torch.ones(32, 2)}, "several scales"),
    ],
)
def test_another_quantisation_is_refused_by_name(tensors, scheme, folders, tmp_path):
    weights = tiny_pipeline("pixart").text_encoder.state_dict()
    layer = "encoder.block.0.layer.0.SelfAttention.k"
    weights |= {f"{layer}.{name}": tensor for name, tensor in tensors.items()}
    file = save_tensors(weights, tmp_path / "t5.safetensors")
    with pytest.raises(BadInput, match=f"quantised with .*{scheme}"):
        encoder_of(path=folders["pixart"], textEncoder=file).describe()


def test_the_vaes_converter_drops_nothing_unseen(folders, tmp_path):
    weights = original_image_vae(plain_image_vae()) | {"encoder.gain": torch.ones(3)}
    encoder = encoder_of(path=folders["pixart"], vae=save_tensors(weights, tmp_path / "vae.sft"))
    with pytest.raises(BadInput, match=r"1 unused \(encoder\.gain\)"):
        encoder.load_pixels()


@torch.no_grad()
def test_real_weights_from_the_hub():
    folder, t5 = real_model("stabilityai/sd-vae-ft-mse"), real_model("google-t5/t5-small")
    encoder = encoder_of(
        family="pixart", vae="stabilityai/sd-vae-ft-mse", textEncoder="google-t5/t5-small"
    )

    found = encode(encoder)

    pixels = pictures(1, 1, 32, 32)[:, 0].permute(0, 3, 1, 2) / 127.5 - 1
    posterior = diffusers.AutoencoderKL.from_pretrained(folder).encode(pixels).latent_dist
    assert relative_error(found["vae_latent"], posterior.mean) < 1e-4
    tokens = transformers.AutoTokenizer.from_pretrained(t5)("a pier", return_tensors="pt")
    states = transformers.T5EncoderModel.from_pretrained(t5)(**tokens).last_hidden_state
    assert relative_error(found["text_embedding"], states[0]) < 1e-5
    assert encoder.normalisation.std == [1 / 0.18215] * 4
    assert encoder.describe()["spec"]["vae"] == f"stabilityai/sd-vae-ft-mse@{folder.name}"


def test_keys_follow_content_and_only_their_own_half(folders, tmp_path):
    def keys(**fields):
        encoder = encoder_of(**{"path": folders["pixart"], **fields})
        return encoder.pixel_key, encoder.text_key

    pixel, text = keys()
    assert keys(path=str(shutil.copytree(folders["pixart"], tmp_path / "copy"))) == (pixel, text)
    for fields, same in [
        ({"vae": folders["other"]}, (False, True)),
        ({"textEncoder": folders["other"]}, (True, False)),
        ({"maxTokens": 20}, (True, False)),
        ({"precision": "bf16"}, (False, False)),
    ]:
        changed = keys(**fields)
        assert (changed[0] == pixel, changed[1] == text) == same
    plain, conditioned = (keys(path=folders["wan"], conditioning=c) for c in ("none", "firstFrame"))
    assert plain[0] != conditioned[0] and plain[1] == conditioned[1]


def test_weights_match_across_precisions_but_not_across_models(folders, tmp_path):
    tiny_pipeline("pixart").to(torch.bfloat16).save_pretrained(tmp_path)
    described = encoder_of(path=folders["pixart"]).describe()["parts"]
    for folder, same in [(str(tmp_path), True), (folders["other"], False)]:
        for field, part in encoder_of(path=folder).components.by_field.items():
            assert part.matches(described[field]) == same


def test_planning_imports_no_model_library(folders):
    script = f"""
import sys
from stoker_api.encoder import EncoderSpec
from stoker_worker.diffusion.encoder import Encoder, Hub
encoder = Encoder(EncoderSpec(path={folders["wan"]!r}), Hub())
assert encoder.pixel_key and encoder.text_key and encoder.pixel_shapes(81, 480, 832)
assert not {{"diffusers", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("absent", "call"), [("vae", "text"), ("text_encoder", "pixels")])
def test_each_half_loads_alone(absent, call, folders, tmp_path):
    copy = shutil.copytree(folders["pixart"], tmp_path / "copy")
    next((copy / absent).glob("*.safetensors")).write_bytes(b"damaged")
    encoder = encoder_of(path=str(copy))

    getattr(encoder, f"load_{call}")()
    with pytest.raises(BadInput, match=f"{absent} cannot be loaded"):
        encode(encoder)


@pytest.mark.parametrize("fault", ["wrong", "not finite", "broken"])
def test_a_fast_path_that_misses_is_replaced(fault, folders, monkeypatch, caplog):
    expected = encode(encoder_of(path=folders["wan"]))["vae_latent"]

    def faulty(autoencoder, model, dtype):
        if fault == "broken":
            raise RuntimeError("no compiler")
        reference = autoencoder.reference_encoder(model, dtype)
        return lambda pixels: reference(pixels) * (1.001 if fault == "wrong" else torch.nan)

    for autoencoder in (KlAutoencoder, WanAutoencoder):
        monkeypatch.setattr(autoencoder, "fast_encoder", faulty)
    found = encode(encoder_of(path=folders["wan"]))["vae_latent"]
    assert relative_error(found, expected) < 1e-4
    assert "Encoding with diffusers' VAE" in caplog.text


@pytest.mark.parametrize("family", ["wan", "pixart"])
def test_the_fast_paths_pass_their_check(family, folders, caplog):
    caplog.set_level(logging.INFO)
    encoder_of(path=folders[family]).load_pixels()
    assert "fast path is within" in caplog.text


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_original_files_load_strictly_and_run_no_code(tmp_path):
    originals = save_wan_originals(tiny_pipeline("wan"), tmp_path)
    weights = torch.load(originals["textEncoder"])
    del weights["blocks.1.attn.k.weight"]
    torch.save(weights, originals["textEncoder"])
    with pytest.raises(BadInput, match=r"1 missing .*SelfAttention\.k"):
        encoder_of(**originals).load_text()

    with pytest.raises(BadInput, match="is not a checkpoint of AutoencoderKLWan"):
        encoder_of(**originals | {"vae": originals["textEncoder"]})

    torch.save({"weight": MakesFolder(tmp_path / "ran")}, originals["vae"])
    with pytest.raises(BadInput, match="pickled code"):
        encoder_of(**originals)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"path": "{wan}/vae"}, "not a diffusers pipeline"),
        ({"path": "{wan}", "family": "flux"}, "family wan, but model.family says flux"),
        ({"path": "{flux}", "conditioning": "firstFrame"}, "takes only none"),
        ({"path": "{pixart}", "vae": "{wan}"}, "is a AutoencoderKLWan model"),
        ({"path": "{pixart}", "textEncoder": "{wan}"}, "is a umt5 model"),
        ({"path": "{pixart}", "tokenizer": "{flux}/tokenizer"}, "Use its own tokenizer"),
        ({"family": "wan", "vae": "{wan}", "textEncoder": "{wan}/text_encoder"}, "model.tokenizer"),
    ],
)
def test_a_wrong_model_is_refused_by_name(fields, message, folders):
    with pytest.raises(BadInput, match=message):
        encode(encoder_of(**{name: value.format(**folders) for name, value in fields.items()}))
