"""What diffusion_steps.py times Stoker against: LoRA loops as in diffusers' training examples.

It reads the work from peer.pt. Then each line of its input names a loop, which takes one step and
answers with its loss and the GPU's peak memory.
"""

import copy
import itertools
import sys
from pathlib import Path

import diffusers
import peft
import torch
import torch.nn.functional as F
from PIL import Image

from common import with_peak_memory
from random_models import random_denoiser


class PlainLoop:
    def __init__(self, work, base, batches, adapter_dtype=torch.float32):
        self.family, self.batches = work["family"], batches
        self.device, self.dtype = work["device"], work["dtype"]
        # The loops share the frozen weights, of which a GPU could not hold a copy for each.
        self.model = copy.deepcopy(base, {id(each): each for each in base.parameters()})
        lora = peft.LoraConfig(r=16, target_modules=work["targets"])
        peft.inject_adapter_in_model(lora, self.model)
        self.trained = [each for each in self.model.parameters() if each.requires_grad]
        for parameter in self.trained:
            parameter.data = parameter.data.to(adapter_dtype)
        for block in getattr(self.model, "single_transformer_blocks", ()):
            block.attn.register_forward_hook(with_dense_gradient)
        if work["checkpointing"]:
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


def with_dense_gradient(module, inputs, output):
    """Without it, cuDNN's attention crashes on Flux: see `dense_gradient.py`."""
    if output.requires_grad:
        output.register_hook(torch.Tensor.contiguous)


def encoded_on_the_way(pipeline, photos, batch_size):
    for start in itertools.cycle(range(0, len(photos), batch_size)):
        files = photos[start : start + batch_size]
        pixels = pipeline.image_processor.preprocess([Image.open(file) for file in files])
        captions = [file.with_suffix(".txt").read_text() for file in files]
        with torch.no_grad():
            posterior = pipeline.vae.encode(pixels.to(pipeline.device, pipeline.dtype)).latent_dist
            text, mask, *_ = pipeline.encode_prompt(captions, False, max_sequence_length=120)
        yield {"latent": posterior.sample() * 0.18215, "text": text, "mask": mask}


def make_loops(work):
    device, dtype = work["device"], work["dtype"]
    base = random_denoiser(getattr(diffusers, work["class"]), work["config"], dtype, device)
    base.to(device).requires_grad_(False)
    # One batch, kept on the device: the best that a cache can do.
    cached = itertools.repeat({k: each.to(device, dtype) for k, each in work["batch"].items()})
    loops = {"cached": PlainLoop(work, base, cached)}
    if dtype == torch.bfloat16:
        loops["bf16 adapters"] = PlainLoop(work, base, cached, dtype)
    if work["family"] == "pixart":
        pipeline = diffusers.DiffusionPipeline.from_pretrained("model").to(device, dtype)
        photos, size = sorted(Path("source").glob("*.jpg")), len(work["batch"]["latent"])
        loops["encoding"] = PlainLoop(work, base, encoded_on_the_way(pipeline, photos, size))
    return loops


def main():
    work = torch.load("peer.pt")
    loops = make_loops(work)
    print(*loops, sep=",", flush=True)
    for line in sys.stdin:
        print(*with_peak_memory(loops[line.strip()], work["device"]), flush=True)


if __name__ == "__main__":
    main()
