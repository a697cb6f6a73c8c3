import re

import diffusers
import transformers

from support.autoencoders import qwen_image_vae
from support.families.case import Case, qwen3_vl_config, qwen_tokenizer

# From diffusers' names to those of Krea's own code, which ComfyUI keeps.
_OWN_NAMES = {
    r"^img_in": "first",
    r"^time_embed.linear_1": "tmlp.0",
    r"^time_embed.linear_2": "tmlp.2",
    r"^time_mod_proj": "tproj.1",
    r"^txt_in.norm": "txtmlp.0",
    r"^txt_in.linear_1": "txtmlp.1",
    r"^txt_in.linear_2": "txtmlp.3",
    r"^text_fusion": "txtfusion",
    r"^transformer_blocks": "blocks",
    r"^final_layer.scale_shift_table": "last.modulation.lin",
    r"^final_layer": "last",
    r"scale_shift_table": "mod.lin",
    r"to_([qkv])\.": r"w\1.",
    r"to_out.0": "wo",
    r"to_gate": "gate",
    r"norm_([qk])": r"qknorm.\1norm",
    r"\.ff\.": ".mlp.",
    r"norm1": "prenorm",
    r"norm2": "postnorm",
    r"(norm|txtmlp.0).weight": r"\1.scale",
}


class Krea2(Case):
    kind = family = "krea2"
    parameters = {"12B": 12.82}

    def build(self):
        return diffusers.Krea2Pipeline(**self.parts())

    def parts(self, text_layers=36, taps=12):
        return {
            "vae": qwen_image_vae(),
            "text_encoder": transformers.Qwen3VLModel(qwen3_vl_config(text_layers)),
            "tokenizer": qwen_tokenizer(),
            "transformer": diffusers.Krea2Transformer2DModel(
                num_layers=2,
                attention_head_dim=16,
                num_attention_heads=4,
                num_key_value_heads=1,
                intermediate_size=32,
                axes_dims_rope=(4, 6, 6),
                text_hidden_dim=32,
                num_text_layers=taps,
                text_num_attention_heads=2,
                text_num_key_value_heads=2,
                text_intermediate_size=16,
                num_layerwise_text_blocks=1,
                num_refiner_text_blocks=1,
            ),
            "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(
                use_dynamic_shifting=True, max_image_seq_len=6400
            ),
        }

    def text(self, pipeline, caption, references):
        states, mask = pipeline.encode_prompt(caption)
        return {"text_embedding": states[mask]}

    def run(self, pipeline, pictures, **options):
        """The padding is masked, so less of it only saves time."""
        turbo = {"guidance_scale": 0.0} if pipeline.config.is_distilled else {}
        pipeline(max_sequence_length=192, **turbo, **options)

    def in_single_file(self, denoiser):
        tensors = {}
        for key, tensor in denoiser.state_dict().items():
            for pattern, own in _OWN_NAMES.items():
                key = re.sub(pattern, own, key)
            tensors[key] = tensor.flatten() if key.endswith(".mod.lin") else tensor
        spare = tensors["first.weight"].new_zeros(2, 2)  # some files have two that nothing reads
        return tensors | {"last.up.weight": spare, "last.down.weight": spare.clone()}
