"""Qwen-Image 2.1. Caches the states of Qwen3-VL's last layer before the final norm, after the
system turn, and which of the tokens are text.

References are optional. The text encoder sees each as a token for every 2 × 2 cells of its latent,
and the denoiser puts those cells in that token's place. The target comes last.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Image

from stoker_worker.families.common.family import Family, Shapes
from stoker_worker.families.common.text_encoder import TextEncoder, TextSlot, without_padding
from stoker_worker.families.common.tokens import grid_of, pack, references_in, unpack
from stoker_worker.weights import Config, Tensors

_TURN = "<|im_start|>"
_PICTURE = "<image{}><|vision_start|><|image_pad|><|vision_end|>"


class QwenImage21(Family):
    name = "qwen-image-2.1"
    pipelines = ("QwenImage21Pipeline",)
    vae_class = "AutoencoderKLQwenImage21"
    text_slots = (
        TextSlot(
            "Qwen3VLForConditionalGeneration", tokenizer="processor", depth=0, processor="processor"
        ),
    )
    processor_settings = {
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "patch_size": 16,
        "min_pixels": 256**2,
        "max_pixels": 4096**2,
    }
    denoiser_class = "QwenImage21Transformer2DModel"
    text_width = "context_in_dim"
    published = {"7B": {}}
    max_tokens = 1024
    masks_text = False  # the denoiser hides padding, but still counts it in the target's position
    references = range(9)
    text_sees_references = True
    scheduler = {
        "_class_name": "FlowMatchEulerDiscreteScheduler",
        "use_dynamic_shifting": True,
        "max_shift": 0.9,
        "max_image_seq_len": 8192,
        "shift_terminal": 0.02,
    }
    guidance = 1.0
    linear_sigmas = True
    blocks = ("QwenImage21TransformerBlock",)
    lora_loader = "QwenImageLoraLoaderMixin"

    def text_shapes(self, configs: Sequence[Config], tokens: int) -> Shapes:
        return {"text_embedding": (tokens, configs[0]["hidden_size"]), "is_text": (tokens,)}

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        (encoder,), template = encoders, _stock().prompt_template_t2i
        texts = [template.format(encoder.cut(caption) or " ") for caption in captions]
        tokens = encoder.tokenize(texts, truncation=False, max_length=None)
        return _after_system_turn(encoder, template, tokens)

    def encode_with_references(
        self, caption: str, pictures: list[Image], encoders: list[TextEncoder]
    ) -> Tensors:
        # A picture that was resized would no longer have its latent's number of tokens.
        settings = {**self.processor_settings, **encoders[0].picture_settings, "do_resize": False}
        encoder = replace(encoders[0], picture_settings=settings)
        labels = " ".join(_PICTURE.format(at + 1) for at in range(len(pictures)))
        template = _stock().prompt_template_ti2i.replace(_PICTURE.format(1), labels)
        inputs = encoder.with_pictures(template, caption or " ", pictures)
        return _after_system_turn(encoder, template, inputs)[0]

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        assert "text_mask" not in given
        latents, (rows, columns) = [*references_in(given), noisy], grid_of(noisy, self.patch)
        output = denoiser(
            hidden_states=torch.cat([pack(each, 1) for each in latents], dim=1),
            encoder_hidden_states=given["text_embedding"],
            timestep=timesteps / 1000,
            img_shapes=[[(1, *grid_of(each, 1)) for each in latents]] * len(noisy),
            img_mask=F.pad(given["is_text"], (0, rows * columns)) == 0,
            return_dict=False,
        )[0]
        return unpack(output[:, -rows * columns * self.patch**2 :], noisy, 1)

    def input_config(self, channels: int, text: Shapes, chosen: Config) -> Config:
        return {
            "in_channels": channels,
            "out_channels": channels,
            "context_in_dim": text["text_embedding"][-1],
        }

    def log_shift(self, scheduler_config: Config, tokens: float, steps: int | None) -> float:
        """Each cell of the latent is a token."""
        return super().log_shift(scheduler_config, tokens * self.patch**2, steps)

    def sigmas(self, steps: int) -> Any:
        """A distilled model's index has its own, which also decide the number of steps."""
        return self.index.get("sample_sigmas") or super().sigmas(steps)


def _after_system_turn(encoder: TextEncoder, template: str, inputs: Tensors) -> list[Tensors]:
    start = len(encoder.tokenizer(template[: template.index(_TURN, 1)]).input_ids)
    states = encoder.hidden_states(inputs)[-1]
    is_text = inputs.get("mm_token_type_ids", torch.zeros_like(inputs["input_ids"])) == 0
    rows = zip(without_padding(states, inputs), without_padding(is_text, inputs), strict=True)
    return [{"text_embedding": row[start:], "is_text": marks[start:]} for row, marks in rows]


class _NoProcessor:
    """Answers what the pipeline asks of its processor when it is made."""

    @property
    def tokenizer(self) -> "_NoProcessor":
        return self

    def encode(self, *_: Any, **__: Any) -> list[list[int]]:
        return [[]]

    apply_chat_template = encode


@cache
def _stock() -> Any:
    """For its templates. `stock_pipeline` cannot make it, since it needs a processor."""
    from diffusers import QwenImage21Pipeline

    parts: Any = dict.fromkeys(["scheduler", "vae", "text_encoder", "transformer"])
    return QwenImage21Pipeline(**parts | {"processor": _NoProcessor()})
