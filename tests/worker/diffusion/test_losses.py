"""A job's first loss, beside one computed from raw pixels and captions with diffusers' parts."""

import math

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from diffusers.training_utils import compute_snr
from PIL import Image

from stoker_worker.train.batches import keyed_seed
from support.diffusion import CAPTIONS, FRAMES, HEIGHT, WIDTH, losses, train
from support.encoding import encode, job_spec, write_video
from support.pipelines import KINDS, save_wan_originals, tiny_pipeline


class Draws:
    """All that the reference takes from Stoker: a sample's random numbers."""

    def __init__(self, number):
        self.generator = torch.Generator().manual_seed(keyed_seed(0, "noise", 0, number))
        self.quantile = torch.rand(2, dtype=torch.float64, generator=self.generator)[0]

    def noise(self, like):
        return torch.randn(like.shape, generator=self.generator)

    def sigma(self, shift):
        sigma = float(torch.special.ndtri(self.quantile).sigmoid())
        return shift * sigma / (1 + (shift - 1) * sigma)


def image_latent(pipeline, photo, draws):
    posterior = pipeline.vae.encode(pipeline.image_processor.preprocess(photo)).latent_dist
    noise, config = draws.noise(posterior.mean), pipeline.vae.config
    latent = posterior.sample(draws.generator) - (config.shift_factor or 0)
    return latent * config.scaling_factor, noise


def ddpm_loss(kind, pipeline, photo, caption, draws, gamma=None, **scheduler):
    scheduler = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config, **scheduler)
    latent, noise = image_latent(pipeline, photo, draws)
    timestep = (draws.quantile * 1000).long()[None]
    noisy = scheduler.add_noise(latent, noise, timestep)
    if kind == "sd":
        output = pipeline.unet(noisy, timestep, pipeline.encode_prompt(caption, "cpu", 1, False)[0])
    elif kind == "sdxl":
        text, no_text, pooled, no_pooled = pipeline.encode_prompt(caption)
        size = (HEIGHT, WIDTH)
        time_ids = pipeline._get_add_time_ids(size, (0, 0), size, torch.float32, pooled.shape[1])
        added = {"text_embeds": pooled if caption else no_pooled, "time_ids": time_ids}
        output = pipeline.unet(
            noisy, timestep, text if caption else no_text, added_cond_kwargs=added
        )
    else:
        text, mask, *_ = pipeline.encode_prompt(caption, False)
        added = {"resolution": None, "aspect_ratio": None}
        output = pipeline.transformer(noisy, text, timestep, added, encoder_attention_mask=mask)
    predicts_v = scheduler.config.prediction_type == "v_prediction"
    target = scheduler.get_velocity(latent, noise, timestep) if predicts_v else noise
    snr = compute_snr(scheduler, timestep)[0]
    weight = min(snr, gamma) / (snr + predicts_v) if gamma else 1
    return weight * F.mse_loss(output.sample[:, :4], target)


def flux_loss(pipeline, photo, caption, draws):
    latent, noise = (
        pipeline._pack_latents(each, *each.shape) for each in image_latent(pipeline, photo, draws)
    )
    sigma = draws.sigma(math.exp(calculate_shift(latent.shape[1])))
    text, pooled, text_ids = pipeline.encode_prompt(caption)
    ids = pipeline._prepare_latent_image_ids(1, HEIGHT // 16, WIDTH // 16, "cpu", torch.float32)
    noisy = (1 - sigma) * latent + sigma * noise
    output = pipeline.transformer(
        noisy, text, pooled, torch.tensor([sigma]), ids, text_ids, guidance=torch.ones(1)
    )
    return F.mse_loss(output.sample, noise - latent)


def wan_latent(pipeline, frames):
    clip = pipeline.video_processor.preprocess_video([Image.fromarray(each) for each in frames])
    config = pipeline.vae.config
    mean, std = torch.tensor([config.latents_mean, config.latents_std]).view(2, -1, 1, 1, 1)
    return clip, (pipeline.vae.encode(clip).latent_dist.mode() - mean) / std


def wan_loss(kind, pipeline, frames, caption, draws, pair=None):
    clip, latent = wan_latent(pipeline, frames)
    noise, sigma, features = draws.noise(latent), draws.sigma(3.0), None
    noisy = [(1 - sigma) * latent + sigma * noise]
    if pair is not None:
        noisy += [torch.ones_like(latent[:, :4]), wan_latent(pipeline, pair)[1]]
        features = torch.zeros(1, 257, 16)
    elif kind != "wan":
        last = clip[:, :, -1] if kind == "wan-flf" else None
        size = (1, 16, HEIGHT, WIDTH, FRAMES)
        noisy.append(pipeline.prepare_latents(clip[:, :, 0], *size, last_image=last)[1])
        given = frames[[0, -1] if kind == "wan-flf" else [0]]
        features = pipeline.encode_image([Image.fromarray(each) for each in given])
    text, _ = pipeline.encode_prompt(caption, None, False, max_sequence_length=512)
    output = pipeline.transformer(torch.cat(noisy, 1), torch.tensor([sigma * 1000]), text, features)
    return F.mse_loss(output.sample, noise - latent)


@torch.no_grad()
def reference_loss(data, captions=CAPTIONS, **options):
    pipeline, total = tiny_pipeline(data.kind), 0
    for number, sample in enumerate(zip(data.pixels, captions, strict=True)):
        if data.kind == "flux":
            total += flux_loss(pipeline, *sample, Draws(number))
        else:
            loss = wan_loss if data.kind.startswith("wan") else ddpm_loss
            total += loss(data.kind, pipeline, *sample, Draws(number), **options)
    return pytest.approx(float(total) / len(captions), rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_each_familys_loss(kind, encoded, tmp_path):
    data = encoded(kind)
    assert losses(train(data.spec(tmp_path, lora={"rank": 2}))) == [reference_loss(data)]


@pytest.mark.parametrize(
    "scheduler",
    [{}, {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}],
    ids=["epsilon", "v"],
)
def test_min_snr_and_the_schedulers_objective(scheduler, encoded, tmp_path):
    data = encoded("sdxl")
    spec = data.spec(tmp_path, lora={}, minSnrGamma=0.5, scheduler=scheduler)
    assert losses(train(spec)) == [reference_loss(data, gamma=0.5, **scheduler)]


@pytest.mark.parametrize("kind", ["sdxl", "pixart"])
def test_a_dropped_caption_is_what_guidance_steers_from(kind, encoded, tmp_path):
    data = encoded(kind)
    spec = data.spec(tmp_path, lora={}, captionDropout=1)
    assert losses(train(spec)) == [reference_loss(data, [""] * len(CAPTIONS))]


def test_paired_streams_from_original_files(encoded, tmp_path):
    data, pipeline = encoded("wan-i2v"), tiny_pipeline("wan-i2v")
    size = (WIDTH, HEIGHT)
    real = write_video(tmp_path / "clips/real.mp4", FRAMES, seed=1, size=size)
    bad = write_video(tmp_path / "clips/bad.mp4", FRAMES, seed=2, size=size)
    (tmp_path / "clips/pairs.csv").write_text("id,real,bad,text\n1,real.mp4,bad.mp4,a pier\n")
    source = {
        "path": tmp_path / "clips",
        "metadata": "pairs.csv",
        "id": "{id}",
        "streams": {"gt": "{real}", "corrupted": "{bad}"},
        "caption": {"column": "text"},
    }
    originals = save_wan_originals(pipeline, tmp_path / "originals")
    sizes = {"size": {"width": WIDTH, "height": HEIGHT}, "video": {"frames": FRAMES}}
    encode(job_spec(originals, source, tmp_path / "pairs", **sizes))
    dataset = {"path": str(tmp_path / "pairs"), "stream": "gt", "conditionStream": "corrupted"}
    prompt = {"text": "a pier", "image": str(tmp_path / "clips/bad.mp4"), "steps": 1}

    history = train(
        data.spec(tmp_path / "run", evaluation={"prompts": [prompt]}, datasets=[dataset])
    )

    with torch.no_grad():
        expected = wan_loss("wan-i2v", pipeline, real, "a pier", Draws(0), pair=bad)
    assert losses(history) == [pytest.approx(float(expected), rel=1e-5)]
    assert len(list(tmp_path.glob("run/samples/*/00-a-pier.mp4"))) == 1
    exported = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "run/model")
    assert type(exported) is type(pipeline) and exported.image_encoder is not None
