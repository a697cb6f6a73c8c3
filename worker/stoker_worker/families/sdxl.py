"""SDXL. Caches both CLIPs' penultimate hidden states side by side, and the second's projection."""

from collections.abc import Sequence
from typing import Any

import torch

from stoker_worker.families.common.family import Shapes
from stoker_worker.families.common.text_encoder import TextEncoder, TextSlot
from stoker_worker.families.sd import StableDiffusion
from stoker_worker.weights import Config, Tensors


class StableDiffusionXL(StableDiffusion):
    name = "sdxl"
    pipelines = ("StableDiffusionXLPipeline",)
    vae_settings = {"scaling_factor": 0.13025}
    text_slots = (
        TextSlot("CLIPTextModel", depth=-1),
        TextSlot("CLIPTextModelWithProjection", "text_encoder_2", "tokenizer_2"),
    )
    published = {
        "base": {
            "sample_size": 128,
            "block_out_channels": (320, 640, 1280),
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            "transformer_layers_per_block": (1, 2, 10),
            "attention_head_dim": (5, 10, 20),
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        }
    }
    bucket = (1024, 64)
    guidance = 5.0
    lora_loader = "StableDiffusionXLLoraLoaderMixin"

    def text_shapes(self, configs: Sequence[Config], tokens: int) -> Shapes:
        width = sum(config["hidden_size"] for config in configs)
        pooled = configs[1].get("projection_dim", 512)
        return {"text_embedding": (tokens, width), "pooled_embedding": (pooled,)}

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        small, large = (each.padded(captions, output_hidden_states=True) for each in encoders)
        states = torch.cat([small.last_hidden_state, large.hidden_states[-2]], dim=-1)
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

    def input_config(self, channels: int, text: Shapes, chosen: Config) -> Config:
        size_width = chosen.get("addition_time_embed_dim") or 256  # of each of the six `sizes`
        return {
            **super().input_config(channels, text, chosen),
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": size_width,
            "projection_class_embeddings_input_dim": 6 * size_width + text["pooled_embedding"][0],
        }

    def unconditional(self, empty_caption: Tensors) -> Tensors:
        if not self.index.get("force_zeros_for_empty_prompt", True):
            return empty_caption
        return {name: torch.zeros_like(tensor) for name, tensor in empty_caption.items()}
