"""Times LoRA training steps beside plain diffusers + peft loops, on the same weights.

On a CPU the default is PixArt-XL with the SD VAE, beside a loop that encodes as it goes and one
with cached latents. On a GPU: --device cuda --family wan (1.3B), or --family flux.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path
from unittest import mock

import diffusers
import peft
import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from PIL import Image

from common import interleaved, print_comparison
from diffusion_setup import architecture, encode_dataset, random_denoisers, save_encoders
from stoker_worker.device import tune_cpu
from stoker_worker.train.diffusion import data, placement
from stoker_worker.train.step import Stepper, Votes
from support.diffusion import build_task

SIZES = {"pixart": (1, 128, 128), "flux": (1, 1024, 1024), "wan": (81, 480, 832)}


class PlainLoop:
    """As diffusers' training examples go about it, on the task's own frozen weights."""

    def __init__(self, task, batches, checkpointing, adapter_dtype=torch.float32):
        self.family, self.batches, self.dtype = task.base.family.name, batches, task.context.dtype
        self.device = task.context.process.device
        with init_empty_weights():
            self.model = task.base.denoiser_class(**task.base.config)
        frozen = {k: v for k, v in task.model.state_dict().items() if ".lora_" not in k}
        weights = {name.replace(".base_layer", ""): tensor for name, tensor in frozen.items()}
        self.model.load_state_dict(weights, assign=True)
        self.model.to(self.device).requires_grad_(False)
        targets = list(task.base.family.lora_targets)
        peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules=targets), self.model)
        self.trained = [each for each in self.model.parameters() if each.requires_grad]
        for parameter in self.trained:
            parameter.data = parameter.data.to(adapter_dtype)
        placement.unify_gradient_layouts(self.model)  # or cuDNN's attention crashes it
        if checkpointing:
            self.model.enable_gradient_checkpointing()
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-4)
        self.scheduler = diffusers.DDPMScheduler()

    def __call__(self):
        batch = {
            name: each.to(self.device, self.dtype) for name, each in next(self.batches).items()
        }
        with torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            output, target = getattr(self, self.family)(**batch)
        loss = F.mse_loss(output.float(), target.float())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def pixart(self, latent, text, mask):
        noise = torch.randn_like(latent)
        timesteps = torch.randint(1000, (len(latent),), device=self.device)
        noisy = self.scheduler.add_noise(latent, noise, timesteps)
        added = {"resolution": None, "aspect_ratio": None}
        output = self.model(noisy, text, timesteps, added, encoder_attention_mask=mask).sample
        return output[:, :4], noise

    def wan(self, latent, text):
        noisy, sigmas, target = self._flow(latent)
        return self.model(noisy, sigmas * 1000, text).sample, target

    def flux(self, latent, text, pooled):
        flux, (count, _, height, width) = diffusers.FluxPipeline, latent.shape
        ids = flux._prepare_latent_image_ids(
            count, height // 2, width // 2, self.device, self.dtype
        )
        noisy, sigmas, target = self._flow(flux._pack_latents(latent, *latent.shape))
        text_ids, guidance = ids.new_zeros(text.shape[1], 3), torch.ones_like(sigmas)
        return self.model(noisy, text, pooled, sigmas, ids, text_ids, guidance).sample, target

    def _flow(self, latent):
        noise, sigmas = torch.randn_like(latent), torch.randn(len(latent)).sigmoid().to(latent)
        return latent.lerp(noise, sigmas.view(-1, *[1] * (latent.ndim - 1))), sigmas, noise - latent


def encoded_on_the_way(pipeline, photos, batch_size):
    for start in itertools.cycle(range(0, len(photos), batch_size)):
        files = photos[start : start + batch_size]
        pixels = pipeline.image_processor.preprocess([Image.open(file) for file in files])
        captions = [file.with_suffix(".txt").read_text() for file in files]
        with torch.no_grad():
            posterior = pipeline.vae.encode(pixels.to(pipeline.device, pipeline.dtype)).latent_dist
            text, mask, *_ = pipeline.encode_prompt(captions, False, max_sequence_length=120)
        yield {"latent": posterior.sample() * 0.18215, "text": text, "mask": mask}


def cached(task, batch_size):
    """One batch, kept on the device: the best that a cache can do."""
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
    device, dtype = task.context.process.device, task.context.dtype
    return itertools.repeat({name: each.to(device, dtype) for name, each in batch.items()})


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--family", choices=SIZES, default="pixart")
    parser.add_argument("--size", type=int, nargs=3, metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--batch", type=int, help="default: 4 for pixart, else 1")
    parser.add_argument("--layers", type=int, help="fewer than the real model has")
    parser.add_argument("--checkpointing", action="store_true", help="in every loop; wan needs it")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--profile", action="store_true", help="list the dearest GPU kernels")
    return parser.parse_args()


def main(options, folder):
    family, size = options.family, options.size or SIZES[options.family]
    batch_size = options.batch or (4 if family == "pixart" else 1)
    pipeline = save_encoders(family, folder, full_size_vae=family == "pixart")
    spec = encode_dataset(family, folder, 2 * batch_size, size, options.device)
    spec["diffusion"]["config"] = architecture(family, options.layers)
    spec["training"] = {
        "globalBatchSize": batch_size,
        "steps": 1000,
        "gradientCheckpointing": options.checkpointing,
    }
    if options.device == "cpu":
        tune_cpu()  # a process-wide setting, so the plain loops gain from it too
    with (
        random_denoisers(),
        mock.patch.object(data, "_KEPT_BYTES", 0),
    ):  # stream, as a large one does
        task = build_task(spec, options.device)
    stepper, steps = Stepper(task), itertools.count(1)
    loops = {
        "stoker": lambda: stepper.run(next(steps), lambda: Votes(False, False, False)).loss,
        "plain, cached": PlainLoop(task, cached(task, batch_size), options.checkpointing),
    }
    if task.context.dtype == torch.bfloat16:
        batches = cached(task, batch_size)
        loops["plain, bf16 adapters"] = PlainLoop(
            task, batches, options.checkpointing, torch.bfloat16
        )
    if family == "pixart":
        pipeline.to(options.device, task.context.dtype)
        batches = encoded_on_the_way(pipeline, sorted(folder.glob("source/*.jpg")), batch_size)
        loops["plain, encoding"] = PlainLoop(task, batches, options.checkpointing)

    for name, loop in loops.items():
        warm_up(name, loop, options.device)
    stages = task.context.process.reporter.state["stages"]
    stages.clear()
    title = f"{family} LoRA step: batch {batch_size}, {' x '.join(map(str, size))}"
    title += ", gradient checkpointing" * options.checkpointing
    print_comparison(title, interleaved(loops, options.rounds, options.device))
    print(f"  stoker waited for data {stages['data'] / sum(stages.values()):.2%} of the time")
    if options.profile:
        with torch.profiler.profile() as profile:
            loops["stoker"]()
        table = profile.key_averages().table("self_device_time_total", 25, max_name_column_width=70)
        print(table)
    stepper.close()


def warm_up(name, loop, device):
    start = time.perf_counter()
    loss = loop()
    line = f"{name}: first step {time.perf_counter() - start:.1f} s, loss {loss:.3f}"
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        loop()
        line += f", peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
    print(line, flush=True)


if __name__ == "__main__":
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments, Path(scratch))
