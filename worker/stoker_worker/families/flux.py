"""FLUX.1 and Kontext, whose reference's tokens follow the target's.

Caches T5's states at full length, since Flux has no mask, and CLIP's pooled output.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from stoker_worker.families.common.dense_gradient import densify_gradient
from stoker_worker.families.common.family import Family, Shapes
from stoker_worker.families.common.text_encoder import TextEncoder, TextSlot
from stoker_worker.families.common.tokens import grid_of, pack, references_in, unpack
from stoker_worker.weights import Config, Tensors


class Flux(Family):
    name = "flux"
    pipelines: ClassVar[tuple[str, ...]] = ("FluxPipeline",)
    vae_settings = {"scaling_factor": 0.3611, "shift_factor": 0.1159}
    text_slots = (
        TextSlot("CLIPTextModel"),
        TextSlot("T5EncoderModel", "text_encoder_2", "tokenizer_2"),
    )
    denoiser_class = "FluxTransformer2DModel"
    published = {"dev": {"guidance_embeds": True}, "schnell": {}}
    pads_text = True
    scheduler = {
        "_class_name": "FlowMatchEulerDiscreteScheduler",
        "shift": 3.0,
        "use_dynamic_shifting": True,
    }
    guidance = 3.5
    linear_sigmas = True
    blocks = ("FluxTransformerBlock", "FluxSingleTransformerBlock")
    lora_loader = "FluxLoraLoaderMixin"
    lora_targets = (
        *Family.lora_targets,
        *("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"),
        *("ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2"),
    )

    def text_shapes(self, configs: Sequence[Config], tokens: int) -> Shapes:
        clip, t5 = configs
        return {
            "text_embedding": (tokens, t5["d_model"]),
            "pooled_embedding": (clip["hidden_size"],),
        }

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        clip, t5 = (encoder.padded(captions) for encoder in encoders)
        return [
            {"text_embedding": row, "pooled_embedding": pooled}
            for row, pooled in zip(t5.last_hidden_state, clip.pooler_output, strict=True)
        ]

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        latents = [noisy, *references_in(given)]
        places = [self._places(number, each) for number, each in enumerate(latents)]
        text = given["text_embedding"]
        output = denoiser(
            hidden_states=torch.cat([pack(each, self.patch) for each in latents], dim=1),
            encoder_hidden_states=text,
            pooled_projections=given["pooled_embedding"],
            timestep=timesteps / 1000,
            guidance=given["guidance"] if self.embeds_guidance(denoiser.config) else None,
            img_ids=torch.cat(places),
            txt_ids=torch.zeros(text.shape[1], 3, device=noisy.device),
            return_dict=False,
        )[0]
        return unpack(output, noisy, self.patch)

    def input_config(self, channels: int, text: Shapes, chosen: Config) -> Config:
        return {
            "in_channels": channels * self.patch**2,
            "joint_attention_dim": text["text_embedding"][-1],
            "pooled_projection_dim": text["pooled_embedding"][0],
        }

    def adjust(self, denoiser: Any) -> None:
        for block in denoiser.single_transformer_blocks:
            densify_gradient(block.attn)

    def embeds_guidance(self, denoiser_config: Config) -> bool:
        return bool(denoiser_config["guidance_embeds"])

    def default_guidance(self, denoiser_config: Config) -> float:
        return self.guidance if self.embeds_guidance(denoiser_config) else 1.0  # schnell uses none

    def _places(self, number: int, latents: torch.Tensor) -> torch.Tensor:
        """Each token's picture, row and column."""
        axes = [torch.arange(size, device=latents.device) for size in grid_of(latents, self.patch)]
        return torch.cartesian_prod(axes[0][:1] + number, *axes).float()


class FluxKontext(Flux):
    name = "flux-kontext"
    pipelines = ("FluxKontextPipeline",)
    references = range(2)
