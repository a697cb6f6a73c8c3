"""SDXL. Caches both CLIPs' penultimate hidden states side by side, and the second's projection."""

from collections.abc import Sequence
from typing import Any

import torch

from stoker_worker.families.sd import StableDiffusion
from stoker_worker.families.text_encoder import TextEncoder
from stoker_worker.weights import Config, Tensors


class StableDiffusionXL(StableDiffusion):
    name = "sdxl"
    pipeline_prefix = "StableDiffusionXLPipeline"
    text_classes = ("CLIPTextModel", "CLIPTextModelWithProjection")
    text_tensors = ("text_embedding", "pooled_embedding")
    guidance = 5.0
    lora_loader = "StableDiffusionXLLoraLoaderMixin"

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        small, large = (each.padded(captions, output_hidden_states=True) for each in encoders)
        states = torch.cat([small.hidden_states[-2], large.hidden_states[-2]], dim=-1)
        return [
            {"text_embedding": row, "pooled_embedding": pooled}
            for row, pooled in zip(states, large.text_embeds, strict=True)
        ]

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        added = {"text_embeds": given["pooled_embedding"], "time_ids": given["sizes"]}
        return denoiser(
            noisy, timesteps, given["text_embedding"], added_cond_kwargs=added, return_dict=False
        )[0]

    def input_config(self, channels: int, text: Tensors, chosen: Config) -> Config:
        size_width = chosen.get("addition_time_embed_dim") or 256  # of each of the six `sizes`
        return {
            **super().input_config(channels, text, chosen),
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": size_width,
            "projection_class_embeddings_input_dim": 6 * size_width + len(text["pooled_embedding"]),
        }

    def unconditional(self, empty_caption: Tensors, pipeline_config: Config) -> Tensors:
        if not pipeline_config.get("force_zeros_for_empty_prompt", True):
            return empty_caption
        return {name: torch.zeros_like(tensor) for name, tensor in empty_caption.items()}
