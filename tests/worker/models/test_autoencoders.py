"""Each VAE class against diffusers, and against the code of its stock pipeline."""

from functools import cache, partial
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image

from stoker_worker.autoencoders import autoencoder_of
from stoker_worker.autoencoders.latents import Geometry
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.network import Network
from support import autoencoders as tiny
from support.checks import relative_error
from support.encoding import picture

HEIGHT, WIDTH = 64, 96


def flux1_latent(vae, x):
    return diffusers.FluxKontextPipeline._encode_vae_image(SimpleNamespace(vae=vae), x, None)


def flux2_latent(vae, x):
    stock = diffusers.Flux2Pipeline
    pipeline = SimpleNamespace(vae=vae, _patchify_latents=stock._patchify_latents)
    return stock._unpatchify_latents(stock._encode_vae_image(pipeline, x, None))


def qwen_latent(stock, vae, x):
    pipeline = SimpleNamespace(vae=vae, latent_channels=vae.config.z_dim)
    return getattr(diffusers, stock)._encode_vae_image(pipeline, x, None)


def wan_latent(vae, x):
    """The pipeline encodes a first frame alone."""
    pipeline = diffusers.WanImageToVideoPipeline(None, None, vae, None, expand_timesteps=True)
    return pipeline.prepare_latents(x[:, :, 0], 1, vae.config.z_dim, HEIGHT, WIDTH, 1)[1]


def ltx2_latent(vae, x):
    statistics = vae.latents_mean, vae.latents_std, vae.config.scaling_factor
    return diffusers.LTX2Pipeline._normalize_latents(vae.encode(x).latent_dist.mode(), *statistics)


# The VAE; its published channels and compression in space and time; what its denoiser sees.
CASES = {
    "flux1": (
        partial(tiny.kl_vae, latent_channels=16, shift_factor=0.1159, scaling_factor=0.3611),
        (16, 8, 1),
        flux1_latent,
    ),
    "flux2": (tiny.flux2_vae, (32, 8, 1), flux2_latent),
    "qwen-image": (tiny.qwen_image_vae, (16, 8, 1), partial(qwen_latent, "QwenImageEditPipeline")),
    "qwen-image-2.1": (
        tiny.qwen_image21_vae,
        (64, 16, 1),
        partial(qwen_latent, "QwenImage21Pipeline"),
    ),
    "wan2.1": (tiny.wan21_vae, (16, 8, 4), wan_latent),
    "wan2.2": (tiny.wan22_vae, (48, 16, 4), wan_latent),
    "ltx2": (tiny.ltx2_vae, (128, 32, 8), ltx2_latent),
    "ltx2, other options": (
        partial(
            tiny.ltx2_vae,
            scaling_factor=0.7,
            timestep_conditioning=True,
            spatio_temporal_scaling=True,
            spatial_compression_ratio=None,
            temporal_compression_ratio=None,
        ),
        (128, 32, 8),
        ltx2_latent,
    ),
}
every_class = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """A case's Autoencoder and its loaded model, from a folder as diffusers saves it."""

    @cache
    def open_case(name):
        folder, built = tmp_path_factory.mktemp("vae"), CASES[name][0]()
        built.save_pretrained(folder)
        network = Network(type(built).__name__, Hub().locate(str(folder)))
        return autoencoder_of(network), network.load(torch.float32, torch.device("cpu"))

    return open_case


def clip(frames):
    """uint8 [T, H, W, 3]"""
    return torch.from_numpy(np.stack([picture(seed, WIDTH, HEIGHT) for seed in range(frames)]))


def stock_input(vae, pixels):
    """As a pipeline prepares its pictures."""
    mode = "RGBA" if isinstance(vae, diffusers.AutoencoderKLQwenImage21) else "RGB"
    frames = [Image.fromarray(frame.numpy()).convert(mode) for frame in pixels]
    x = VaeImageProcessor().preprocess(frames)
    is_flat = isinstance(vae, diffusers.AutoencoderKL | diffusers.AutoencoderKLFlux2)
    return x if is_flat else x.transpose(0, 1)[None]


@every_class
def test_geometry_and_reference_encoder(name, opened):
    autoencoder, vae = opened(name)
    factors = (autoencoder.channels, autoencoder.spatial, autoencoder.temporal)
    assert factors == CASES[name][1]

    frames = 1 if autoencoder.temporal == 1 else 1 + autoencoder.temporal
    pixels = clip(frames)
    posterior = vae.encode(stock_input(vae, pixels)).latent_dist
    geometry = Geometry(autoencoder.has_time_axis, *factors, multiple_of=autoencoder.spatial)
    assert geometry.latent_shape(frames, HEIGHT, WIDTH) == posterior.mean.shape[1:]
    assert geometry.pixel_shape(posterior.mean.shape[1:]) == (frames, HEIGHT, WIDTH)

    expected = posterior.mean if autoencoder.has_time_axis else posterior.parameters
    found = autoencoder.reference_encoder(vae, torch.float32)(pixels[None])
    assert relative_error(found, expected) < 1e-5


@every_class
def test_normalisation_is_the_stock_pipelines(name, opened):
    autoencoder, vae = opened(name)
    x = stock_input(vae, clip(1))
    raw, expected = vae.encode(x).latent_dist.mean[0], CASES[name][2](vae, x)[0]
    assert relative_error(raw, expected) > 0.1  # or any statistics would do

    normalisation = autoencoder.normalisation()
    assert relative_error(normalisation.apply(raw), expected) < 1e-5
    assert relative_error(normalisation.undo(expected), raw) < 1e-5


@every_class
def test_decoding_gives_the_stock_pipelines_frames(name, opened):
    autoencoder, vae = opened(name)
    frames = 1 if autoencoder.temporal == 1 else 1 + autoencoder.temporal
    latents = vae.encode(stock_input(vae, clip(frames))).latent_dist.mean
    level = [torch.tensor([0.0])] if vae.config.get("timestep_conditioning") else []
    decoded = vae.decode(latents, *level).sample
    shown = VaeImageProcessor().postprocess(
        decoded[0].transpose(0, 1) if decoded.ndim == 5 else decoded
    )
    white = Image.new("RGBA", (WIDTH, HEIGHT), "white")
    expected = np.stack([Image.alpha_composite(white, each.convert("RGBA")) for each in shown])

    # A dataset holds a photo's latent without a time axis.
    found = autoencoder.decode(vae, latents[0].squeeze(1))
    assert (found.dtype, found.shape) == (torch.uint8, (frames, HEIGHT, WIDTH, 3))
    assert np.abs(found.numpy().astype(int) - expected[..., :3]).max() <= 1
