"""Real diffusion architectures with seeded random weights, made in seconds and never on disk."""

from unittest import mock

import diffusers
import torch
import transformers

import common  # noqa: F401  (it puts the tests' support on the path)
from random_models import random_denoiser
from stoker_worker.autoencoders.autoencoder import Autoencoder
from stoker_worker.diffusion.denoiser_source import DenoiserSource
from support.encoding import encode, job_spec, picture, write_video
from support.pipelines import tiny_pipeline

# What differs from the tests' tiny pipelines: PixArt-XL, FLUX.1-dev and Wan2.1-1.3B.
ARCHITECTURES = {
    "pixart": {
        "num_layers": 28,
        "num_attention_heads": 16,
        "attention_head_dim": 72,
        "cross_attention_dim": 1152,
        "caption_channels": 512,
        "sample_size": 64,
    },
    "flux": {
        "num_layers": 19,
        "num_single_layers": 38,
        "num_attention_heads": 24,
        "attention_head_dim": 128,
        "axes_dims_rope": [16, 56, 56],
        "joint_attention_dim": 4096,
        "pooled_projection_dim": 768,
    },
    "wan": {
        "num_layers": 30,
        "num_attention_heads": 12,
        "attention_head_dim": 128,
        "ffn_dim": 8960,
        "freq_dim": 256,
        "text_dim": 4096,
    },
}
WORDS = "a quiet harbour at dusk with boats and gulls under a wide red sky near the old stone pier"


def architecture(family, layers=None):
    config = ARCHITECTURES[family]
    return config | {key: layers for key in config if layers and key.endswith("_layers")}


def random_denoisers(device):
    """While this is in effect, a job's denoiser is made in place of being read."""

    def load(source, dtype, hub):
        return random_denoiser(source.model_class, source.config, dtype, torch.device(device))

    return mock.patch.object(DenoiserSource, "load", load)


def save_encoders(family, folder, full_size_vae=False):
    """Saves a pipeline whose encoders give tensors of the real sizes."""
    pipeline = tiny_pipeline(family)
    torch.manual_seed(0)
    thin = {"vocab_size": 128, "d_model": 4096, "d_ff": 64, "num_layers": 1}
    if family == "pixart":  # the size of t5-small
        pipeline.text_encoder = transformers.T5EncoderModel(transformers.T5Config(vocab_size=128))
    elif family == "wan":
        pipeline.text_encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(**thin))
    else:
        sizes = {"hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": 1}
        clip = transformers.CLIPTextConfig(**pipeline.text_encoder.config.to_dict() | sizes)
        pipeline.text_encoder = transformers.CLIPTextModel(clip)
        pipeline.text_encoder_2 = transformers.T5EncoderModel(transformers.T5Config(**thin))
    if full_size_vae:
        sizes = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2}
        config = pipeline.vae.config
        pipeline.vae = diffusers.AutoencoderKL.from_config(config, norm_num_groups=32, **sizes)
    pipeline.save_pretrained(folder / "model")


def encode_dataset(family, folder, count, size, device):
    """`size` is frames, height and width. Returns a TrainJob's spec, to be completed."""
    frames, height, width = size
    (folder / "source").mkdir()
    for number in range(count):
        stem = folder / "source" / str(number)
        stem.with_suffix(".txt").write_text(WORDS[: 30 + 13 * number % 60])
        if family == "wan":
            options = {"seed": number, "size": (width, height), "preset": "ultrafast"}
            write_video(stem.with_suffix(".mp4"), frames, **options)
        else:
            picture(number, width, height).save(stem.with_suffix(".jpg"), quality=95)
    fields = {"size": {"width": width, "height": height}, "video": {"frames": frames}}
    # Encoding is not what is measured here, so it need not wait for the fast path's kernels.
    with mock.patch.object(Autoencoder, "checked_encoder", Autoencoder.reference_encoder):
        encode(
            job_spec(str(folder / "model"), folder / "source", folder / "data", **fields), device
        )
    return {
        "diffusion": {
            "model": str(folder / "model"),
            "datasets": [{"path": str(folder / "data")}],
            "lora": {"rank": 16},
        },
        "output": {"path": str(folder / "run")},
    }
