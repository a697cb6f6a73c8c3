"""Encoders published as one file with no config, such as Wan's original checkpoints.

Each layout takes the config from the tensors' shapes, and gives them the library's names.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from stoker_api.protocol import BadInput
from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.conversion import converted
from stoker_worker.weights.loading import read_tensors
from stoker_worker.weights.location import ModelSource
from stoker_worker.weights.quantisation import Stored, separate_scales

# Wan2.1's normalisation is in its source code, not in its checkpoint.
_WAN_MEAN = [-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508]
_WAN_MEAN += [0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921]
_WAN_STD = [2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743]
_WAN_STD += [3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160]

_UMT5_NAMES = {
    r"^token_embedding": "shared",
    r"^norm": "encoder.final_layer_norm",
    r"^blocks": "encoder.block",
    r"\.norm1": ".layer.0.layer_norm",
    r"\.attn\.": ".layer.0.SelfAttention.",
    r"\.pos_embedding\.embedding": ".layer.0.SelfAttention.relative_attention_bias",
    r"\.norm2": ".layer.1.layer_norm",
    r"\.ffn\.gate\.0": ".layer.1.DenseReluDense.wi_0",
    r"\.ffn\.fc1": ".layer.1.DenseReluDense.wi_1",
    r"\.ffn\.fc2": ".layer.1.DenseReluDense.wo",
}
_CLIP_VISION_NAMES = {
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


class _Layout(NamedTuple):
    config: Callable[[Tensors], Config]
    convert: Callable[[Tensors], Tensors]
    beside: str = "$"  # matches the start of the names that are no part of the network


def file_config(class_name: str, source: ModelSource) -> Config:
    with _reading(class_name, source) as (layout, stored):
        return layout.config(stored.weights)


def file_tensors(class_name: str, source: ModelSource, dtype: torch.dtype) -> Tensors:
    """Weights that have scales come scaled, in `dtype`."""
    with _reading(class_name, source) as (layout, stored):
        return converted(stored.scaled(dtype), layout.convert)


def unscaled_file_tensors(class_name: str, source: ModelSource) -> Tensors:
    """Each right but for a factor. It reads no weight, where scaling reads them all."""
    with _reading(class_name, source) as (layout, stored):
        return layout.convert(stored.weights)


def is_scaled(class_name: str, source: ModelSource) -> bool:
    with _reading(class_name, source) as (_, stored):
        return bool(stored.scales)


@contextmanager
def _reading(class_name: str, source: ModelSource) -> Iterator[tuple[_Layout, Stored]]:
    if class_name not in _LAYOUTS:
        message = f"{source.name} is one file, but a {class_name} needs its folder and config.json."
        raise BadInput("ModelIncomplete", message)
    layout, tensors = _LAYOUTS[class_name], read_tensors(source.fetch_weights())
    if class_name.startswith("Autoencoder"):
        tensors = _vae_part(tensors)
    own = {key: tensor for key, tensor in tensors.items() if not re.match(layout.beside, key)}
    try:
        yield layout, separate_scales(own, source.name)
    except KeyError as error:
        message = f"{source.name} is not a checkpoint of {class_name}: it has no {error}."
        raise BadInput("ModelInvalid", message) from error


def _vae_part(tensors: Tensors) -> Tensors:
    """A whole pipeline's checkpoint holds its VAE under a prefix."""
    prefix = r"^(first_stage_model|vae)\."
    inside = {key: tensor for key, tensor in tensors.items() if re.match(prefix, key)}
    return _renamed(inside, {prefix: ""}) or tensors


def _wan_vae_config(tensors: Tensors) -> Config:
    base = len(tensors["encoder.conv1.weight"])
    channels = len(tensors["conv2.weight"])
    widths, in_time, blocks = [], [], 0
    for index in range(_count(tensors, r"encoder\.downsamples\.(\d+)")):
        layer = f"encoder.downsamples.{index}"
        if f"{layer}.resample.1.weight" in tensors:
            widths.append(len(tensors[f"{layer}.resample.1.weight"]))
            in_time.append(f"{layer}.time_conv.weight" in tensors)
        else:
            blocks += f"{layer}.residual.0.gamma" in tensors
    widths.append(len(tensors["encoder.head.0.gamma"]))
    return {
        "base_dim": base,
        "z_dim": channels,
        "dim_mult": [width // base for width in widths],
        "num_res_blocks": blocks // len(widths),
        "temperal_downsample": in_time,
        "latents_mean": _WAN_MEAN[:channels],
        "latents_std": _WAN_STD[:channels],
    }


def _wan_vae_tensors(tensors: Tensors) -> Tensors:
    # diffusers' own converter holds Wan2.1's block numbers; this serves any depth.
    config = _wan_vae_config(tensors)

    def up_block(match: re.Match[str]) -> str:
        stage, place = divmod(int(match[1]), config["num_res_blocks"] + 2)
        layer = f"resnets.{place}" if place <= config["num_res_blocks"] else "upsamplers.0"
        return f"up_blocks.{stage}.{layer}"

    names: dict[str, Any] = {
        r"^conv1": "quant_conv",
        r"^conv2": "post_quant_conv",
        r"coder\.conv1": "coder.conv_in",
        r"head\.0": "norm_out",
        r"head\.2": "conv_out",
        r"downsamples": "down_blocks",
        r"upsamples\.(\d+)": up_block,
        r"middle\.0": "mid_block.resnets.0",
        r"middle\.1": "mid_block.attentions.0",
        r"middle\.2": "mid_block.resnets.1",
        r"residual\.0": "norm1",
        r"residual\.2": "conv1",
        r"residual\.3": "norm2",
        r"residual\.6": "conv2",
        r"shortcut": "conv_shortcut",
    }
    return _renamed(tensors, names)


def _image_vae_config(tensors: Tensors) -> Config:
    channels = tensors["decoder.conv_in.weight"].shape[1]
    stages = range(max(1, _count(tensors, r"encoder\.down\.(\d+)")))
    widths = [len(tensors[f"encoder.down.{stage}.block.0.conv1.weight"]) for stage in stages]
    return {
        "latent_channels": channels,
        "block_out_channels": widths,
        "layers_per_block": _count(tensors, r"encoder\.down\.0\.block\.(\d+)"),
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        "use_quant_conv": "quant_conv.weight" in tensors,
        "use_post_quant_conv": "post_quant_conv.weight" in tensors,
    }


def _image_vae_tensors(tensors: Tensors) -> Tensors:
    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    return convert_ldm_vae_checkpoint(tensors, _image_vae_config(tensors))


def _t5_config(tensors: Tensors) -> Config:
    tensors = _t5_tensors(tensors)
    vocabulary, width = tensors["shared.weight"].shape
    block = "encoder.block.0.layer"
    buckets, heads = tensors[f"{block}.0.SelfAttention.relative_attention_bias.weight"].shape
    return {
        "vocab_size": vocabulary,
        "d_model": width,
        "d_kv": len(tensors[f"{block}.0.SelfAttention.q.weight"]) // heads,
        "d_ff": len(tensors[f"{block}.1.DenseReluDense.wi_0.weight"]),
        "num_heads": heads,
        "num_layers": _count(tensors, r"encoder\.block\.(\d+)"),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
    }


def _t5_tensors(tensors: Tensors) -> Tensors:
    tensors = _renamed(tensors, _UMT5_NAMES)
    return {"encoder.embed_tokens.weight": tensors["shared.weight"], **tensors}


def _clip_vision_config(tensors: Tensors) -> Config:
    width, _, _, patch = tensors["visual.patch_embedding.weight"].shape
    return {
        "hidden_size": width,
        "intermediate_size": len(tensors["visual.transformer.0.mlp.0.weight"]),
        "num_hidden_layers": _count(tensors, r"visual\.transformer\.(\d+)"),
        "num_attention_heads": 16,  # ViT-H/14's; no shape tells it
        "hidden_act": "gelu",
        "patch_size": patch,
        "image_size": patch * math.isqrt(tensors["visual.pos_embedding"].shape[1] - 1),
        "projection_dim": tensors["visual.head"].shape[1],
    }


def _clip_vision_tensors(tensors: Tensors) -> Tensors:
    visual = {key: tensor for key, tensor in tensors.items() if key.startswith("visual.")}
    visual["visual.cls_embedding"] = visual["visual.cls_embedding"][0, 0]
    visual["visual.pos_embedding"] = visual["visual.pos_embedding"][0]
    visual["visual.head"] = visual["visual.head"].T
    for key in [key for key in visual if ".attn.to_qkv." in key]:
        for name, third in zip("qkv", visual.pop(key).chunk(3), strict=True):
            visual[key.replace("attn.to_qkv", f"self_attn.{name}_proj")] = third
    return _renamed(visual, _CLIP_VISION_NAMES)


def _renamed(tensors: Tensors, names: dict[str, Any]) -> Tensors:
    renamed = {}
    for key, tensor in tensors.items():
        for pattern, replacement in names.items():
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    return renamed


def _count(keys: Iterable[str], numbered: str) -> int:
    return len({match[1] for key in keys if (match := re.match(numbered, key))})


_T5 = _Layout(_t5_config, _t5_tensors, "spiece_model")  # ComfyUI's files carry the tokenizer
_LAYOUTS = {
    "AutoencoderKLWan": _Layout(_wan_vae_config, _wan_vae_tensors),
    "AutoencoderKL": _Layout(_image_vae_config, _image_vae_tensors, r"loss\.|model_ema\."),
    "UMT5EncoderModel": _T5,
    "T5EncoderModel": _T5,
    "CLIPVisionModelWithProjection": _Layout(
        _clip_vision_config, _clip_vision_tensors, r"textual\.|log_scale"
    ),
}
