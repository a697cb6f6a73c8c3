"""Stable Diffusion 1 and 2. Caches CLIP's last hidden states, at full length."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from stoker_worker.families.common.family import Family, Shapes
from stoker_worker.families.common.text_encoder import TextEncoder, TextSlot
from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.lora import LoraLayers, lora_tensors


class StableDiffusion(Family):
    name = "sd"
    pipelines: ClassVar[tuple[str, ...]] = ("StableDiffusionPipeline",)
    text_slots: tuple[TextSlot, ...] = (TextSlot("CLIPTextModel"),)
    denoiser_class = "UNet2DConditionModel"
    denoiser_folder = "unet"
    text_width = "cross_attention_dim"
    published = {
        "1": {"sample_size": 64, "cross_attention_dim": 768},
        "2": {
            "sample_size": 96,
            "cross_attention_dim": 1024,
            "attention_head_dim": (5, 10, 20, 20),
            "use_linear_projection": True,
            "upcast_attention": True,
        },
    }
    bucket = (512, 64)
    pads_text = True
    patch = 1
    scheduler = {
        "_class_name": "EulerDiscreteScheduler",
        "beta_schedule": "scaled_linear",
        "beta_start": 0.00085,
        "beta_end": 0.012,
        "timestep_spacing": "leading",
        "steps_offset": 1,
    }
    guidance = 7.5
    blocks = ("BasicTransformerBlock",)
    compiles = False  # a U-Net's blocks all differ in width
    lora_loader = "StableDiffusionLoraLoaderMixin"

    def text_shapes(self, configs: Sequence[Config], tokens: int) -> Shapes:
        return {"text_embedding": (tokens, configs[0]["hidden_size"])}

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        return [{"text_embedding": row} for row in encoders[0].padded(captions).last_hidden_state]

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        return denoiser(noisy, timesteps, given["text_embedding"], return_dict=False)[0]

    def input_config(self, channels: int, text: Shapes, chosen: Config) -> Config:
        width = text["text_embedding"][-1]
        return {"in_channels": channels, "out_channels": channels, "cross_attention_dim": width}

    def comfy_lora(self, layers: LoraLayers) -> Tensors:
        tensors: Tensors = {}
        for layer, matrices in layers.items():
            key = "lora_unet_" + layer.replace(".", "_")
            if not isinstance(matrices, tuple):
                tensors |= lora_tensors("", {key: matrices})
                continue
            down, up = matrices
            tensors[f"{key}.lora_down.weight"], tensors[f"{key}.lora_up.weight"] = down, up
            tensors[f"{key}.alpha"] = torch.tensor(float(len(down)))
        return tensors
