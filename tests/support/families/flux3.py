import json

import diffusers
import torch
import transformers

from support.autoencoders import flux2_vae
from support.families.case import (
    QWEN_PICTURE_IDS,
    QWEN_VOCABULARY,
    Case,
    qwen_tokenizer,
    without_video,
)
from support.families.flux2 import CHAT_ML, NARROW

_ORIGINAL = {
    "single_transformer_blocks": "single_blocks",
    "mode_blocks.image": "content_mode_blocks.image",
    "attn.to_out.0": "attn_out",
    "attn.norm_q.weight": "norm.query_norm.scale",
    "attn.norm_k.weight": "norm.key_norm.scale",
    "ff.linear_in": "mlp_in",
    "ff.linear_out": "mlp_out",
    "x_embedders": "emb_in",
    "context_embedder": "txt_in",
    "target_timestep_embedder": "ref_time_in",
    "timestep_embedder": "time_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    "norm_out.linear": "final_layer.image.adaLN_modulation.1",
    ".linear.": ".lin.",
    "proj_out": "final_layer.image.linear",
    **{f"attn.to_{each}": f"{each}_proj" for each in "qkv"},
}


def processor_of(tokenizer):
    parts = {"image_processor": transformers.Qwen2VLImageProcessorPil(), "tokenizer": tokenizer}
    template = tokenizer.chat_template or CHAT_ML
    return without_video(transformers.Qwen3VLProcessor, **parts, chat_template=template)


def without_upsampler(blocks):
    """That step has another model rewrite the prompt."""
    blocks.sub_blocks.pop("prompt_upsampler")
    return blocks


class Base(Case):
    kind = family = "flux3"
    parameters = {"klein-base": 5.54, "klein": 5.55}
    pipeline_class = "Flux3ModularPipeline"

    def build(self):
        pipeline_class = getattr(diffusers, self.pipeline_class)
        blocks = getattr(diffusers, pipeline_class.default_blocks_name)()
        pipeline = pipeline_class(blocks=without_upsampler(blocks))
        rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [2, 1, 1]}
        text = {"num_hidden_layers": 34, "head_dim": 8, "rope_parameters": rope}
        vision = {"depth": 1, "num_heads": 1, "out_hidden_size": 16, "deepstack_visual_indexes": []}
        config = transformers.Qwen3VLConfig(
            text_config=NARROW | QWEN_VOCABULARY | text,
            vision_config={"hidden_size": 16, "intermediate_size": 16} | vision,
            **QWEN_PICTURE_IDS,
        )
        pipeline.update_components(
            vae=flux2_vae(),
            text_encoder=transformers.Qwen3VLForConditionalGeneration(config),
            tokenizer=processor_of(qwen_tokenizer()),
            transformer=diffusers.Flux3Transformer2DModel(
                num_layers=1,
                num_single_layers=2,
                num_attention_heads=2,
                attention_head_dim=16,
                axes_dims_rope=(4,) * 4,
                joint_attention_dim=128,
                flow_map="Distilled" in self.pipeline_class,
            ),
        )
        return pipeline

    def save(self, pipeline, folder):
        """As published: no scheduler, the tokenizer and its processor's template beside the text
        encoder, and an index that names repositories. Ours are folders that do not exist."""

        def entry(library, name, subfolder, repository="original"):
            place = {"pretrained_model_name_or_path": f"/nowhere/{repository}"}
            return [library, name, place | {"subfolder": subfolder, "type_hint": [library, name]}]

        index = {
            "_class_name": self.pipeline_class,
            "_blocks_class_name": pipeline.default_blocks_name,
            "tokenizer": entry("transformers", "Qwen3VLProcessor", "text_encoder"),
            "prompt_upsampler": entry("transformers", "Qwen3_5ForConditionalGeneration", "", "pup"),
        }
        for name in ("vae", "text_encoder", "transformer"):
            kind = type(part := getattr(pipeline, name))
            part.save_pretrained(folder / name)
            index[name] = entry(kind.__module__.partition(".")[0], kind.__name__, name)
        pipeline.tokenizer.tokenizer.save_pretrained(folder / "text_encoder")
        template = json.dumps({"chat_template": pipeline.tokenizer.chat_template})
        (folder / "text_encoder/chat_template.json").write_text(template)
        (folder / "modular_model_index.json").write_text(json.dumps(index))

    def load(self, folder):
        """Only the tokenizer's processor is built by hand, for want of torchvision."""
        found = diffusers.ModularPipeline.from_pretrained(str(folder))
        pipeline = type(found)(without_upsampler(found.blocks), str(folder))
        pipeline.load_components(["vae", "text_encoder", "transformer", "scheduler"])
        spec = pipeline.get_component_spec("tokenizer")
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            spec.pretrained_model_name_or_path, subfolder=spec.subfolder
        )
        assert tokenizer.chat_template
        pipeline.update_components(tokenizer=processor_of(tokenizer))
        return pipeline

    def text(self, pipeline, caption, references):
        step = pipeline.blocks.sub_blocks["text_encoder"].init_pipeline()
        step.update_components(text_encoder=pipeline.text_encoder, tokenizer=pipeline.tokenizer)
        return {"text_embedding": step(prompt=caption, output="prompt_embeds")[0]}

    def run(self, pipeline, pictures, **options):
        pipeline(image=list(pictures) or None, **options)

    def in_single_file(self, denoiser):
        """As its makers publish it."""
        tensors = {"repa_projectors.image.0.weight": torch.zeros(2, 2)}
        for key, tensor in denoiser.state_dict().items():
            if key == "norm_out.linear.weight":
                tensor = torch.cat(tensor.chunk(2)[::-1])
            for ours, theirs in _ORIGINAL.items():
                key = key.replace(ours, theirs)
            tensors[key] = tensor
        return tensors


class Distilled(Base):
    kind, parameters = "flux3-distilled", None
    pipeline_class = "Flux3DistilledModularPipeline"
    references = ((48, 32), (32, 64))

    def in_single_file(self, denoiser):
        """As it is repacked for ComfyUI, with the three projections in one."""
        tensors = super().in_single_file(denoiser)
        for block in [key.partition("q_proj")[0] for key in tensors if "q_proj" in key]:
            parts = [tensors.pop(f"{block}{each}_proj.weight") for each in "qkv"]
            tensors[f"{block}qkv.weight"] = torch.cat(parts)
        return tensors
