"""The image VAEs of Stable Diffusion, FLUX.1 and FLUX.2, in the original layout or diffusers'."""

import torch

from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.conversion import diffusers_converter, renamed
from stoker_worker.weights.single_files.layout import VAE_INSIDE, FileLayout, OtherNetwork, count

# The two layouts' names for a stage's first block.
_FIRST_IN_STAGE = {
    "encoder": ("encoder.down.{}.block.0", "encoder.down_blocks.{}.resnets.0"),
    "decoder": ("decoder.up.{}.block.0", "decoder.up_blocks.{}.resnets.0"),
}
# Early diffusers named the attention's layers otherwise.
_EARLY_NAMES = {r"\.(q)uery\.|\.(k)ey\.|\.(v)alue\.": r".to_\1\2\3.", r"proj_attn": "to_out.0"}
_BESIDE = r"loss\.|model_ema\."


def _select(tensors: Tensors) -> Tensors:
    """FLUX.2's original layout keeps these two layers inside the encoder and the decoder."""
    return renamed(tensors, {r"^(?:en|de)coder\.(?=(post_)?quant_conv)": "", **_EARLY_NAMES})


def _is_original(tensors: Tensors) -> bool:
    return "encoder.conv_norm_out.weight" not in tensors


def _widths(tensors: Tensors, half: str) -> list[int]:
    """From the pixels to the latent."""
    original, in_diffusers = _FIRST_IN_STAGE[half]
    block = original if _is_original(tensors) else in_diffusers
    stages = range(max(1, count(tensors, block.format(r"(\d+)"))))
    widths = [len(tensors[f"{block.format(stage)}.conv1.weight"]) for stage in stages]
    return widths if half == "encoder" or _is_original(tensors) else widths[::-1]


def _shared_config(tensors: Tensors) -> Config:
    channels = tensors["decoder.conv_in.weight"].shape[1]
    widths = _widths(tensors, "encoder")
    return {
        "latent_channels": channels,
        "block_out_channels": widths,
        "layers_per_block": count(tensors, r"encoder\.down(?:_blocks)?\.0\.[a-z]+\.(\d+)\.conv1"),
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        "use_quant_conv": "quant_conv.weight" in tensors,
        "use_post_quant_conv": "post_quant_conv.weight" in tensors,
    }


def _config(tensors: Tensors) -> Config:
    if "bn.running_mean" in tensors:
        raise OtherNetwork("it is FLUX.2's VAE")
    return _shared_config(tensors)


def _convert(tensors: Tensors) -> Tensors:
    if not _is_original(tensors):
        return tensors
    return diffusers_converter("AutoencoderKL")(tensors, _shared_config(tensors))


def _flux2_config(tensors: Tensors) -> Config:
    config = _shared_config(tensors)
    patch = round((len(tensors["bn.running_mean"]) / config["latent_channels"]) ** 0.5)
    return {
        **config,
        "decoder_block_out_channels": _widths(tensors, "decoder"),
        "patch_size": [patch, patch],
        "batch_norm_eps": 1e-4,
    }


def _flux2_convert(tensors: Tensors) -> Tensors:
    statistics = {key: tensor for key, tensor in tensors.items() if key.startswith("bn.")}
    # Only training reads the count of batches, and some files leave it out.
    return {"bn.num_batches_tracked": torch.tensor(0), **statistics, **_convert(tensors)}


LAYOUTS = {
    "AutoencoderKL": FileLayout(_config, _convert, VAE_INSIDE, _BESIDE, _select),
    "AutoencoderKLFlux2": FileLayout(_flux2_config, _flux2_convert, VAE_INSIDE, _BESIDE, _select),
}
