"""The VAE encoders alone, beside diffusers: full-size networks with seeded weights.

diffusers runs in both memory layouts, and the faster one is the one to beat. On a busy machine,
pass --cpu-time, which takes one thread and leaves out the time that it waits for a core.
"""

import argparse
import copy
import os
import sys
import time
from functools import partial

import torch
import torch.nn.functional as F

from common import interleaved, print_comparison
from stoker_agent import heap
from stoker_worker.runtime.device import compute_dtype, true_fp32, tune_cpu
from support.autoencoders import FULL_SIZE, autoencoder_for
from support.checks import relative_error

# Frames or photos, height, width.
PHOTO_SHAPES = {
    "cpu": ["1x256x384", "4x128x128"],
    "cuda": ["4x1024x1024", "4x832x1216", "8x512x512"],
}
CLIP_SHAPES = {
    ("wan", "cpu"): ["17x64x64", "33x96x128", "1x192x192"],
    ("wan", "cuda"): ["81x480x832", "33x720x1280", "17x256x256"],
    ("wan2.2", "cpu"): ["17x128x128", "1x256x384"],
    ("wan2.2", "cuda"): ["121x704x1280", "81x480x832", "17x256x256"],
}


def channels_last(autoencoder, vae, dtype):
    """diffusers' encoder with its kernels and its input in that layout."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}

    def relaid(tensor):
        return tensor.contiguous(memory_format=layouts.get(tensor.ndim, torch.contiguous_format))

    vae = torch.nn.Module.to(copy.deepcopy(vae), dtype)
    for parameter in vae.parameters():
        parameter.data = relaid(parameter.data)
    vae.encoder.register_forward_pre_hook(lambda _, inputs: (relaid(inputs[0]), *inputs[1:]))
    return autoencoder.reference_encoder(vae, dtype)


def encoders_of(vae, dtype, compiled):
    autoencoder = autoencoder_for(vae)
    encoders = {
        "stoker": autoencoder.fast_encoder(vae, dtype),
        "diffusers": autoencoder.reference_encoder(vae, dtype),
        "diffusers, channels last": channels_last(autoencoder, vae, dtype),
    }
    if compiled:
        peer = torch.nn.Module.to(copy.deepcopy(vae), dtype)
        peer.encoder.compile(dynamic=False)
        encoders["diffusers, compiled"] = autoencoder.reference_encoder(peer, dtype)
    return encoders


def cpu_seconds(contenders, rounds):
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            start = time.process_time()
            work()
            seconds[name].append(time.process_time() - start)
    return seconds


def compare(name, vae, shape, arguments):
    autoencoder, dtype = autoencoder_for(vae), compute_dtype(vae.device)
    count, height, width = map(int, shape.split("x"))
    coarse = torch.rand(1, 3, max(1, count // 2), height // 8, width // 8, device=vae.device)
    smooth = F.interpolate(coarse, (count, height, width), mode="trilinear")
    frames = (smooth[0] * 255).byte().permute(1, 2, 3, 0).contiguous()
    pixels = frames[None] if autoencoder.temporal > 1 else frames[:, None]

    encoders = encoders_of(vae, dtype, arguments.compile)
    with true_fp32():
        expected = autoencoder.reference_encoder(vae, torch.float32)(pixels)
    errors = {each: relative_error(run(pixels), expected) for each, run in encoders.items()}
    contenders = {each: partial(run, pixels) for each, run in encoders.items()}
    if arguments.cpu_time:
        seconds = cpu_seconds(contenders, arguments.rounds)
    else:
        seconds = interleaved(contenders, arguments.rounds, vae.device)
    print_comparison(f"{name} {shape}, {dtype}", seconds)
    print("  error against fp32:", "; ".join(f"{each} {e:.1e}" for each, e in errors.items()))


def use_a_workers_allocator():
    """Every contender gains from it. glibc takes its settings only as a program starts."""
    if "GLIBC_TUNABLES" not in os.environ:
        heap.prepare_for_new_processes()
        os.execv(sys.executable, sys.orig_argv)
    tune_cpu()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vae", choices=[*FULL_SIZE, "all"], nargs="?", default="wan")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--shapes", nargs="+", metavar="NxHxW")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("--cpu-time", action="store_true", help="the CPU time of one thread")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        use_a_workers_allocator()
    if arguments.cpu_time:
        torch.set_num_threads(1)
    for name in FULL_SIZE if arguments.vae == "all" else [arguments.vae]:
        vae = FULL_SIZE[name]().to(arguments.device)
        usual = CLIP_SHAPES.get((name, arguments.device), PHOTO_SHAPES[arguments.device])
        for shape in arguments.shapes or usual:
            compare(name, vae, shape, arguments)


if __name__ == "__main__":
    main()
