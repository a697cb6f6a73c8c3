"""PixArt, with any AutoencoderKL and T5 encoder. Caches T5's states at the caption's length."""

from collections.abc import Sequence
from typing import Any

import torch

from stoker_worker.families.common.family import Family, Shapes
from stoker_worker.families.common.text_encoder import TextEncoder, TextSlot
from stoker_worker.weights import Config, Tensors

_ALPHA, _SIGMA = "PixArtAlphaPipeline", "PixArtSigmaPipeline"


class PixArt(Family):
    name = "pixart"
    pipelines = (_SIGMA, _ALPHA, "PixArtSigmaPAGPipeline")
    text_slots = (TextSlot("T5EncoderModel"),)
    denoiser_class = "PixArtTransformer2DModel"
    text_width = "caption_channels"
    published = {
        "sigma": {"caption_channels": 4096, "use_additional_conditions": False},
        "alpha": {"caption_channels": 4096},
    }
    scheduler = {"_class_name": "DPMSolverMultistepScheduler"}
    guidance = 4.5
    blocks = ("BasicTransformerBlock",)
    lora_loader = "FluxLoraLoaderMixin"  # it has none, and this one reads plain and peft keys
    is_known_by_shapes = False  # models for other resolutions have the same
    former_classes = ("Transformer2DModel",)
    unused_tensors = r"caption_projection\.y_embedding"

    def __init__(self, index: Config, vae_config: Config) -> None:
        super().__init__(index, vae_config)
        self.max_tokens = 120 if index.get("_class_name") == _ALPHA else 300

    def text_shapes(self, configs: Sequence[Config], tokens: int) -> Shapes:
        return {"text_embedding": (tokens, configs[0]["d_model"])}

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
            encoder_attention_mask=given.get("text_mask"),
            timestep=timesteps,
            added_cond_kwargs={"resolution": size, "aspect_ratio": size[:, :1] / size[:, 1:]},
            return_dict=False,
        )[0]
        return output[:, : noisy.shape[1]]  # the rest is a learned variance, which no sampler uses

    def input_config(self, channels: int, text: Shapes, chosen: Config) -> Config:
        width = chosen.get("num_attention_heads", 16) * chosen.get("attention_head_dim", 72)
        return {
            # The sizes' embeddings take a third of the width each. None leaves it to sample_size.
            "use_additional_conditions": False if width % 3 else None,
            "cross_attention_dim": width,
            "in_channels": channels,
            "out_channels": channels,
            "caption_channels": text["text_embedding"][-1],
        }

    def pipeline_entries(self, denoiser_config: Config, conditioning: str) -> Config:
        takes_sizes = denoiser_config.get("use_additional_conditions")
        if takes_sizes is None:
            takes_sizes = denoiser_config["sample_size"] == 128
        return {"_class_name": _ALPHA if takes_sizes else _SIGMA}
