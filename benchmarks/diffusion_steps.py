"""Times LoRA training steps beside plain diffusers + peft loops, on the same weights.

On a CPU the default is PixArt-XL with the SD VAE, beside a loop that encodes as it goes and one
with cached latents. On a GPU: --device cuda --family wan (1.3B), or --family flux.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

from common import interleaved, print_comparison, with_peak_memory
from diffusion_setup import architecture, encode_dataset, random_denoisers, save_encoders
from programs import peer_command
from stoker_worker.runtime.device import tune_cpu
from stoker_worker.train.step import Stepper, Votes
from stoker_worker.train.tasks.diffusion import data
from support.diffusion import build_task

SIZES = {"pixart": (1, 128, 128), "flux": (1, 1024, 1024), "wan": (81, 480, 832)}


def padded_batch(task, batch_size):
    """The dataset's first samples, as diffusers' pipelines would cache them."""
    rows = [task.data[number].read(0)[1] for number in range(batch_size)]
    length = 120 if task.base.family.name == "pixart" else 512
    texts = [row["text_embedding"] for row in rows]
    batch = {
        "latent": torch.stack(
            [task.base.encoder.normalisation.apply(r["vae_latent"]) for r in rows]
        ),
        "text": torch.stack([F.pad(text, (0, 0, 0, length - len(text))) for text in texts]),
    }
    if task.base.family.name == "pixart":
        batch["mask"] = torch.stack([torch.arange(length) < len(text) for text in texts])
    if task.base.family.name == "flux":
        batch["pooled"] = torch.stack([row["pooled_embedding"] for row in rows])
    return batch


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--family", choices=SIZES, default="pixart")
    parser.add_argument("--size", type=int, nargs=3, metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--batch", type=int, help="default: 4 for pixart, else 1")
    parser.add_argument("--layers", type=int, help="fewer than the real model has")
    parser.add_argument("--checkpointing", action="store_true", help="in every loop; wan needs it")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="list the dearest GPU kernels")
    options = parser.parse_args()
    options.size = options.size or SIZES[options.family]
    options.batch = options.batch or (4 if options.family == "pixart" else 1)
    return options


def prepare_task(options, folder):
    family, size = options.family, options.size
    save_encoders(family, folder, full_size_vae=family == "pixart")
    spec = encode_dataset(family, folder, 2 * options.batch, size, options.device)
    spec["diffusion"]["config"] = architecture(family, options.layers)
    spec["training"] = {
        "globalBatchSize": options.batch,
        "steps": 1000,
        "gradientCheckpointing": options.checkpointing,
    }
    if options.device == "cpu":
        tune_cpu()
    streamed = mock.patch.object(data, "_KEPT_BYTES", 0)  # as a large dataset is
    with random_denoisers(options.device), streamed:
        return build_task(spec, options.device)


@contextmanager
def peer_loops(task, options, folder):
    """Each loop's name, and a function that takes its next step."""
    work = {
        "family": options.family,
        "class": task.base.denoiser.model_class.__name__,
        "config": dict(task.base.config),
        "targets": list(task.base.family.lora_targets),
        "checkpointing": options.checkpointing,
        "device": task.context.process.device,
        "dtype": task.context.dtype,
        "batch": padded_batch(task, options.batch),
    }
    torch.save(work, folder / "peer.pt")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(peer_command("diffusion_peer.py"), cwd=folder, **pipes) as peer:

        def answer():
            return peer.stdout.readline().strip() or sys.exit("The peer failed")

        def step(name):
            print(name, file=peer.stdin, flush=True)
            return tuple(map(float, answer().split()))

        yield {f"plain, {name}": partial(step, name) for name in answer().split(",")}


def compare(task, stepper, peers, options):
    steps = itertools.count(1)

    def step():
        return stepper.run(next(steps), lambda: Votes(False, False, False)).loss

    loops = {"stoker": partial(with_peak_memory, step, options.device)} | peers
    for name, loop in loops.items():
        warm_up(name, loop)
    stages = task.context.process.reporter.state["stages"]
    stages.clear()
    size = " x ".join(map(str, options.size))
    title = f"{options.family} LoRA step: batch {options.batch}, {size}"
    title += ", gradient checkpointing" * options.checkpointing
    print_comparison(title, interleaved(loops, options.rounds, options.device))
    print(f"  stoker waited for data {stages['data'] / sum(stages.values()):.2%} of the time")
    if options.profile:
        with torch.profiler.profile() as profile:
            step()
        table = profile.key_averages().table("self_device_time_total", 25, max_name_column_width=70)
        print(table)


def warm_up(name, loop):
    start = time.perf_counter()
    loss, _ = loop()
    line = f"{name}: first step {time.perf_counter() - start:.1f} s, loss {loss:.3f}"
    _, peak = loop()
    print(f"{line}, peak {peak / 2**30:.1f} GiB" if peak else line, flush=True)


def main():
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        task = prepare_task(options, Path(scratch))
        with closing(Stepper(task)) as stepper, peer_loops(task, options, Path(scratch)) as peers:
            compare(task, stepper, peers, options)


if __name__ == "__main__":
    main()
