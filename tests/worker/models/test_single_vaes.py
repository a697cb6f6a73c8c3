"""VAEs from the files that their makers and ComfyUI publish."""

from functools import cache

import diffusers
import pytest
import torch

from stoker_api.protocol import BadInput
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.network import Network, held_inside
from support.inputs import real_model
from support.originals import (
    in_file,
    in_folder,
    original_flux2_vae,
    original_ltx2_vae,
    original_wan_vae,
    prefixed,
    seeded,
    tiny_ltx2_vae,
)
from support.pipelines import in_scaled_fp8, original_image_vae, plain_image_vae

CPU = torch.device("cpu")
WAN22 = {"z_dim": 48, "is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
WAN22 |= {"base_dim": 8, "decoder_base_dim": 12, "scale_factor_spatial": 16}
FLUX2 = {"block_out_channels": [32, 64], "decoder_block_out_channels": [32, 96]}
FLUX2 |= {"down_block_types": ["DownEncoderBlock2D"] * 2}
FLUX2 |= {"up_block_types": ["UpDecoderBlock2D"] * 2}


def with_a_time_axis(vae):
    """As Wan's own convolutions would hold Qwen-Image 2.1's weights."""
    tensors = original_wan_vae(vae)
    flat = ("resample", "to_qkv", ".proj", "gamma", "bias")
    return {k: v if any(map(k.__contains__, flat)) else v[:, :, None] for k, v in tensors.items()}


def qwen21():
    return diffusers.AutoencoderKLQwenImage21(base_dim=4, decoder_base_dim=6)


# How to build each, how its original file is laid out, and a shape of pixels that it takes.
KINDS = {
    "sd": (plain_image_vae, original_image_vae, (3, 8, 8)),
    "flux2": (lambda: diffusers.AutoencoderKLFlux2(**FLUX2), original_flux2_vae, (3, 8, 8)),
    "wan21": (lambda: diffusers.AutoencoderKLWan(base_dim=8), original_wan_vae, (3, 5, 16, 16)),
    "wan22": (lambda: diffusers.AutoencoderKLWan(**WAN22), original_wan_vae, (3, 5, 32, 32)),
    "qwen": (
        lambda: diffusers.AutoencoderKLQwenImage(base_dim=8),
        original_wan_vae,
        (3, 1, 16, 16),
    ),
    "qwen21": (qwen21, original_wan_vae, (4, 1, 32, 32)),
    "qwen21 in 3D": (qwen21, with_a_time_axis, (4, 1, 32, 32)),
    "ltx2": (lambda: tiny_ltx2_vae("2.0"), original_ltx2_vae, (3, 9, 64, 64)),
    "ltx23": (lambda: tiny_ltx2_vae("2.3"), original_ltx2_vae, (3, 9, 64, 64)),
}


@cache
def tiny(kind, seed=0):
    return seeded(KINDS[kind][0], seed)


def class_of(kind):
    return type(tiny(kind)).__name__


def original(kind):
    return KINDS[kind][1](tiny(kind))


@torch.no_grad()
def assert_same_vae(loaded, stock, shape):
    pixels = torch.rand(1, *shape) * 2 - 1
    latent = stock.encode(pixels).latent_dist.mean
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded.encode(pixels).latent_dist.mean, latent)
    torch.testing.assert_close(loaded.decode(latent).sample, stock.decode(latent).sample)


@pytest.mark.parametrize("layout", ["original", "diffusers", "whole checkpoint"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_is_the_same_vae_as_its_folder(kind, layout, tmp_path):
    stock = tiny(kind)
    tensors = stock.state_dict() if layout == "diffusers" else original(kind)
    if layout == "whole checkpoint":
        others = ("model.diffusion_model.proj.weight", "audio_vae.encoder.conv_in.conv.weight")
        tensors = prefixed("vae.", tensors) | dict.fromkeys(others, torch.ones(2, 2))
    file = in_file(class_of(kind), tensors, tmp_path)

    assert_same_vae(file.load(torch.float32, CPU), stock, KINDS[kind][2])
    folder = in_folder(class_of(kind), stock, tmp_path)
    assert file.matches(folder.describe())
    assert held_inside(class_of(kind), file.source) == (layout == "whole checkpoint")
    # Stoker's own code reads these without building the network.
    unlike = {key for key, value in file.config.items() if folder.config[key] != value}
    if kind == "wan22":
        assert unlike == {"latents_mean", "latents_std"}
    elif not kind.startswith("ltx"):  # whose tiny configs abbreviate their lists
        assert not unlike


def test_wan22_has_its_published_statistics(tmp_path):
    torch.save(original("wan22"), tmp_path / "Wan2.2_VAE.pth")
    config = Network("AutoencoderKLWan", Hub().locate(str(tmp_path / "Wan2.2_VAE.pth"))).config
    mean, std = config["latents_mean"], config["latents_std"]
    assert (len(mean), mean[0], mean[-1]) == (48, -0.2289, -0.0667)
    assert (len(std), std[0], std[-1]) == (48, 0.4765, 0.7744)


@pytest.mark.parametrize(
    ("kind", "in_file_as", "name"),
    [
        ("flux2", "bn.running_var", "bn.running_var"),
        ("ltx2", "per_channel_statistics.std-of-means", "latents_std"),
    ],
)
def test_statistics_among_the_weights_can_be_read_and_must_match(kind, in_file_as, name, tmp_path):
    described = in_folder(class_of(kind), tiny(kind), tmp_path).describe()
    other = torch.linspace(0.1, 3, len(original(kind)[in_file_as]))
    file = in_file(class_of(kind), original(kind) | {in_file_as: other}, tmp_path)
    assert torch.equal(file.tensors()[name], other)
    assert not file.matches(described)


@pytest.mark.parametrize("kind", ["flux2", "wan22", "ltx23"])
def test_scales_are_applied(kind, tmp_path):
    stored, true = in_scaled_fp8(original(kind), r"conv_in|conv1|conv_in\.conv", "new")
    scaled, plain = (
        in_file(class_of(kind), tensors, tmp_path, stem).load(torch.float32, CPU)
        for stem, tensors in [("scaled", stored), ("plain", true)]
    )
    assert len(stored) > len(true)
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["flux2", "wan22", "qwen", "qwen21", "ltx2"])
def test_loading_is_strict(kind, tmp_path):
    tensors = original(kind)
    del tensors[next(key for key in tensors if key.startswith("decoder.") and "bias" in key)]
    file = in_file(class_of(kind), tensors | {"encoder.gain": torch.ones(3)}, tmp_path)
    with pytest.raises(BadInput, match=r"1 missing .*1 unused \(encoder\.gain\)"):
        file.load(torch.float32, CPU)


@pytest.mark.parametrize("asked", ["sd", "flux2", "wan21", "qwen", "qwen21", "ltx2"])
def test_every_other_familys_vae_is_refused(asked, tmp_path):
    fitting = {"wan21": {"wan22", "qwen"}, "qwen": {"wan21"}}.get(asked, set())
    for kind in KINDS.keys() - fitting:
        if class_of(kind) != class_of(asked):
            with pytest.raises(BadInput, match=f"is not a checkpoint of {class_of(asked)}:"):
                in_file(class_of(asked), original(kind), tmp_path).describe()


def test_a_published_file_with_early_diffusers_names():
    folder = real_model("stabilityai/sd-vae-ft-mse")
    file = Hub().locate(str(folder / "diffusion_pytorch_model.safetensors"))
    loaded = Network("AutoencoderKL", file).load(torch.float32, CPU)
    assert_same_vae(loaded, diffusers.AutoencoderKL.from_pretrained(folder), (3, 16, 16))
