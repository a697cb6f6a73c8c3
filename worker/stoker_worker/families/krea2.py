"""Krea 2, Raw and Turbo. Caches twelve of Qwen3-VL's layers for each token after the system turn.

Its pipeline pads a caption before the closing tokens, but masks that padding and gives it no
position. So only the real tokens are encoded and cached.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from stoker_worker.families.common.family import Family, Shapes
from stoker_worker.families.common.stock import stock_pipeline
from stoker_worker.families.common.text_encoder import TextEncoder, TextSlot, without_padding
from stoker_worker.families.common.tokens import grid_of, pack, unpack
from stoker_worker.weights import Config, Tensors

_TEXT_CLASS = "Qwen3VLModel"
_PUBLISHED_LAYERS = tuple(range(2, 36, 3))
_TURBO_LOG_SHIFT = 1.15  # at every size


class Krea2(Family):
    name = "krea2"
    pipelines = ("Krea2Pipeline",)
    vae_class = "AutoencoderKLQwenImage"
    text_slots = (TextSlot(_TEXT_CLASS, depth=max(_PUBLISHED_LAYERS)),)
    denoiser_class = "Krea2Transformer2DModel"
    text_width = "text_hidden_dim"
    published = {"12B": {}}
    template_tokens = 5
    scheduler = {
        "_class_name": "FlowMatchEulerDiscreteScheduler",
        "use_dynamic_shifting": True,
        "max_image_seq_len": 6400,
    }
    guidance = 5.5  # the pipeline's 4.5, which it counts from 0
    linear_sigmas = True
    blocks = ("Krea2TransformerBlock",)
    lora_loader = "Krea2LoraLoaderMixin"
    lora_targets = (*Family.lora_targets, "to_gate")
    unused_tensors = r"last\.(up|down)\."

    def __init__(self, index: Config, vae_config: Config) -> None:
        super().__init__(index, vae_config)
        self._is_turbo = bool(index.get("is_distilled"))
        self._layers = tuple(index.get("text_encoder_select_layers") or _PUBLISHED_LAYERS)
        self.text_options = self._layers
        if self._layers != _PUBLISHED_LAYERS:  # one may be the last, which needs the final norm
            self.text_slots = (TextSlot(_TEXT_CLASS),)

    def text_shapes(self, configs: Sequence[Config], tokens: int) -> Shapes:
        return {"text_embedding": (tokens, len(self._layers), configs[0]["hidden_size"])}

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        (encoder,), stock = encoders, stock_pipeline(self.pipelines[0])
        start, tokenizer = stock.prompt_template_encode_start_idx, encoder.tokenizer
        # A long caption is cut before the closing tokens are added, so that they always stay.
        room = start + encoder.max_tokens - stock.prompt_template_encode_num_suffix_tokens
        texts = [stock.prompt_template_encode_prefix + caption for caption in captions]
        openings = tokenizer(texts, truncation=True, max_length=room).input_ids
        closing = tokenizer(stock.prompt_template_encode_suffix).input_ids
        whole = {"input_ids": [each + closing for each in openings]}
        padded = tokenizer.pad(whole, padding_side="right", return_tensors="pt", verbose=False)
        tokens = dict(padded.to(encoder.model.device))
        states = encoder.hidden_states(tokens)
        rows = without_padding(torch.stack([states[at] for at in self._layers], dim=2), tokens)
        return [{"text_embedding": row[start:]} for row in rows]

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        text, mask = given["text_embedding"], given.get("text_mask")
        axes = (torch.arange(size, device=noisy.device) for size in grid_of(noisy, self.patch))
        # A picture's token is at (0, row, column). The text comes first, all at the origin.
        places = F.pad(torch.cartesian_prod(*axes), (1, 0, text.shape[1], 0))
        output = denoiser(
            hidden_states=pack(noisy, self.patch),
            encoder_hidden_states=text,
            encoder_attention_mask=None if mask is None else mask.bool(),
            timestep=timesteps / 1000,
            position_ids=places,
            return_dict=False,
        )[0]
        return unpack(output, noisy, self.patch)

    def input_config(self, channels: int, text: Shapes, chosen: Config) -> Config:
        _, layers, width = text["text_embedding"]
        return {
            "in_channels": channels * self.patch**2,
            "num_text_layers": layers,
            "text_hidden_dim": width,
        }

    def pipeline_entries(self, denoiser_config: Config, conditioning: str) -> Config:
        layers = {"text_encoder_select_layers": self._layers}
        return {**super().pipeline_entries(denoiser_config, conditioning), **layers}

    def is_step_distilled(self, denoiser_config: Config) -> bool:
        return self._is_turbo

    def default_guidance(self, denoiser_config: Config) -> float:
        return 1.0 if self._is_turbo else self.guidance

    def log_shift(self, scheduler_config: Config, tokens: float, steps: int | None) -> float:
        if self._is_turbo:
            return _TURBO_LOG_SHIFT
        if steps is None:  # past its range the shift soon leaves only pure noise to train on
            tokens = min(tokens, scheduler_config["max_image_seq_len"])
        return super().log_shift(scheduler_config, tokens, steps)
