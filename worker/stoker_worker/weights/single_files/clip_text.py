"""CLIP's text encoders, under transformers' names or OpenCLIP's, alone or inside a checkpoint."""

from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.conversion import renamed
from stoker_worker.weights.single_files.layout import FileLayout, count, split_in_three

# To the names of a CLIPTextModel. Those that transformers wrote only lose their prefix.
_NAMES = {
    r"^text_model\.": "",
    r"^token_embedding": "embeddings.token_embedding",
    r"^positional_embedding$": "embeddings.position_embedding.weight",
    r"^ln_final": "final_layer_norm",
    r"^transformer\.resblocks": "encoder.layers",
    r"\.ln_(\d)": r".layer_norm\1",
    r"\.attn\.": ".self_attn.",
    r"\.c_fc": ".fc1",
    r"\.c_proj": ".fc2",
}
_LAYER = r"encoder\.layers\.(\d+)"
# The vision half, and constants. Merging tools turn position_ids into floats.
_BESIDE = (
    r"(vision_model|visual)\.|visual_projection|logit_scale|attn_mask|.*\.position_ids$"
    r"|input_resolution|context_length|vocab_size"
)
_FIRST_INSIDE = (
    r"(cond_stage_model|conditioner\.embedders\.0|text_encoders\.clip_l)\.(transformer|model)\."
)
_SECOND_INSIDE = r"(conditioner\.embedders\.1|text_encoders\.clip_g)\.(transformer|model)\."
_HEAD_WIDTH = 64  # in every published size
_VIT_L_LAYERS, _VIT_H_LAYERS = 12, 24


def _select(tensors: Tensors) -> Tensors:
    return renamed(tensors, _NAMES)


def _select_as_sd_reads_it(tensors: Tensors) -> Tensors:
    """Stable Diffusion 2 stops before ViT-H's last layer, which its pipelines so leave out."""
    tensors = _select(tensors)
    if count(tensors, _LAYER) != _VIT_H_LAYERS:
        return tensors
    last = f"encoder.layers.{_VIT_H_LAYERS - 1}."
    return {key: tensor for key, tensor in tensors.items() if not key.startswith(last)}


def _config(tensors: Tensors) -> Config:
    vocabulary, width = tensors["embeddings.token_embedding.weight"].shape
    layers = count(tensors, _LAYER)
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": len(tensors["encoder.layers.0.mlp.fc1.weight"]),
        "num_hidden_layers": layers,
        "num_attention_heads": max(1, width // _HEAD_WIDTH),
        "max_position_embeddings": len(tensors["embeddings.position_embedding.weight"]),
        # OpenAI's ViT-L approximates GELU. The deeper ViT-H and ViT-bigG, from OpenCLIP, do not.
        "hidden_act": "quick_gelu" if layers <= _VIT_L_LAYERS else "gelu",
        # As in the published configs. transformers then pools at the highest id, the end token.
        "bos_token_id": 0,
        "eos_token_id": 2,
    }


def _convert(tensors: Tensors) -> Tensors:
    return split_in_three(tensors, ".in_proj_", ".{}_proj.")


def _projected_config(tensors: Tensors) -> Config:
    projection = _projected_convert(tensors)["text_projection.weight"]
    return {**_config(tensors), "projection_dim": len(projection)}


def _projected_convert(tensors: Tensors) -> Tensors:
    tensors = _convert(tensors)
    if "text_projection" in tensors:  # OpenCLIP multiplies by it from the other side
        tensors["text_projection.weight"] = tensors.pop("text_projection").T.contiguous()
    return renamed(tensors, {r"^(?!text_projection)": "text_model."})


LAYOUTS = {
    "CLIPTextModel": FileLayout(
        _config, _convert, _FIRST_INSIDE, f"{_BESIDE}|text_projection", _select_as_sd_reads_it
    ),
    "CLIPTextModelWithProjection": FileLayout(
        _projected_config, _projected_convert, _SECOND_INSIDE, _BESIDE, _select
    ),
}
