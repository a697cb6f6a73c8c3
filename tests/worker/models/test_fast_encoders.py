"""The fast encoders against diffusers' own, within the bounds that the datasets promise."""

import copy
import logging
import math
import random
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from stoker_worker.autoencoders.fast import convolution, onednn, tiles
from stoker_worker.autoencoders.fast import wan as wan_vae
from support import autoencoders as tiny
from support.autoencoders import FULL_SIZE, autoencoder_for
from support.checks import relative_error
from support.encoding import encode, job_spec, picture, read_rows, tensor, write_photos
from support.inputs import real_model
from support.pipelines import save_pipeline

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# Just wide enough for Winograd's algorithm to be taken.
PHOTO_VAES = {
    "image": partial(tiny.kl_vae, block_out_channels=[32, 64, 96], norm_num_groups=32),
    "image without quant_conv": partial(
        tiny.kl_vae, block_out_channels=[64, 64], use_quant_conv=False
    ),
    "flux2": partial(tiny.flux2_vae, block_out_channels=[32, 64, 64, 96]),
    "qwen-image": partial(tiny.qwen_image_vae, base_dim=32),
    "qwen-image-2.1": partial(tiny.qwen_image21_vae, base_dim=16),
}
CLIP_VAES = {
    "wan": partial(tiny.wan21_vae, base_dim=32, dim_mult=[1, 1, 2, 2], num_res_blocks=2),
    "wan2.2": partial(tiny.wan22_vae, base_dim=32, dim_mult=[1, 2, 2, 2]),
}
VAES = PHOTO_VAES | CLIP_VAES


def pictures(batch, frames, height, width, device="cpu"):
    generator = torch.Generator().manual_seed(frames * height + width)
    coarse = torch.rand(batch * frames, 3, height // 4, width // 4, generator=generator)
    smooth = F.interpolate(coarse, (height, width), mode="bilinear") * 255
    return smooth.byte().movedim(1, -1).unflatten(0, (batch, frames)).contiguous().to(device)


def fast(vae, dtype=torch.float32):
    return autoencoder_for(vae).fast_encoder(vae, dtype)


def reference(vae, pixels, dtype=torch.float32):
    x = pixels.movedim(-1, 1) / 127.5 - 1
    if isinstance(vae, diffusers.AutoencoderKLQwenImage21):
        x = torch.cat([x, torch.ones_like(x[:, :1])], 1)
    x, vae = x.to(dtype).contiguous(), torch.nn.Module.to(copy.deepcopy(vae), dtype)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        if isinstance(vae, diffusers.AutoencoderKL | diffusers.AutoencoderKLFlux2):
            return vae.encode(x[:, :, 0]).latent_dist.parameters.float()
        return vae.encode(x).latent_dist.mean.float()


def real_vae(repository):
    return diffusers.AutoencoderKL.from_pretrained(real_model(repository)).requires_grad_(False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CLIP_VAES)
@pytest.mark.parametrize("chunk_bytes", [1, 2**30])
def test_clips_at_any_length_size_and_chunking(device, name, chunk_bytes, monkeypatch):
    monkeypatch.setitem(wan_vae._CHUNK_BYTES, device, chunk_bytes)
    vae = CLIP_VAES[name]().to(device)
    encoder, cell = fast(vae), autoencoder_for(vae).spatial
    for batch, frames, rows, columns in [(2, 5, 1, 2), (1, 13, 3, 5), (1, 37, 2, 3)]:
        pixels = pictures(batch, frames, rows * cell, columns * cell, device)
        assert relative_error(encoder(pixels), reference(vae, pixels)) < 1e-4, pixels.shape


@pytest.mark.parametrize("name", CLIP_VAES)
@pytest.mark.parametrize("band_pixels", [1, 200, 10**6])
def test_bands_of_any_height_give_the_same_clip(name, band_pixels, monkeypatch):
    monkeypatch.setattr(convolution, "_BAND_PIXELS", band_pixels)
    vae, draws = CLIP_VAES[name](), random.Random(band_pixels)
    cell = autoencoder_for(vae).spatial
    for _ in range(2):
        pixels = pictures(1, 9, cell * draws.randint(3, 7), cell * draws.randint(2, 5))
        assert relative_error(fast(vae)(pixels), reference(vae, pixels)) < 1e-4, pixels.shape


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", VAES)
def test_batches_of_photos_in_every_precision(device, name):
    vae = VAES[name]().to(device)
    pixels = pictures(3, 1, 80, 48, device)
    expected = reference(vae, pixels)
    assert relative_error(fast(vae)(pixels), expected) < 1e-4
    allowed = 1.5 * relative_error(reference(vae, pixels, torch.bfloat16), expected)
    for dtype in (torch.bfloat16, torch.float16):
        assert relative_error(fast(vae, dtype)(pixels), expected) < allowed, dtype


@pytest.mark.parametrize("name", ["image", "qwen-image-2.1"])
def test_photos_on_a_cpu_without_onednn(name, monkeypatch):
    monkeypatch.setattr(onednn, "serves", lambda x: False)
    vae, pixels = VAES[name](), pictures(2, 1, 80, 48)
    assert relative_error(fast(vae)(pixels), reference(vae, pixels)) < 1e-4


@pytest.mark.parametrize("tiles_at_once", [1, 7, 10**6])
def test_tiles_cover_pictures_of_any_size(tiles_at_once, monkeypatch):
    monkeypatch.setattr(tiles, "_TILES_AT_ONCE", tiles_at_once)
    monkeypatch.setattr(tiles, "_MIN_TILES", 1)
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(72, 64, 3, 3, generator=generator)
    conv = tiles.PhotoConv(weight, torch.float32)
    for height, width in [(1, 1), (2, 7), (4, 4), (5, 6), (11, 9), (16, 12)]:
        x = torch.randn(2, height, width, 64, generator=generator)
        expected = F.conv2d(x.movedim(-1, 1).double(), weight.flip(2, 3).double(), padding=1)
        assert relative_error(conv(x), expected.movedim(1, -1)) < 1e-5, x.shape


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FULL_SIZE)
def test_at_full_size(device, name):
    vae = FULL_SIZE[name]().to(device)
    shapes = [(1, 1, 64, 64)] if device == "cpu" else [(2, 1, 336, 528)]
    if name in CLIP_VAES and (device, name) != ("cpu", "wan2.2"):  # whose kernels take gigabytes
        shapes.append((1, 17, 16, 32) if device == "cpu" else (1, 17, 240, 416))
    for shape in shapes:
        pixels = pictures(*shape, device)
        expected = reference(vae, pixels)
        assert relative_error(fast(vae)(pixels), expected) < 1e-4
        if device == "cuda":
            allowed = 1.5 * relative_error(reference(vae, pixels, torch.bfloat16), expected)
            assert relative_error(fast(vae, torch.bfloat16)(pixels), expected) < allowed


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 8, 16, 16), "8 frames"), ((1, 5, 24, 16), "sides of 16k")]
)
def test_pixels_that_would_be_dropped_are_refused(shape, message):
    with pytest.raises(ValueError, match=message):
        fast(tiny.wan22_vae())(pictures(*shape))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", VAES)
def test_every_fast_path_passes_its_check(device, name, caplog):
    caplog.set_level(logging.INFO)
    vae = VAES[name]().to(device)
    autoencoder_for(vae).checked_encoder(vae, torch.float32 if device == "cpu" else torch.bfloat16)
    assert "fast path is within" in caplog.text


def test_a_shortcut_that_the_fast_path_lacks_is_left_to_diffusers(caplog):
    vae, pixels = tiny.wan22_vae(dim_mult=[2, 2, 4, 4]), pictures(1, 5, 16, 16)
    found = autoencoder_for(vae).checked_encoder(vae, torch.float32)(pixels)
    assert "whole squares" in caplog.text
    assert relative_error(found, reference(vae, pixels)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("spoilt", ["photos", "clips"])
def test_the_check_passes_nothing_that_is_not_finite(dtype, value, spoilt, monkeypatch):
    vae, tried = tiny.wan21_vae(base_dim=4), []
    autoencoder = autoencoder_for(vae)
    right = autoencoder.reference_encoder(vae, torch.float32)

    def faulty(vae, dtype):
        def encode(pixels):
            kind = "photos" if pixels.shape[1] == 1 else "clips"
            return right(pixels) + (value if kind == spoilt else 0)

        tried.append(encode)
        return encode

    monkeypatch.setattr(autoencoder, "fast_encoder", faulty)
    chosen = autoencoder.checked_encoder(vae, dtype)
    assert tried and chosen not in tried
    assert chosen(pictures(1, 1, 16, 16)).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_check_survives_weights_that_are_not_finite(dtype, caplog):
    vae = tiny.kl_vae()
    vae.encoder.conv_in.bias[0] = math.nan
    autoencoder_for(vae).checked_encoder(vae, dtype)
    assert "Encoding with diffusers' VAE" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("repository", ["stabilityai/sd-vae-ft-mse", "stabilityai/sdxl-vae"])
def test_images_on_real_weights(device, repository):
    vae = real_vae(repository).to(device)
    # Large even areas are where a norm's sums lose the most.
    pixels = pictures(1, 1, 192, 256, device)
    pixels[:, :, :160] = 240
    result, expected = fast(vae)(pixels), reference(vae, pixels)
    assert relative_error(result[:, :4], expected[:, :4]) < 1e-4
    assert relative_error(result[:, 4:], expected[:, 4:]) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
def test_a_job_in_fp16_on_sdxls_vae_which_overflows(device, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    vae, ids = real_vae("stabilityai/sdxl-vae"), write_photos(tmp_path / "photos", 3)
    photos = torch.stack([torch.from_numpy(np.array(picture(n)))[None] for n in range(3)])
    assert not fast(vae, torch.float16)(photos).isfinite().any()

    model = {
        "path": save_pipeline("sdxl", tmp_path / "model"),
        "vae": str(real_model("stabilityai/sdxl-vae")),
        "precision": "fp16",
    }
    assert encode(job_spec(model, tmp_path / "photos", tmp_path / "out"), device) == {"written": 3}
    assert "overflows in fp16" in caplog.text
    assert "fast path is within" in caplog.text
    rows = read_rows(tmp_path / "out")
    for name, expected in zip(ids, reference(vae, photos), strict=True):
        assert relative_error(tensor(rows[name]), expected[:4]) < 1e-4
        assert tensor(rows[name], "vae_latent_std").isfinite().all()


def test_a_photo_that_alone_overflows_in_fp16_is_encoded_in_fp32(tmp_path, caplog):
    """These weights hold on the check's probe, and overflow on white."""
    caplog.set_level(logging.INFO)
    vae = tiny.kl_vae()
    vae.encoder.conv_in.weight[0] = 70_000 / 27
    vae.save_pretrained(tmp_path / "vae")
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (32, 32), "white").save(tmp_path / "photos/white.png")
    (tmp_path / "photos/white.txt").write_text("snow")
    white = torch.full((1, 1, 32, 32, 3), 255, dtype=torch.uint8)
    assert not fast(vae, torch.float16)(white).isfinite().all()

    model = {
        "path": save_pipeline("sdxl", tmp_path / "model"),
        "vae": str(tmp_path / "vae"),
        "precision": "fp16",
    }
    assert encode(job_spec(model, tmp_path / "photos", tmp_path / "out")) == {"written": 1}
    assert "overflows in fp16" not in caplog.text
    found = tensor(read_rows(tmp_path / "out")["white.png"])
    assert relative_error(found, reference(vae, white)[0, :4]) < 1e-4
