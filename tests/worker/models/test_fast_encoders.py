"""The fast encoders against diffusers' own, within the bounds that the datasets promise."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, AutoencoderKLWan

from stoker_worker.autoencoders.fast import convolution
from stoker_worker.autoencoders.fast import wan as wan_vae
from stoker_worker.autoencoders.fast.image import ImageEncoder
from stoker_worker.autoencoders.fast.wan import WanEncoder
from support.checks import relative_error
from support.inputs import real_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def seeded(model_class, **config):
    """Norms start as the identity, which would hide a norm weight that is ignored."""
    torch.manual_seed(0)
    vae = model_class(**config).eval().requires_grad_(False)
    for name, parameter in vae.named_parameters():
        if "norm" in name:
            parameter.add_(0.2 * torch.randn_like(parameter))
    return vae


def image_vae(widths, **config):
    blocks = {f"{way}_block_types": [f"{name}Block2D"] * len(widths) for way, name in _BLOCKS}
    return seeded(AutoencoderKL, block_out_channels=widths, **blocks, **config)


_BLOCKS = [("down", "DownEncoder"), ("up", "UpDecoder")]


def pictures(count, height, width, device):
    generator = torch.Generator().manual_seed(count * height + width)
    coarse = torch.rand(count, 3, height // 4, width // 4, generator=generator)
    return (
        (F.interpolate(coarse, (height, width), mode="bilinear") * 255)
        .byte()
        .movedim(1, -1)
        .to(device)
    )


def reference(vae, pixels, dtype=torch.float32):
    x = (pixels.movedim(-1, 1) / 127.5 - 1).to(dtype)
    vae = torch.nn.Module.to(copy.deepcopy(vae), dtype)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        if isinstance(vae, AutoencoderKLWan):
            return vae.encode(x.transpose(0, 1)[None]).latent_dist.mean[0].float()
        return vae.encode(x).latent_dist.parameters.float()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunk_bytes", [1, 2**30])
def test_wan_at_any_length_size_and_chunking(device, chunk_bytes, monkeypatch):
    monkeypatch.setitem(wan_vae._CHUNK_BYTES, device, chunk_bytes)
    vae = seeded(AutoencoderKLWan, base_dim=32, dim_mult=[1, 1, 2, 2]).to(device)
    encoder = WanEncoder(vae)
    for shape in [(1, 40, 24), (5, 8, 16), (13, 24, 40), (37, 16, 24), (1, 136, 256)]:
        frames = pictures(*shape, device)
        assert relative_error(encoder(frames), reference(vae, frames)) < 1e-4, shape


@pytest.mark.parametrize("band_pixels", [1, 200, 10**6])
def test_bands_of_any_height_give_the_same_clip_and_pictures(band_pixels, monkeypatch):
    monkeypatch.setattr(convolution, "_BAND_PIXELS", band_pixels)
    wan, images = seeded(AutoencoderKLWan, base_dim=32, dim_mult=[1, 2, 2, 2]), image_vae([32, 64])
    draws = random.Random(band_pixels)
    for _ in range(3):
        frames = pictures(9, 8 * draws.randint(3, 7), 8 * draws.randint(2, 5), "cpu")
        for vae, encoder in [(wan, WanEncoder), (images, ImageEncoder)]:
            assert relative_error(encoder(vae)(frames), reference(vae, frames)) < 1e-4, frames.shape


@pytest.mark.parametrize("device", DEVICES)
def test_wan_at_full_size_in_both_precisions(device):
    vae = seeded(AutoencoderKLWan).to(device)
    frames = pictures(17, *((16, 32) if device == "cpu" else (240, 416)), device)
    expected = reference(vae, frames)
    assert relative_error(WanEncoder(vae)(frames), expected) < 1e-4
    if device == "cuda":
        allowed = 1.5 * relative_error(reference(vae, frames, torch.bfloat16), expected)
        assert relative_error(WanEncoder(vae, torch.bfloat16)(frames), expected) < allowed


def test_wan_refuses_frames_that_it_would_drop():
    encoder = WanEncoder(seeded(AutoencoderKLWan, base_dim=8))
    with pytest.raises(ValueError, match="8 frames"):
        encoder(pictures(8, 16, 16, "cpu"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("use_quant_conv", [True, False])
def test_images_in_both_precisions(device, use_quant_conv):
    widths = [32, 64, 96] if device == "cpu" else [128, 256, 512, 512]
    vae = image_vae(widths, use_quant_conv=use_quant_conv).to(device)
    pixels = pictures(2, *((40, 56) if device == "cpu" else (328, 520)), device)
    expected = reference(vae, pixels)
    assert relative_error(ImageEncoder(vae)(pixels), expected) < 1e-4
    allowed = 1.5 * relative_error(reference(vae, pixels, torch.bfloat16), expected)
    assert relative_error(ImageEncoder(vae, torch.bfloat16)(pixels), expected) < allowed


def test_images_on_real_weights():
    vae = AutoencoderKL.from_pretrained(real_model("stabilityai/sd-vae-ft-mse")).requires_grad_(
        False
    )
    pixels = pictures(1, 96, 160, "cpu")
    result, expected = ImageEncoder(vae)(pixels), reference(vae, pixels)
    assert relative_error(result[:, :4], expected[:, :4]) < 1e-4
    assert relative_error(result[:, 4:], expected[:, 4:]) < 1e-4
