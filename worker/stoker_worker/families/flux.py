"""FLUX.1. Caches T5's states at full length, since Flux has no mask, and CLIP's pooled output."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from stoker_worker.families.family import Family
from stoker_worker.families.text_encoder import TextEncoder
from stoker_worker.weights import Config, Tensors


class Flux(Family):
    name = "flux"
    pipeline_prefix = "FluxPipeline"
    text_classes = ("CLIPTextModel", "T5EncoderModel")
    denoiser_class = "FluxTransformer2DModel"
    text_tensors = ("text_embedding", "pooled_embedding")
    pads_text = True
    scheduler: ClassVar[Config] = {
        "_class_name": "FlowMatchEulerDiscreteScheduler",
        "shift": 3.0,
        "use_dynamic_shifting": True,
    }
    guidance = 3.5
    linear_sigmas = True
    lora_loader = "FluxLoraLoaderMixin"
    lora_targets = (
        *Family.lora_targets,
        *("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"),
        *("ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2"),
    )

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        clip, t5 = (encoder.padded(captions) for encoder in encoders)
        return [
            {"text_embedding": row, "pooled_embedding": pooled}
            for row, pooled in zip(t5.last_hidden_state, clip.pooler_output, strict=True)
        ]

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        patches = F.pixel_unshuffle(noisy, self.patch)
        grid = patches.shape[2:]
        axes = [torch.arange(size, device=noisy.device) for size in (1, *grid)]
        text = given["text_embedding"]
        output = denoiser(
            hidden_states=patches.flatten(2).mT,
            encoder_hidden_states=text,
            pooled_projections=given["pooled_embedding"],
            timestep=timesteps / 1000,
            guidance=given["guidance"] if self.embeds_guidance(denoiser.config) else None,
            img_ids=torch.cartesian_prod(*axes).float(),
            txt_ids=torch.zeros(text.shape[1], 3, device=noisy.device),
            return_dict=False,
        )[0]
        return F.pixel_shuffle(output.mT.unflatten(2, grid), self.patch)

    def input_config(self, channels: int, text: Tensors, chosen: Config) -> Config:
        return {
            "in_channels": channels * self.patch**2,
            "joint_attention_dim": text["text_embedding"].shape[-1],
            "pooled_projection_dim": len(text["pooled_embedding"]),
        }

    def pipeline_class(self, denoiser_config: Config) -> str:
        return self.pipeline_prefix

    def embeds_guidance(self, denoiser_config: Config) -> bool:
        return bool(denoiser_config["guidance_embeds"])

    def default_guidance(self, denoiser_config: Config) -> float:
        return self.guidance if self.embeds_guidance(denoiser_config) else 1.0  # schnell uses none
