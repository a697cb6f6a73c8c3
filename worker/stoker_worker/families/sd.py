"""Stable Diffusion 1 and 2. Caches CLIP's last hidden states, at full length."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from stoker_worker.families.family import Family
from stoker_worker.families.text_encoder import TextEncoder
from stoker_worker.weights import Config, Tensors


class StableDiffusion(Family):
    name = "sd"
    pipeline_prefix = "StableDiffusionPipeline"
    text_classes: ClassVar[tuple[str, ...]] = ("CLIPTextModel",)
    denoiser_class = "UNet2DConditionModel"
    denoiser_folder = "unet"
    pads_text = True
    patch = 1
    scheduler: ClassVar[Config] = {
        "_class_name": "EulerDiscreteScheduler",
        "beta_schedule": "scaled_linear",
        "beta_start": 0.00085,
        "beta_end": 0.012,
        "timestep_spacing": "leading",
        "steps_offset": 1,
    }
    guidance = 7.5
    lora_loader = "StableDiffusionLoraLoaderMixin"

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        return [{"text_embedding": row} for row in encoders[0].padded(captions).last_hidden_state]

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        return denoiser(noisy, timesteps, given["text_embedding"], return_dict=False)[0]

    def input_config(self, channels: int, text: Tensors, chosen: Config) -> Config:
        width = text["text_embedding"].shape[-1]
        return {"in_channels": channels, "out_channels": channels, "cross_attention_dim": width}

    def pipeline_class(self, denoiser_config: Config) -> str:
        return self.pipeline_prefix

    def comfy_lora(self, layer: str, down: torch.Tensor, up: torch.Tensor) -> Tensors:
        key = "lora_unet_" + layer.replace(".", "_")
        alpha = torch.tensor(float(len(down)))
        return {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": alpha}
