"""Z-Image and its Turbo. Caches the states of Qwen3's last layer but one, for a user's turn.

Its denoiser counts time from noise to picture, the other way from its scheduler.
"""

from collections.abc import Sequence
from typing import Any

import torch

from stoker_worker.families.common.family import Family, Shapes
from stoker_worker.families.common.text_encoder import TextEncoder, TextSlot, without_padding
from stoker_worker.weights import Config, Tensors


class ZImage(Family):
    name = "z-image"
    pipelines = ("ZImagePipeline",)
    vae_settings = {"scaling_factor": 0.3611, "shift_factor": 0.1159}
    text_slots = (TextSlot("Qwen3Model", depth=-1),)
    denoiser_class = "ZImageTransformer2DModel"
    text_width = "cap_feat_dim"
    published = {"6B": {"axes_lens": [1536, 512, 512]}}
    packs_tokens = True
    template_tokens = 8
    scheduler = {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3.0}
    guidance = 6.0  # the pipeline's 5, which it counts from 0
    linear_sigmas = True
    blocks = ("ZImageTransformerBlock",)
    lora_loader = "ZImageLoraLoaderMixin"
    unused_tensors = r"norm_final\."

    def text_shapes(self, configs: Sequence[Config], tokens: int) -> Shapes:
        return {"text_embedding": (tokens, configs[0]["hidden_size"])}

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        (encoder,) = encoders
        turns = ([{"role": "user", "content": caption}] for caption in captions)
        texts = [
            encoder.chat(turn, add_generation_prompt=True, enable_thinking=True) for turn in turns
        ]
        tokens = encoder.tokenize(texts)
        rows = without_padding(encoder.hidden_states(tokens)[-1], tokens)
        return [{"text_embedding": row} for row in rows]

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        text, mask = given["text_embedding"], given.get("text_mask")
        # It takes each caption at its own length, since that decides the picture's position.
        captions = text if mask is None else without_padding(text, {"attention_mask": mask.long()})
        outputs = denoiser(
            list(noisy[:, :, None]), (1000 - timesteps) / 1000, list(captions), return_dict=False
        )[0]
        return -torch.stack(outputs)[:, :, 0]

    def input_config(self, channels: int, text: Shapes, chosen: Config) -> Config:
        return {"in_channels": channels, "cap_feat_dim": text["text_embedding"][-1]}
