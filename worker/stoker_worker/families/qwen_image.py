"""Qwen-Image and its editors. Caches Qwen2.5-VL's last states, after the system turn.

An editor is given each reference twice: the text encoder sees it, and its latent's tokens follow
the target's.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from PIL.Image import Image, Resampling

from stoker_worker.families.common.family import Family, Shapes
from stoker_worker.families.common.stock import stock_pipeline
from stoker_worker.families.common.text_encoder import TextEncoder, TextSlot, without_padding
from stoker_worker.families.common.tokens import grid_of, pack, references_in, unpack
from stoker_worker.weights import Config, Tensors

_TEXT_CLASS = "Qwen2_5_VLForConditionalGeneration"
_PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
_CLEAN_REFERENCES = "__index_timestep_zero__"  # how ComfyUI's files of Edit 2511 mark themselves


class QwenImage(Family):
    name = "qwen-image"
    pipelines: ClassVar[tuple[str, ...]] = ("QwenImagePipeline",)
    vae_class = "AutoencoderKLQwenImage"
    text_slots = (TextSlot(_TEXT_CLASS),)
    denoiser_class = "QwenImageTransformer2DModel"
    published = {"20B": {}}
    template_tokens: ClassVar[int] = 5
    scheduler = {
        "_class_name": "FlowMatchEulerDiscreteScheduler",
        "use_dynamic_shifting": True,
        "max_shift": 0.9,
        "max_image_seq_len": 8192,
        "shift_terminal": 0.02,
    }
    guidance = 4.0
    linear_sigmas = True
    blocks = ("QwenImageTransformerBlock",)
    lora_loader = "QwenImageLoraLoaderMixin"
    unused_tensors = _CLEAN_REFERENCES

    def text_shapes(self, configs: Sequence[Config], tokens: int) -> Shapes:
        return {"text_embedding": (tokens, configs[0]["hidden_size"])}

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        template, start = self._template()
        texts = [template.replace(_PICTURE, "").format(caption) for caption in captions]
        tokens = encoders[0].tokenize(texts, max_length=start + encoders[0].max_tokens)
        rows = without_padding(encoders[0].hidden_states(tokens)[-1], tokens)
        return [{"text_embedding": row[start:]} for row in rows]

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        latents = [noisy, *references_in(given)]
        output = denoiser(
            hidden_states=torch.cat([pack(each, self.patch) for each in latents], dim=1),
            encoder_hidden_states=given["text_embedding"],
            encoder_hidden_states_mask=given.get("text_mask"),
            timestep=timesteps / 1000,
            img_shapes=[[(1, *grid_of(each, self.patch)) for each in latents]] * len(noisy),
            return_dict=False,
        )[0]
        return unpack(output, noisy, self.patch)

    def input_config(self, channels: int, text: Shapes, chosen: Config) -> Config:
        return {
            "in_channels": channels * self.patch**2,
            "out_channels": channels,
            "joint_attention_dim": text["text_embedding"][-1],
        }

    def config_from(self, weights: Tensors, like: Config) -> Config:
        return {**like, "zero_cond_t": True} if _CLEAN_REFERENCES in weights else like

    def guide(self, prompted: torch.Tensor, negative: torch.Tensor, scale: float) -> torch.Tensor:
        """Each token keeps the length that the prompt gave it."""
        guided = pack(super().guide(prompted, negative, scale), self.patch)
        length = pack(prompted, self.patch).norm(dim=-1, keepdim=True)
        return unpack(guided * length / guided.norm(dim=-1, keepdim=True), prompted, self.patch)

    def _template(self) -> tuple[str, int]:
        """With the number of its first tokens that the denoiser is not given."""
        stock = stock_pipeline(self.pipelines[0])
        return stock.prompt_template_encode, stock.prompt_template_encode_start_idx


class QwenImageEdit(QwenImage):
    name = "qwen-image-edit"
    pipelines: ClassVar[tuple[str, ...]] = ("QwenImageEditPipeline",)
    text_slots = (TextSlot(_TEXT_CLASS, processor="processor"),)
    processor_settings = {
        "processor_class": "Qwen2VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "min_pixels": 56**2,
        "max_pixels": 3584**2,
    }
    max_tokens = 1024
    template_tokens = 0
    references: ClassVar[range] = range(1, 2)
    text_sees_references = True

    def encode_with_references(
        self, caption: str, pictures: list[Image], encoders: list[TextEncoder]
    ) -> Tensors:
        template, start = self._template()
        inputs = encoders[0].with_pictures(self._labelled(template, pictures), caption, pictures)
        return {"text_embedding": encoders[0].hidden_states(inputs)[-1][0, start:]}

    def _labelled(self, template: str, pictures: list[Image]) -> str:
        return template  # it has a place for its one picture


class QwenImageEditPlus(QwenImageEdit):
    """Edit 2509 and 2511."""

    name = "qwen-image-edit-plus"
    pipelines = ("QwenImageEditPlusPipeline",)
    references = range(1, 9)

    def encode_with_references(
        self, caption: str, pictures: list[Image], encoders: list[TextEncoder]
    ) -> Tensors:
        return super().encode_with_references(caption, list(map(_small, pictures)), encoders)

    def _labelled(self, template: str, pictures: list[Image]) -> str:
        labels = (f"Picture {number + 1}: {_PICTURE}" for number in range(len(pictures)))
        return template.format("".join(labels) + "{}")


def _small(picture: Image) -> Image:
    """About 384 pixels squared, in steps of 32."""
    stretch = math.sqrt(picture.width / picture.height)
    width, height = (32 * round(side / 32) for side in (384 * stretch, 384 / stretch))
    return picture.resize((width, height), Resampling.LANCZOS)
