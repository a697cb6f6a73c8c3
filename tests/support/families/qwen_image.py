import sys
from contextlib import contextmanager
from unittest import mock

import diffusers
import transformers

from support.autoencoders import qwen_image_vae
from support.families.case import (
    QWEN_PICTURE_IDS,
    QWEN_VOCABULARY,
    Case,
    qwen_tokenizer,
    save_with_processor,
    without_video,
)


class QwenImage(Case):
    kind = family = "qwen-image"
    parameters = {"20B": 20.43}

    def build(self):
        return diffusers.QwenImagePipeline(**self.parts())

    def parts(self, **denoiser):
        sizes = {"hidden_size": 32, "intermediate_size": 32}
        rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
        heads = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
        vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "fullatt_block_indexes": []}
        config = transformers.Qwen2_5_VLConfig(
            text_config=sizes | heads | QWEN_VOCABULARY | {"rope_parameters": rope},
            vision_config=sizes | vision,
            **QWEN_PICTURE_IDS,
        )
        config.text_config.initializer_range = 0.2  # so that positions have a say
        shift = {"max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
        return {
            "vae": qwen_image_vae(),
            "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config),
            "tokenizer": qwen_tokenizer(),
            "transformer": diffusers.QwenImageTransformer2DModel(
                num_layers=2,
                num_attention_heads=2,
                attention_head_dim=16,
                axes_dims_rope=(4, 6, 6),
                joint_attention_dim=32,
                **denoiser,
            ),
            "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(
                use_dynamic_shifting=True, **shift
            ),
        }

    def text(self, pipeline, caption, references):
        return {"text_embedding": pipeline.encode_prompt(caption, max_sequence_length=512)[0][0]}

    def run(self, pipeline, pictures, **options):
        pipeline(negative_prompt="", **options)  # without one it would not guide


class Edit(QwenImage):
    kind = family = "qwen-image-edit"
    references = ((32, 32),)

    def build(self):
        return diffusers.QwenImageEditPipeline(**self.parts(), processor=self.processor())

    def processor(self):
        pictures = transformers.Qwen2VLImageProcessorPil(min_pixels=56**2, max_pixels=112**2)
        parts = {"image_processor": pictures, "tokenizer": qwen_tokenizer()}
        return without_video(transformers.Qwen2VLProcessor, **parts)

    def save(self, pipeline, folder):
        save_with_processor(pipeline, folder)

    def load(self, folder):
        assert (folder / "processor/preprocessor_config.json").exists()
        return diffusers.DiffusionPipeline.from_pretrained(folder, processor=self.processor())

    def text(self, pipeline, caption, references):
        with _picture_positions(pipeline):
            return {"text_embedding": pipeline.encode_prompt(caption, references[0])[0][0]}

    def run(self, pipeline, pictures, **options):
        """The pipeline would scale the reference to a megapixel."""
        module, size = sys.modules[type(pipeline).__module__], (*pictures[0].size, None)
        with (
            _picture_positions(pipeline),
            mock.patch.object(module, "calculate_dimensions", lambda *_: size),
        ):
            super().run(pipeline, (), image=pictures[0], **options)


class EditPlus(Edit):
    kind = family = "qwen-image-edit-plus"
    references = ((48, 32), (32, 64))

    def build(self):
        parts = self.parts(zero_cond_t=True)
        return diffusers.QwenImageEditPlusPipeline(**parts, processor=self.processor())

    def text(self, pipeline, caption, references):
        module = sys.modules[type(pipeline).__module__]
        area = module.CONDITION_IMAGE_SIZE
        sizes = [module.calculate_dimensions(area, each.width / each.height) for each in references]
        resize = pipeline.image_processor.resize
        seen = [resize(each, h, w) for each, (w, h) in zip(references, sizes, strict=True)]
        return super().text(pipeline, caption, [seen])

    def run(self, pipeline, pictures, **options):
        module = sys.modules[type(pipeline).__module__]
        own, usual = {p.width / p.height: p.size for p in pictures}, module.calculate_dimensions

        def dimensions(area, ratio):
            return own[ratio] if area == module.VAE_IMAGE_SIZE else usual(area, ratio)

        with (
            _picture_positions(pipeline),
            mock.patch.object(module, "calculate_dimensions", dimensions),
        ):
            QwenImage.run(self, pipeline, (), image=list(pictures), **options)


@contextmanager
def _picture_positions(pipeline):
    """The model was trained with a picture's tokens numbered by row and column. transformers 5
    does that only when it is told which they are, and these pipelines do not tell it."""

    def tell(model, arguments, options):
        kinds = (options["input_ids"] == model.config.image_token_id).int()
        return arguments, options | {"mm_token_type_ids": kinds}

    with pipeline.text_encoder.register_forward_pre_hook(tell, with_kwargs=True):
        yield
