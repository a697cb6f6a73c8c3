"""Tiny models of the real classes, and their weights as published single files name them.

A file cannot state a head's width or a rotary base, so those are the published models'. The
configs are written as in those models' own config.json.
"""

import re

import torch
import transformers

VOCABULARY = 64
# Qwen's own ids lie beyond a tiny vocabulary, and a file's config cannot name others.
QWEN_TOKENS = {"vision_start": 151652, "vision_end": 151653, "image": 151655}
_TEXT = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 48}
_TEXT |= {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
_TOWER = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"hidden_size": 64, "intermediate_size": 16, "num_heads": 16, "out_hidden_size": 256}


def seeded(build, seed=0):
    """Every weight is random, so that a swap of two norms or biases shows."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = build()
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(0.05 * torch.rand_like(tensor) - 0.025)
    return model.eval()


def tiny_language_model(class_name, seed=0, **text):
    model_class = getattr(transformers, class_name)
    config = _LANGUAGE_CONFIGS[model_class.config_class.model_type](_TEXT | text)
    return seeded(lambda: model_class(model_class.config_class(**config)), seed)


def _qwen3(text):
    return text | {"head_dim": 128, "rms_norm_eps": 1e-6, "rope_theta": 1000000}


def _qwen2_5_vl(text):
    rope = {"type": "mrope", "mrope_section": [16, 24, 24]}
    tower = {"depth": 8, "fullatt_block_indexes": [7, 15, 23, 31], "tokens_per_second": 2}
    return text | {
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000.0,
        "rope_scaling": rope,
        "vision_config": _QWEN_TOWER | tower,
    }


def _qwen3_vl(text):
    rope = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}
    tower = {"depth": 24, "deepstack_visual_indexes": [5, 11, 17], "num_position_embeddings": 16}
    return {
        "text_config": _qwen3(text) | {"rope_theta": 5000000, "rope_scaling": rope},
        "vision_config": _QWEN_TOWER | tower,
        "tie_word_embeddings": True,
    }


def _mistral3(text):
    own = {"model_type": "mistral", "head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None}
    return {
        "text_config": text | own | {"rope_theta": 1000000000.0},
        "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 16},
        "tie_word_embeddings": False,
    }


def _gemma3(text):
    own = {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    return {
        "text_config": text | own | {"num_hidden_layers": 7},  # the sixth attends to everything
        "vision_config": _TOWER | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
    }


_LANGUAGE_CONFIGS = {
    "qwen3": _qwen3,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": _qwen3_vl,
    "mistral3": _mistral3,
    "gemma3": _gemma3,
}


def comfy_language_model(model):
    """Under the names by which ComfyUI recognises each model, with what else its files carry."""
    body = getattr(model, "model", model)
    parts = {"model": getattr(body, "language_model", body)}
    extra = {}
    match model.config.model_type:
        case "qwen2_5_vl":
            parts |= {"visual": body.visual, "lm_head": model.lm_head}
        case "qwen3_vl":
            parts = {"model.language_model": body.language_model, "model.visual": body.visual}
        case "mistral3":
            extra = {"tekken_model": torch.zeros(9, dtype=torch.uint8)}
        case "gemma3":
            parts["vision_model"] = body.vision_tower
            parts["multi_modal_projector"] = body.multi_modal_projector
            extra = {"spiece_model": torch.zeros(9, dtype=torch.uint8)}
    for prefix, part in parts.items():
        extra |= part.state_dict(prefix=f"{prefix}.")
    return extra


def pruned(tensors, layers):
    """Without the later layers and the final norm, as ComfyUI's file for FLUX.2 is."""
    found = {key: re.search(r"model\.layers\.(\d+)", key) for key in tensors}
    return {
        key: tensor
        for key, tensor in tensors.items()
        if not key.endswith("model.norm.weight")
        and not (found[key] and int(found[key][1]) >= layers)
    }


def prefixed(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}
