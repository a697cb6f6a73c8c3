"""The tensors that are cached for pixels, beside those that a diffusers pipeline computes."""

import pytest
import torch
from PIL import Image

from stoker_api.encoder import EncoderSpec
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.weights.hub import Hub
from support.checks import relative_error
from support.pipelines import pictures, save_pipeline, tiny_pipeline


def encoder_of(kind, folder, device="cpu", **fields):
    spec = EncoderSpec(path=save_pipeline(kind, folder), **fields)
    return Encoder(spec, Hub(), torch.device(device))


@pytest.mark.parametrize("family", ["sd", "flux"])
@torch.no_grad()
def test_image_latents_match_the_pipeline(family, tmp_path):
    encoder, pipeline = encoder_of(family, tmp_path), tiny_pipeline(family)
    pixels = pictures(2, 1, 32, 48)

    found = encoder.encode_pixels(pixels)

    photos = [Image.fromarray(each[0].numpy()) for each in pixels]
    posterior = pipeline.vae.encode(pipeline.image_processor.preprocess(photos)).latent_dist
    assert relative_error(found["vae_latent"], posterior.mean) < 1e-4
    assert relative_error(found["vae_latent_std"], posterior.std) < 1e-4
    assert {k: v.shape[1:] for k, v in found.items()} == encoder.pixel_shapes(1, 32, 48)
    config = pipeline.vae.config
    scaled = (posterior.mean[0] - (config.shift_factor or 0)) * config.scaling_factor
    assert relative_error(encoder.normalisation.apply(found["vae_latent"][0]), scaled) < 1e-4
    decoded = pipeline.image_processor.postprocess(pipeline.vae.decode(posterior.mean).sample, "np")
    assert abs(encoder.decode(found["vae_latent"][0])[0].numpy() - decoded[0] * 255).max() < 0.6


@pytest.mark.parametrize(
    ("kind", "conditioning"), [("wan-i2v", "firstFrame"), ("wan-flf", "firstAndLastFrame")]
)
@torch.no_grad()
def test_wan_conditioning_matches_the_pipeline(kind, conditioning, tmp_path):
    encoder, pipeline = encoder_of(kind, tmp_path), tiny_pipeline(kind)
    pixels = pictures(1, 9, 32, 48)

    found = {name: batch[0] for name, batch in encoder.encode_pixels(pixels).items()}

    assert encoder.components.conditioning == conditioning
    assert {k: v.shape for k, v in found.items()} == encoder.pixel_shapes(9, 32, 48)
    frames = [Image.fromarray(frame.numpy()) for frame in pixels[0]]
    clip = pipeline.video_processor.preprocess_video(frames)
    assert relative_error(found["vae_latent"], pipeline.vae.encode(clip).latent_dist.mean[0]) < 1e-4
    last = clip[:, :, -1] if kind == "wan-flf" else None
    _, condition = pipeline.prepare_latents(clip[:, :, 0], 1, 16, 32, 48, 9, last_image=last)
    assert relative_error(found["first_frame_latent"], condition[0, 4:]) < 1e-4
    assert torch.equal(
        encoder.family.condition(found["first_frame_latent"], conditioning)[:4], condition[0, :4]
    )
    given = [frames[0], frames[-1]] if kind == "wan-flf" else frames[0]
    assert relative_error(found["clip_feature"], pipeline.encode_image(given).flatten(0, 1)) < 1e-5
    assert encoder.decode(found["vae_latent"]).shape == (9, 32, 48, 3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["wan-flf", "flux"])
def test_half_precision_is_close_and_fp32_on_request_is_exact(kind, device, tmp_path):
    exact = encoder_of(kind, tmp_path, precision="fp32")
    half = encoder_of(kind, tmp_path, device, precision="bf16")
    pixels = pictures(1, 5 if exact.geometry.video else 1, 32, 32)

    def encode(encoder, **options):
        text = encoder.encode_captions(["a pier"], **options)[0]
        return encoder.encode_pixels(pixels, **options) | text

    expected, rounded, again = encode(exact), encode(half), encode(half, fp32=True)
    for name, tensor in expected.items():
        made = torch.bfloat16 if name.endswith("embedding") else torch.float32
        assert (rounded[name].dtype, rounded[name].device.type) == (made, device)
        assert 1e-4 < relative_error(rounded[name], tensor) < 0.1
        assert relative_error(again[name], tensor) < 1e-4
