"""FLUX.2 dev and klein. The tokens of any references follow the target's.

Caches three layers of a language model side by side, at full length, since there is no mask.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from stoker_worker.families.common.dense_gradient import with_dense_gradient
from stoker_worker.families.common.family import Family, Shapes
from stoker_worker.families.common.text_encoder import TextEncoder, TextSlot
from stoker_worker.families.common.tokens import (
    noise_in_patches,
    pack,
    references_in,
    text_places,
    token_places,
    unpack,
)
from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.lora import LoraLayers, lora_tensors

_PICTURES_APART = 10  # on the first axis of positions
_NATIVE_TOKENS = 4096  # of a megapixel
# ComfyUI knows every other layer by diffusers' name.
_ORIGINAL_LAYERS = {
    "time_guidance_embed.timestep_embedder.linear_1": "time_in.in_layer",
    "time_guidance_embed.timestep_embedder.linear_2": "time_in.out_layer",
    "time_guidance_embed.guidance_embedder.linear_1": "guidance_in.in_layer",
    "time_guidance_embed.guidance_embedder.linear_2": "guidance_in.out_layer",
    "double_stream_modulation_img.linear": "double_stream_modulation_img.lin",
    "double_stream_modulation_txt.linear": "double_stream_modulation_txt.lin",
    "single_stream_modulation.linear": "single_stream_modulation.lin",
}


class _Flux2(Family):
    text_layers: ClassVar[tuple[int, ...]]
    vae_class = "AutoencoderKLFlux2"
    denoiser_class = "Flux2Transformer2DModel"
    pads_text = True
    references = range(9)
    scheduler = {
        "_class_name": "FlowMatchEulerDiscreteScheduler",
        "shift": 3.0,
        "use_dynamic_shifting": True,
    }
    guidance = 4.0
    linear_sigmas = True
    blocks = ("Flux2TransformerBlock", "Flux2SingleTransformerBlock")
    lora_loader = "Flux2LoraLoaderMixin"
    # A pattern, since `to_out` is a layer in the single blocks but a list in the double ones.
    lora_targets = (
        r"transformer_blocks\.\d+\.attn\.(to_[qkv]|to_out\.0)"
        r"|single_transformer_blocks\.\d+\.attn\.(to_qkv_mlp_proj|to_out)"
    )

    @abstractmethod
    def _prompt(self, caption: str, encoder: TextEncoder) -> str:
        """The caption in its template, special tokens and all."""

    def text_shapes(self, configs: Sequence[Config], tokens: int) -> Shapes:
        return {"text_embedding": (tokens, len(self.text_layers) * configs[0]["hidden_size"])}

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        (encoder,) = encoders
        tokens = encoder.tokenize(
            [self._prompt(caption, encoder) for caption in captions],
            add_special_tokens=False,
            padding="max_length",
            padding_side=encoder.tokenizer.padding_side,  # Mistral's pads on the left
        )
        return [{"text_embedding": row} for row in encoder.joined_states(tokens, self.text_layers)]

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        latents = [noisy, *references_in(given)]
        places = [
            token_places(each, self.patch, first=_PICTURES_APART * number)
            for number, each in enumerate(latents)
        ]
        output = denoiser(
            hidden_states=torch.cat([pack(each, self.patch) for each in latents], dim=1),
            encoder_hidden_states=given["text_embedding"],
            timestep=timesteps / 1000,
            guidance=given["guidance"] if self.embeds_guidance(denoiser.config) else None,
            img_ids=torch.cat(places),
            txt_ids=text_places(given["text_embedding"]),
            return_dict=False,
        )[0]
        return unpack(output, noisy, self.patch)

    def input_config(self, channels: int, text: Shapes, chosen: Config) -> Config:
        return {
            "in_channels": channels * self.patch**2,
            "joint_attention_dim": text["text_embedding"][-1],
        }

    def adjust(self, denoiser: Any) -> None:
        from diffusers.models import attention_dispatch
        from diffusers.models.transformers import transformer_flux2

        attend = attention_dispatch.dispatch_attention_fn
        transformer_flux2.dispatch_attention_fn = with_dense_gradient(attend)

    def embeds_guidance(self, denoiser_config: Config) -> bool:
        return bool(denoiser_config["guidance_embeds"])

    def log_shift(self, scheduler_config: Config, tokens: float, steps: int | None) -> float:
        from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu

        if steps is not None:
            return compute_empirical_mu(int(tokens), steps)
        # Training follows the scheduler's line, to a shift of 3.2 at a megapixel. The line would
        # reach 25 at four, so from there the shift grows only as the picture's side does.
        native = min(tokens, _NATIVE_TOKENS)
        return super().log_shift(scheduler_config, native, None) + math.log(tokens / native) / 2

    def starting_noise(self, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
        return noise_in_patches(shape, generator, self.patch)

    def comfy_lora(self, layers: LoraLayers) -> Tensors:
        known = {name: each for name, each in layers.items() if name not in _ORIGINAL_LAYERS}
        others = {new: layers[name] for name, new in _ORIGINAL_LAYERS.items() if name in layers}
        return super().comfy_lora(known) | lora_tensors("diffusion_model.", others)


class Flux2Dev(_Flux2):
    name = "flux2"
    pipelines = ("Flux2Pipeline",)
    text_layers = (10, 20, 30)
    text_slots = (TextSlot("Mistral3ForConditionalGeneration", depth=text_layers[-1]),)
    published = {"dev": {}}
    template_tokens = 32

    def _prompt(self, caption: str, encoder: TextEncoder) -> str:
        from diffusers.pipelines.flux2.pipeline_flux2 import format_input

        return encoder.chat(format_input([caption])[0], add_generation_prompt=False)


class Flux2Klein(_Flux2):
    name = "flux2-klein"
    pipelines = ("Flux2KleinPipeline",)
    text_layers = (9, 18, 27)
    text_slots = (TextSlot("Qwen3ForCausalLM", depth=text_layers[-1]),)
    published = {
        "4B": {
            "num_layers": 5,
            "num_single_layers": 20,
            "num_attention_heads": 24,
            "joint_attention_dim": 7680,
            "guidance_embeds": False,
        },
        "9B": {
            "num_single_layers": 24,
            "num_attention_heads": 32,
            "joint_attention_dim": 12288,
            "guidance_embeds": False,
        },
    }
    template_tokens = 12

    def input_config(self, channels: int, text: Shapes, chosen: Config) -> Config:
        """Its pipeline gives no guidance, which the class takes by default."""
        return {**super().input_config(channels, text, chosen), "guidance_embeds": False}

    def is_step_distilled(self, denoiser_config: Config) -> bool:
        return bool(self.index.get("is_distilled"))  # nothing in the denoiser tells

    def default_guidance(self, denoiser_config: Config) -> float:
        return 1.0 if self.is_step_distilled(denoiser_config) else self.guidance

    def _prompt(self, caption: str, encoder: TextEncoder) -> str:
        turn = {"role": "user", "content": caption}
        return encoder.chat([turn], add_generation_prompt=True, enable_thinking=False)
