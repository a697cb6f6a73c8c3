"""Wan's two VAEs, and Qwen-Image's two, which are made like them.

diffusers' converter knows only the block numbers of Wan2.1's, so the names are here.
"""

import inspect
import re
from typing import Any

from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.conversion import renamed
from stoker_worker.weights.single_files.layout import VAE_INSIDE, FileLayout, OtherNetwork, count

# The normalisation is in Wan's source code, not in its checkpoints. Qwen-Image keeps Wan2.1's.
_WAN21_MEAN = [-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508]
_WAN21_MEAN += [0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921]
_WAN21_STD = [2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743]
_WAN21_STD += [3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160]
_WAN22_MEAN = [-0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557]
_WAN22_MEAN += [-0.1382, 0.0542, 0.2813, 0.0891, 0.1570, -0.0098, 0.0375, -0.1825]
_WAN22_MEAN += [-0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502]
_WAN22_MEAN += [-0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230]
_WAN22_MEAN += [-0.0313, -0.1649, 0.0117, 0.0723, -0.2839, -0.2083, -0.0520, 0.3748]
_WAN22_MEAN += [0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667]
_WAN22_STD = [0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013]
_WAN22_STD += [0.8158, 1.0344, 0.5894, 1.0901, 0.6885, 0.6165, 0.8454, 0.4978]
_WAN22_STD += [0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659]
_WAN22_STD += [0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093]
_WAN22_STD += [0.5709, 0.6065, 0.6415, 0.4944, 0.5726, 1.2042, 0.5458, 1.6887]
_WAN22_STD += [0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744]

_NAMES = {
    r"^conv1": "quant_conv",
    r"^conv2": "post_quant_conv",
    r"coder\.conv1": "coder.conv_in",
    r"head\.0": "norm_out",
    r"head\.2": "conv_out",
    r"middle\.0": "mid_block.resnets.0",
    r"middle\.1": "mid_block.attentions.0",
    r"middle\.2": "mid_block.resnets.1",
    r"residual\.0": "norm1",
    r"residual\.2": "conv1",
    r"residual\.3": "norm2",
    r"residual\.6": "conv2",
    r"\.shortcut": ".conv_shortcut",
    # Wan2.2 groups its blocks by stage.
    r"(down|up)samples\.(\d+)\.\1samples\.\d+\.(?=resample|time_conv)": r"\1_blocks.\2.\1sampler.",
    r"(down|up)samples\.(\d+)\.\1samples": r"\1_blocks.\2.resnets",
    r"downsamples": "down_blocks",
}
_DOWNSAMPLER = r"(encoder\.down_blocks\.(\d+)(?:\.downsampler)?)\.resample\.1\.weight"
_WAN22_PATCH = 2
_RGB, _RGBA = 3, 4


def _convert(tensors: Tensors) -> Tensors:
    tensors = renamed(tensors, _NAMES)
    blocks = _blocks_per_stage(tensors) + 1  # the decoder has one more

    def up_block(match: re.Match[str]) -> str:
        stage, place = divmod(int(match[1]), blocks + 1)
        return f"up_blocks.{stage}.{f'resnets.{place}' if place < blocks else 'upsamplers.0'}"

    return renamed(tensors, {r"upsamples\.(\d+)": up_block})


def _downsamplers(tensors: Tensors) -> list[str]:
    found = [match for key in tensors if (match := re.fullmatch(_DOWNSAMPLER, key))]
    return [match[1] for match in sorted(found, key=lambda match: int(match[2]))]


def _blocks_per_stage(tensors: Tensors) -> int:
    blocks = count(tensors, r"encoder\.down_blocks\.(.+)\.norm1\.gamma")
    return blocks // (len(_downsamplers(tensors)) + 1)


def _sizes(tensors: Tensors, inputs: int) -> dict[str, Any]:
    """`tensors` have diffusers' names. The count of input channels tells the four VAEs apart."""
    base, found = tensors["encoder.conv_in.weight"].shape[:2]
    if found != inputs:
        raise OtherNetwork(f"its first layer takes {found} channels, not {inputs}")
    channels = len(tensors["post_quant_conv.weight"])
    downsamplers = _downsamplers(tensors)
    widths = [len(tensors[f"{layer}.resample.1.weight"]) for layer in downsamplers]
    widths.append(len(tensors["encoder.norm_out.gamma"]))
    return {
        "base_dim": base,
        "z_dim": channels,
        "dim_mult": [width // base for width in widths],
        "num_res_blocks": _blocks_per_stage(tensors),
        "temperal_downsample": [f"{layer}.time_conv.weight" in tensors for layer in downsamplers],
    }


def _residual_sizes(tensors: Tensors, inputs: int, patch: int = 1) -> dict[str, Any]:
    sizes = _sizes(tensors, inputs)
    return sizes | {
        "decoder_base_dim": len(tensors["decoder.conv_in.weight"]) // sizes["dim_mult"][-1],
        "is_residual": True,
        "in_channels": inputs,
        "out_channels": inputs,
        "scale_factor_spatial": patch * 2 ** len(sizes["temperal_downsample"]),
        "scale_factor_temporal": 2 ** sum(sizes["temperal_downsample"]),
    }


def _normalised(sizes: dict[str, Any], mean: list[float], std: list[float]) -> Config:
    channels = sizes["z_dim"]
    if channels > len(mean):
        raise OtherNetwork(f"its latents have {channels} channels, not {len(mean)}")
    return sizes | {"latents_mean": mean[:channels], "latents_std": std[:channels]}


def _wan21_config(tensors: Tensors) -> Config:
    return _normalised(_sizes(_convert(tensors), _RGB), _WAN21_MEAN, _WAN21_STD)


def _wan_config(tensors: Tensors) -> Config:
    named = _convert(tensors)
    if "encoder.down_blocks.0.resnets.0.norm1.gamma" not in named:
        return _wan21_config(tensors)
    sizes = _residual_sizes(named, _RGB * _WAN22_PATCH**2, _WAN22_PATCH)
    return _normalised(sizes | {"patch_size": _WAN22_PATCH}, _WAN22_MEAN, _WAN22_STD)


def _qwen21_convert(tensors: Tensors) -> Tensors:
    """diffusers' convolutions are 2D. A file may keep a time axis of one frame."""
    return {
        key: tensor.squeeze(2) if tensor.ndim == 5 else tensor
        for key, tensor in _convert(tensors).items()
    }


def _qwen21_config(tensors: Tensors) -> Config:
    from diffusers import AutoencoderKLQwenImage21

    published = inspect.signature(AutoencoderKLQwenImage21).parameters
    sizes = _residual_sizes(_convert(tensors), _RGBA)
    return _normalised(sizes, published["latents_mean"].default, published["latents_std"].default)


LAYOUTS = {
    "AutoencoderKLWan": FileLayout(_wan_config, _convert, VAE_INSIDE),
    "AutoencoderKLQwenImage": FileLayout(_wan21_config, _convert, VAE_INSIDE),
    "AutoencoderKLQwenImage21": FileLayout(_qwen21_config, _qwen21_convert, VAE_INSIDE),
}
