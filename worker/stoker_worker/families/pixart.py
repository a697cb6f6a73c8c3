"""PixArt, with any AutoencoderKL and T5 encoder. Caches T5's states at the caption's length."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from stoker_worker.families.family import Family
from stoker_worker.families.text_encoder import TextEncoder
from stoker_worker.weights import Config, Tensors

ALPHA_PIPELINE = "PixArtAlphaPipeline"
ALPHA_MAX_TOKENS = 120


class PixArt(Family):
    name = "pixart"
    pipeline_prefix = "PixArt"
    text_classes = ("T5EncoderModel",)
    denoiser_class = "PixArtTransformer2DModel"
    max_tokens = 300
    scheduler: ClassVar[Config] = {"_class_name": "DPMSolverMultistepScheduler"}
    guidance = 4.5
    lora_loader = "FluxLoraLoaderMixin"  # it has none, and this one reads plain and peft keys

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        lowered = [caption.lower().strip() for caption in captions]
        return [{"text_embedding": row} for row in encoders[0].at_true_length(lowered)]

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        size = given["sizes"][:, 4:]
        output = denoiser(
            noisy,
            encoder_hidden_states=given["text_embedding"],
            encoder_attention_mask=given["text_mask"],
            timestep=timesteps,
            added_cond_kwargs={"resolution": size, "aspect_ratio": size[:, :1] / size[:, 1:]},
            return_dict=False,
        )[0]
        return output[:, : noisy.shape[1]]  # the rest is a learned variance, which no sampler uses

    def input_config(self, channels: int, text: Tensors, chosen: Config) -> Config:
        width = chosen.get("num_attention_heads", 16) * chosen.get("attention_head_dim", 72)
        return {
            # The sizes' embeddings take a third of the width each. None leaves it to sample_size.
            "use_additional_conditions": False if width % 3 else None,
            "cross_attention_dim": width,
            "in_channels": channels,
            "out_channels": channels,
            "caption_channels": text["text_embedding"].shape[-1],
        }

    def pipeline_class(self, denoiser_config: Config) -> str:
        takes_sizes = denoiser_config.get("use_additional_conditions")
        if takes_sizes is None:
            takes_sizes = denoiser_config["sample_size"] == 128
        return ALPHA_PIPELINE if takes_sizes else "PixArtSigmaPipeline"
