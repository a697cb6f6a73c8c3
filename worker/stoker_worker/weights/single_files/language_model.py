"""The language models that newer families read captions with, as ComfyUI's files hold them.

What no shape tells is as in the published models. Sizes that share an architecture share it.
"""

from collections.abc import Callable
from typing import Any

from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.language_models import LAYER, with_common_names
from stoker_worker.weights.single_files.layout import FileLayout, OtherNetwork, count

_FIRST = "language_model.layers.0"
# Which of these a layer has tells the architectures apart.
_QUERY_BIAS, _QUERY_NORM = "self_attn.q_proj.bias", "self_attn.q_norm.weight"
_FEED_FORWARD_NORM = "pre_feedforward_layernorm.weight"
_USUAL_HEAD_WIDTH = 128
_QWEN_VISION_HEADS = 16
# The vision blocks whose outputs Qwen3-VL adds to its first layers, by the count of blocks.
_DEEPSTACK = {24: [5, 11, 17], 27: [8, 16, 24]}
_QWEN3_LAYERS = {1024: 28, 2048: 28, 2560: 36, 4096: 36}


def _sizes(tensors: Tensors, marks: set[str], published_layers: dict[int, int]) -> dict[str, Any]:
    """A file may leave out the last layers. The config counts them, by the model's width."""
    vocabulary, width = tensors["language_model.embed_tokens.weight"].shape
    for mark in (_QUERY_BIAS, _QUERY_NORM, _FEED_FORWARD_NORM):
        if (f"{_FIRST}.{mark}" in tensors) != (mark in marks):
            raise OtherNetwork(f"its layers have {'no ' * (mark in marks)}{mark}")
    head = len(tensors[f"{_FIRST}.{_QUERY_NORM}"]) if _QUERY_NORM in marks else _USUAL_HEAD_WIDTH
    queries, keys = (len(tensors[f"{_FIRST}.self_attn.{each}_proj.weight"]) for each in "qk")
    if queries % head or keys % head:
        raise OtherNetwork(f"its attention heads are not {head} wide")
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": len(tensors[f"{_FIRST}.mlp.up_proj.weight"]),
        "num_hidden_layers": max(count(tensors, LAYER), published_layers.get(width, 0)),
        "num_attention_heads": queries // head,
        "num_key_value_heads": keys // head,
        "head_dim": head,
        "rms_norm_eps": 1e-6,
    }


def _rope(theta: float, **settings: Any) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": theta, **settings}


def _qwen3(tensors: Tensors) -> Config:
    sizes = _sizes(tensors, {_QUERY_NORM}, _QWEN3_LAYERS)
    if any(key.startswith("visual.") for key in tensors):
        raise OtherNetwork("it has a vision tower, so it is Qwen3-VL")
    return sizes | {"rope_parameters": _rope(1e6), "max_position_embeddings": 40960}


def _qwen3_vl(tensors: Tensors) -> Config:
    text = _sizes(tensors, {_QUERY_NORM}, _QWEN3_LAYERS | {5120: 64})
    if "visual.pos_embed.weight" not in tensors:  # the two differ in no shape of their layers
        raise OtherNetwork("it has no vision tower, so it is Qwen3")
    vision = _qwen_vision(tensors, "linear_fc1")
    if vision["depth"] not in _DEEPSTACK:
        raise OtherNetwork(f"its vision tower has {vision['depth']} blocks, not 24 or 27")
    rope = _rope(5e6, mrope_section=[24, 20, 20], mrope_interleaved=True)
    vision["num_position_embeddings"] = len(tensors["visual.pos_embed.weight"])
    vision["deepstack_visual_indexes"] = _DEEPSTACK[vision["depth"]]
    return {
        "text_config": text | {"rope_parameters": rope, "max_position_embeddings": 262144},
        "vision_config": vision,
    }


def _qwen2_5_vl(tensors: Tensors) -> Config:
    text = _sizes(tensors, {_QUERY_BIAS}, {2048: 36, 3584: 28})
    rope = _rope(1e6, mrope_section=[16, 24, 24])
    config = {"text_config": text | {"rope_parameters": rope, "max_position_embeddings": 128000}}
    if any(key.startswith("visual.") for key in tensors):
        config["vision_config"] = _qwen_vision(tensors, "up_proj") | {"tokens_per_second": 2}
    return config


def _qwen_vision(tensors: Tensors, feed_forward: str) -> dict[str, Any]:
    width, _, frames, patch, _ = tensors["visual.patch_embed.proj.weight"].shape
    return {
        "depth": count(tensors, r"visual\.blocks\.(\d+)"),
        "hidden_size": width,
        "intermediate_size": len(tensors[f"visual.blocks.0.mlp.{feed_forward}.weight"]),
        "num_heads": _QWEN_VISION_HEADS,
        "patch_size": patch,
        "temporal_patch_size": frames,
        "out_hidden_size": tensors["language_model.embed_tokens.weight"].shape[1],
    }


def _mistral3(tensors: Tensors) -> Config:
    text = _sizes(tensors, set(), {5120: 40}) | {
        "model_type": "mistral",
        "rms_norm_eps": 1e-5,
        "rope_parameters": _rope(1e9),
        "sliding_window": None,
        "max_position_embeddings": 131072,
    }
    return {"text_config": text}


def _gemma3(tensors: Tensors) -> Config:
    if f"{_FIRST}.layer_scalar" in tensors:
        raise OtherNetwork("it is Gemma 4, which is read only from a pipeline's folder")
    text = _sizes(tensors, {_QUERY_NORM, _FEED_FORWARD_NORM}, {2560: 34, 3840: 48, 5376: 62})
    rope = {
        "sliding_attention": _rope(1e4),
        "full_attention": _rope(1e6, rope_type="linear", factor=8.0),
    }
    # Only the 27B model scales its queries by something other than the head's width.
    text["query_pre_attn_scalar"] = 168 if text["hidden_size"] == 5376 else text["head_dim"]
    return {"text_config": text | {"rope_parameters": rope, "sliding_window": 1024}}


def _layout(config: Callable[[Tensors], Config]) -> FileLayout:
    inside = r"text_encoders\.(qwen|mistral|gemma)\w+\.transformer\."
    tokenizers = r"spiece_model|tekken_model|tokenizer_json"
    return FileLayout(config, dict, inside, tokenizers, with_common_names)


LAYOUTS = {
    "Qwen2_5_VLForConditionalGeneration": _layout(_qwen2_5_vl),
    "Qwen3ForCausalLM": _layout(_qwen3),
    "Qwen3Model": _layout(_qwen3),
    "Qwen3VLForConditionalGeneration": _layout(_qwen3_vl),
    "Qwen3VLModel": _layout(_qwen3_vl),
    "Mistral3ForConditionalGeneration": _layout(_mistral3),
    "Gemma3ForConditionalGeneration": _layout(_gemma3),
}
