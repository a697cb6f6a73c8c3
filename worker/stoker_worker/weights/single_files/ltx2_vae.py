"""The video VAEs of LTX-2 and LTX-2.3, in the original layout or diffusers'."""

from typing import Any

from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.conversion import diffusers_converter, renamed
from stoker_worker.weights.single_files.layout import VAE_INSIDE, FileLayout, OtherNetwork, count

# diffusers' converter stops at LTX-2's three stages.
_FOURTH_STAGE = {r"up_blocks\.7": "up_blocks.3.upsamplers.0", r"up_blocks\.8": "up_blocks.3"}
# How many cells each of the encoder's stages folds into one.
_DOWNSAMPLING = [("spatial", 4), ("temporal", 2), ("spatiotemporal", 8), ("spatiotemporal", 8)]
# What no shape tells, by the count of the decoder's stages: LTX-2 has three, LTX-2.3 four.
_DECODERS: dict[int, dict[str, Any]] = {
    3: {
        "upsample_type": ["spatiotemporal"] * 3,
        "upsample_residual": [True] * 3,
        "upsample_factor": [2, 2, 2],
        "decoder_spatial_padding_mode": "reflect",
    },
    4: {
        "upsample_type": ["spatiotemporal", "spatiotemporal", "temporal", "spatial"],
        "upsample_residual": [False] * 4,
        "upsample_factor": [2, 2, 1, 2],
        "decoder_spatial_padding_mode": "zeros",
    },
}


def _convert(tensors: Tensors) -> Tensors:
    if "latents_mean" in tensors:
        return tensors
    return renamed(diffusers_converter("AutoencoderKLLTX2Video")(dict(tensors)), _FOURTH_STAGE)


def _config(tensors: Tensors) -> Config:
    tensors = _convert(tensors)
    channels = len(tensors["latents_mean"])
    if any("time_embedder" in key for key in tensors):
        raise OtherNetwork("its decoder takes a timestep, as that of the first LTX-Video does")
    stages = count(tensors, r"decoder\.up_blocks\.(\d+)")
    if stages not in _DECODERS:
        raise OtherNetwork(f"its decoder has {stages} convolutional stages, not 3 or 4")
    down = [f"encoder.down_blocks.{stage}" for stage in range(len(_DOWNSAMPLING))]
    up = [f"decoder.up_blocks.{stage}" for stage in reversed(range(stages))]

    def depths(blocks: list[str]) -> list[int]:
        return [count(tensors, rf"{block}\.resnets\.(\d+)") for block in blocks]

    return {
        "latent_channels": channels,
        "block_out_channels": [
            len(tensors[f"{block}.downsamplers.0.conv.conv.weight"]) * cells
            for block, (_, cells) in zip(down, _DOWNSAMPLING, strict=True)
        ],
        "layers_per_block": depths([*down, "encoder.mid_block"]),
        "downsample_type": [kind for kind, _ in _DOWNSAMPLING],
        "spatio_temporal_scaling": [True] * len(down),
        "decoder_block_out_channels": [
            tensors[f"{block}.upsamplers.0.conv.conv.weight"].shape[1] for block in up
        ],
        "decoder_layers_per_block": depths([*up, "decoder.mid_block"]),
        "decoder_spatio_temporal_scaling": [True] * stages,
        "decoder_inject_noise": [False] * (stages + 1),
        **_DECODERS[stages],
        "decoder_causal": False,
        "patch_size": 4,
        "patch_size_t": 1,
        "scaling_factor": 1.0,
        "spatial_compression_ratio": 32,
        "temporal_compression_ratio": 8,
    }


_UNUSED_STATISTICS = r"per_channel_statistics\.(channel|mean-of-stds)"
LAYOUTS = {"AutoencoderKLLTX2Video": FileLayout(_config, _convert, VAE_INSIDE, _UNUSED_STATISTICS)}
