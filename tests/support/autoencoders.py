"""diffusers' VAEs with seeded weights. They are narrow and shallow, but have the published
options, compression and latent channels. Keywords replace entries of a config."""

from functools import partial
from types import SimpleNamespace

import diffusers
import torch

from stoker_worker.autoencoders import autoencoder_of


def seeded(model_class, **config):
    """Norms and statistics start as the identity, which would hide one that is ignored."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        vae = model_class(**config).eval().requires_grad_(False)
        for name, tensor in vae.state_dict().items():
            if "norm" in name:
                tensor.add_(0.2 * torch.randn_like(tensor))
            elif name in ("bn.running_mean", "latents_mean"):
                tensor.uniform_(-0.5, 0.5)
            elif name in ("bn.running_var", "latents_std"):
                tensor.uniform_(0.3, 2.0)
    return vae


def kl_vae(**config):
    """Stable Diffusion's: 8 ×, 4 channels."""
    config = {"block_out_channels": [8, 8, 16, 16], "norm_num_groups": 4} | config
    blocks = len(config["block_out_channels"])
    return seeded(
        diffusers.AutoencoderKL,
        down_block_types=["DownEncoderBlock2D"] * blocks,
        up_block_types=["UpDecoderBlock2D"] * blocks,
        **config,
    )


def flux2_vae(**config):
    """8 ×, 32 channels."""
    tiny = {"block_out_channels": [8, 8, 16, 16], "norm_num_groups": 4, "layers_per_block": 1}
    return seeded(diffusers.AutoencoderKLFlux2, **tiny | config)


def qwen_image_vae(**config):
    """8 ×, 16 channels. The class's default statistics are the published ones."""
    return seeded(diffusers.AutoencoderKLQwenImage, **{"base_dim": 8, "num_res_blocks": 1} | config)


def qwen_image21_vae(**config):
    """RGBA, 16 ×, 64 channels. The class has statistics by default."""
    tiny = {"base_dim": 4, "decoder_base_dim": 6, "num_res_blocks": 1}
    return seeded(diffusers.AutoencoderKLQwenImage21, **tiny | config)


def wan21_vae(**config):
    """8 × in space, 4 × in time, 16 channels. The class has statistics by default."""
    return seeded(diffusers.AutoencoderKLWan, **{"base_dim": 8, "num_res_blocks": 1} | config)


def wan22_vae(**config):
    """That of TI2V-5B: 16 × in space, 4 × in time, 48 channels."""
    draws = torch.rand(2, 48, generator=torch.Generator().manual_seed(0))
    options = {
        "decoder_base_dim": 12,
        "z_dim": 48,
        "is_residual": True,
        "patch_size": 2,
        "in_channels": 12,
        "out_channels": 12,
        "scale_factor_spatial": 16,
        "latents_mean": (draws[0] - 0.5).tolist(),
        "latents_std": (0.4 + draws[1]).tolist(),
    }
    return wan21_vae(**options | config)


def ltx2_vae(**config):
    """32 × in space, 8 × in time, 128 channels. It decodes nothing under 64 pixels a side."""
    options = {
        "block_out_channels": [16, 16, 32, 32],
        "decoder_block_out_channels": [16, 32, 64],
        "layers_per_block": [1, 1, 1, 1, 1],
        "decoder_layers_per_block": [1, 1, 1, 1],
        "decoder_causal": False,
        "spatial_compression_ratio": 32,
        "temporal_compression_ratio": 8,
    }
    return seeded(diffusers.AutoencoderKLLTX2Video, **options | config)


def autoencoder_for(vae):
    """Stoker's Autoencoder for a model in memory. It has no files to read statistics from."""
    return autoencoder_of(SimpleNamespace(class_name=type(vae).__name__, config=vae.config))


_KL_WIDTHS = {"block_out_channels": [128, 256, 512, 512], "norm_num_groups": 32}
# Those with a fast path, with their encoders at the published width and depth.
FULL_SIZE = {
    "image": partial(kl_vae, **_KL_WIDTHS, layers_per_block=2),
    "flux2": partial(flux2_vae, **_KL_WIDTHS, layers_per_block=2),
    "qwen-image": partial(qwen_image_vae, base_dim=96, num_res_blocks=2),
    "qwen-image-2.1": partial(qwen_image21_vae, base_dim=96, num_res_blocks=2),
    "wan": partial(wan21_vae, base_dim=96, num_res_blocks=2),
    "wan2.2": partial(wan22_vae, base_dim=160, num_res_blocks=2),
}
