"""FLUX.3 klein, base and distilled. References go through blocks of their own.

Caches eight layers of Qwen3-VL side by side, padded to a multiple of 80 tokens, with no mask.

The distilled model is a flow map: it is told where a step ends, and gives the mean velocity on the
way there. One noised picture shows only the velocity at a point, so it trains on steps that end
where they start.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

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
from stoker_worker.weights.conversion import renamed
from stoker_worker.weights.lora import LoraLayers, lora_tensors, with_halves_swapped

_TEXT_LAYERS = (4, 8, 12, 16, 20, 24, 28, 32)
_PADDING_STEP = 80
_PADDING_POSITION = 1  # as transformers 4 numbered it when the model was trained
_ORIGINAL_NAMES = {
    r"^mode_blocks": "content_mode_blocks",
    r"^single_transformer_blocks": "single_blocks",
    r"attn\.to_([qkv])\.": r"\1_proj.",
    r"attn\.to_out\.0": "attn_out",
    r"ff\.linear_": "mlp_",
    r"^x_embedders": "emb_in",
    r"^context_embedder": "txt_in",
    r"^timestep_embedder": "time_in",
    r"^target_timestep_embedder": "ref_time_in",
    r"linear_1": "in_layer",
    r"linear_2": "out_layer",
    r"(_modulations\.\w+)\.linear": r"\1.lin",
    r"^norm_out\.linear": "final_layer.image.adaLN_modulation.1",
    r"^proj_out": "final_layer.image.linear",
}


class Flux3(Family):
    name = "flux3"
    pipelines = ("Flux3ModularPipeline", "Flux3DistilledModularPipeline")
    vae_class = "AutoencoderKLFlux2"
    text_slots = (TextSlot("Qwen3VLForConditionalGeneration", depth=_TEXT_LAYERS[-1]),)
    processor_settings = {
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "video_processor_type": "Qwen3VLVideoProcessor",
    }
    denoiser_class = "Flux3Transformer2DModel"
    published = {"klein-base": {}, "klein": {"flow_map": True}}
    max_tokens = 8192
    template_tokens = 8
    pads_text = True
    padding_step = _PADDING_STEP
    references = range(9)
    has_reference_blocks = True
    scheduler = {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 6.93}
    guidance = 3.5
    linear_sigmas = True
    blocks = ("Flux3ModeTransformerBlock", "Flux3SingleTransformerBlock")
    lora_loader = "Flux3LoraLoaderMixin"
    file_names = {r"norm\.(q|k)(?:uery|ey)_norm\.weight": r"attn.norm_\1.weight"}
    fused_layers = {".qkv.": (".attn.to_q.", ".attn.to_k.", ".attn.to_v.")}
    unused_tensors = r"repa_projectors\."

    def text_shapes(self, configs: Sequence[Config], tokens: int) -> Shapes:
        return {"text_embedding": (tokens, len(_TEXT_LAYERS) * configs[0]["hidden_size"])}

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        """No token attends to padding, so a batch's longer padding is simply cut off again."""
        (encoder,) = encoders
        turns = ({"role": "user", "content": caption} for caption in captions)
        texts = [encoder.chat([turn], add_generation_prompt=True) for turn in turns]
        lengths = [
            min(_PADDING_STEP * math.ceil(len(ids) / _PADDING_STEP), encoder.max_tokens)
            for ids in encoder.tokenizer(texts, verbose=False).input_ids
        ]
        tokens = encoder.tokenize(texts, padding="max_length", max_length=max(lengths))
        mask = tokens["attention_mask"]
        positions = (mask.cumsum(dim=1) - 1).masked_fill(mask == 0, _PADDING_POSITION)
        rows = encoder.joined_states(tokens | {"position_ids": positions}, _TEXT_LAYERS)
        return [{"text_embedding": row[:length]} for row, length in zip(rows, lengths, strict=True)]

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        optional = {}
        if references := references_in(given):
            tokens = [pack(each, self.patch) for each in references]
            places = [self._places(each, number) for number, each in enumerate(references, 1)]
            optional["image_cond_hidden_states"] = torch.cat(tokens, dim=1)
            optional["image_cond_ids"] = torch.cat(places)
        if self.is_step_distilled(denoiser.config):
            optional["target_timestep"] = given.get("next_timestep", timesteps) / 1000
        output = denoiser(
            hidden_states=pack(noisy, self.patch),
            encoder_hidden_states=given["text_embedding"],
            timestep=timesteps / 1000,
            img_ids=self._places(noisy, 0),
            txt_ids=text_places(given["text_embedding"]),
            return_dict=False,
            **optional,
        )[0]
        return unpack(output, noisy, self.patch)

    def input_config(self, channels: int, text: Shapes, chosen: Config) -> Config:
        return {
            "in_channels": channels * self.patch**2,
            "cond_in_channels": channels * self.patch**2,
            "joint_attention_dim": text["text_embedding"][-1],
        }

    def config_from(self, weights: Tensors, like: Config) -> Config:
        return {**like, "flow_map": "target_timestep_embedder.linear_1.weight" in weights}

    def pipeline_entries(self, denoiser_config: Config, conditioning: str) -> Config:
        base, distilled = self.pipelines
        return {"_class_name": distilled if self.is_step_distilled(denoiser_config) else base}

    def is_step_distilled(self, denoiser_config: Config) -> bool:
        return bool(denoiser_config["flow_map"])

    def default_guidance(self, denoiser_config: Config) -> float:
        return 1.0 if self.is_step_distilled(denoiser_config) else self.guidance

    def starting_noise(self, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
        return noise_in_patches(shape, generator, self.patch)

    def comfy_lora(self, layers: LoraLayers) -> Tensors:
        if matrices := layers.get("norm_out.linear"):  # the original has shift before scale
            layers = {**layers, "norm_out.linear": with_halves_swapped(matrices)}
        return renamed(lora_tensors("", layers), _ORIGINAL_NAMES | {"^": "diffusion_model."})

    def _places(self, latents: torch.Tensor, number: int) -> torch.Tensor:
        """Rows and columns count in halves. The target's number is 0."""
        places = token_places(latents, self.patch, last=-number)
        places[:, 1:3] /= 2
        return places
