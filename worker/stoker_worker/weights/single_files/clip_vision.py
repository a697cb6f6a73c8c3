"""The vision half of the CLIP that Wan publishes with its image-to-video models."""

import math

from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.conversion import renamed
from stoker_worker.weights.single_files.layout import FileLayout, count, split_in_three

_NAMES = {
    r"^visual\.head": "visual_projection.weight",
    r"^visual\.": "vision_model.",
    r"cls_embedding": "embeddings.class_embedding",
    r"pos_embedding": "embeddings.position_embedding.weight",
    r"patch_embedding": "embeddings.patch_embedding",
    r"pre_norm": "pre_layrnorm",
    r"post_norm": "post_layernorm",
    r"transformer": "encoder.layers",
    r"\.norm(\d)": r".layer_norm\1",
    r"\.attn\.proj": ".self_attn.out_proj",
    r"\.mlp\.0": ".mlp.fc1",
    r"\.mlp\.2": ".mlp.fc2",
}


def _config(tensors: Tensors) -> Config:
    width, _, _, patch = tensors["visual.patch_embedding.weight"].shape
    return {
        "hidden_size": width,
        "intermediate_size": len(tensors["visual.transformer.0.mlp.0.weight"]),
        "num_hidden_layers": count(tensors, r"visual\.transformer\.(\d+)"),
        "num_attention_heads": 16,  # ViT-H/14's; no shape tells it
        "hidden_act": "gelu",
        "patch_size": patch,
        "image_size": patch * math.isqrt(tensors["visual.pos_embedding"].shape[1] - 1),
        "projection_dim": tensors["visual.head"].shape[1],
    }


def _convert(tensors: Tensors) -> Tensors:
    visual = {key: tensor for key, tensor in tensors.items() if key.startswith("visual.")}
    visual["visual.cls_embedding"] = visual["visual.cls_embedding"][0, 0]
    visual["visual.pos_embedding"] = visual["visual.pos_embedding"][0]
    visual["visual.head"] = visual["visual.head"].T
    return renamed(split_in_three(visual, ".attn.to_qkv.", ".self_attn.{}_proj."), _NAMES)


LAYOUTS = {
    "CLIPVisionModelWithProjection": FileLayout(_config, _convert, beside=r"textual\.|log_scale")
}
