"""The VAE encoders alone, beside diffusers: full-size networks with seeded weights."""

import argparse
import copy
from functools import partial

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, AutoencoderKLWan

from common import interleaved, print_comparison
from stoker_worker.autoencoders.fast.image import ImageEncoder
from stoker_worker.autoencoders.fast.wan import WanEncoder
from stoker_worker.runtime.device import compute_dtype
from support.checks import relative_error

# Frames or images, height, width.
SHAPES = {
    ("wan", "cpu"): ["17x64x64", "33x96x128", "1x192x192"],
    ("wan", "cuda"): ["81x480x832", "33x720x1280", "17x256x256"],
    ("image", "cpu"): ["1x256x384", "4x128x128"],
    ("image", "cuda"): ["4x1024x1024", "4x832x1216", "8x512x512"],
}


def full_size_vae(family):
    torch.manual_seed(0)
    if family == "wan":
        return AutoencoderKLWan().eval()
    return AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
    ).eval()


def diffusers_encode(vae, pixels):
    x = (pixels.movedim(-1, 1) / 127.5 - 1).to(vae.dtype).contiguous()
    if isinstance(vae, AutoencoderKLWan):
        return vae.encode(x.transpose(0, 1)[None]).latent_dist.mean[0]
    return vae.encode(x).latent_dist.parameters


def compare(vae, dtype, shape, arguments):
    count, height, width = map(int, shape.split("x"))
    coarse = torch.rand(1, 3, max(1, count // 2), height // 8, width // 8, device=vae.device)
    smooth = F.interpolate(coarse, (count, height, width), mode="trilinear")
    pixels = (smooth[0] * 255).byte().permute(1, 2, 3, 0).contiguous()
    peer = torch.nn.Module.to(copy.deepcopy(vae), dtype)
    encoders = {
        "stoker": (WanEncoder if arguments.family == "wan" else ImageEncoder)(vae, dtype),
        "diffusers": partial(diffusers_encode, peer),
    }
    if arguments.compile:
        compiled = copy.deepcopy(peer)
        compiled.encoder.compile(dynamic=False)
        encoders["diffusers, compiled"] = partial(diffusers_encode, compiled)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = diffusers_encode(vae, pixels)
    errors = {name: relative_error(run(pixels), expected) for name, run in encoders.items()}
    contenders = {name: partial(run, pixels) for name, run in encoders.items()}
    seconds = interleaved(contenders, arguments.rounds, vae.device)
    print_comparison(f"{arguments.family} {shape}, {dtype}", seconds)
    print("  error against fp32:", ", ".join(f"{name} {e:.1e}" for name, e in errors.items()))


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=["wan", "image"], nargs="?", default="wan")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--shapes", nargs="+", metavar="NxHxW")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    arguments = parser.parse_args()
    vae = full_size_vae(arguments.family).to(arguments.device)
    for shape in arguments.shapes or SHAPES[arguments.family, arguments.device]:
        compare(vae, compute_dtype(vae.device), shape, arguments)


if __name__ == "__main__":
    main()
