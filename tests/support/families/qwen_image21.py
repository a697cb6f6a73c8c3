import sys
from unittest import mock

import diffusers
import torch
import transformers

from support.autoencoders import qwen_image21_vae
from support.families.case import (
    Case,
    qwen3_vl_config,
    qwen_chat_tokenizer,
    save_with_processor,
    without_video,
)


class QwenImage21(Case):
    kind = family = "qwen-image-2.1"
    parameters = {"7B": 7.115}
    size = (64, 32)
    token = 32

    def build(self, **options):
        shift = {"max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
        # The smallest picture is four tokens. A tiny denoiser learns it quickly only if they are
        # alike, so the part of a latent that follows the pixels is made small.
        vae = qwen_image21_vae()
        vae.quant_conv.weight.mul_(0.02)
        return diffusers.QwenImage21Pipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **shift),
            vae=vae,
            text_encoder=transformers.Qwen3VLForConditionalGeneration(qwen3_vl_config(3)),
            processor=self.processor(),
            transformer=diffusers.QwenImage21Transformer2DModel(
                num_layers=2,
                num_attention_heads=4,
                attention_head_dim=16,
                axes_dims_rope=(4, 6, 6),
                context_in_dim=32,
            ),
            **options,
        )

    def processor(self):
        pictures = transformers.Qwen2VLImageProcessorPil(
            patch_size=16,
            image_mean=[0.5] * 3,
            image_std=[0.5] * 3,
            size={"shortest_edge": 32**2, "longest_edge": 4096**2},
        )
        tokenizer = qwen_chat_tokenizer()
        parts = {"image_processor": pictures, "tokenizer": tokenizer}
        return without_video(
            transformers.Qwen3VLProcessor, **parts, chat_template=tokenizer.chat_template
        )

    def save(self, pipeline, folder):
        save_with_processor(pipeline, folder)

    def load(self, folder):
        assert (folder / "processor/preprocessor_config.json").exists()
        return diffusers.DiffusionPipeline.from_pretrained(folder, processor=self.processor())

    def text(self, pipeline, caption, references):
        states, _, is_picture = pipeline.encode_prompt(caption, references or None)
        return {"text_embedding": states[0], "is_text": ~is_picture[0]}

    def run(self, pipeline, pictures, **options):
        """The pipeline would scale each reference to a megapixel."""
        module = sys.modules[type(pipeline).__module__]
        own = {each.width / each.height: (*each.size, None) for each in pictures}
        with mock.patch.object(module, "calculate_dimensions", lambda _, ratio: own[ratio]):
            pipeline(image=list(pictures) or None, **options)

    def posterior(self, vae, pixels):
        return super().posterior(vae, torch.cat([pixels, torch.ones_like(pixels[:, :1])], dim=1))

    def in_single_file(self, denoiser):
        tensors = denoiser.state_dict()
        for mlp in [key.partition("gate_layer")[0] for key in tensors if "gate_layer" in key]:
            halves = [tensors.pop(f"{mlp}{half}.weight") for half in ("gate_layer", "proj")]
            tensors[f"{mlp}gate_up.weight"] = torch.cat(halves)
        return tensors


class WithReferences(QwenImage21):
    kind = "qwen-image-2.1-references"
    parameters = None
    references = ((64, 32), (32, 64))
