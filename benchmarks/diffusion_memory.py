"""Peak GPU memory of a whole Flux LoRA job: encoding a prompt, training, saving and sampling.

FLUX.1-dev's transformer, T5-XXL and VAE have their real sizes, with random weights.
"""

import argparse
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers

from diffusion_setup import (
    architecture,
    encode_dataset,
    random_denoisers,
    save_encoders,
)
from random_models import random_weights
from stoker_worker.train.step import Stepper
from stoker_worker.train.tasks.diffusion.task import DiffusionTask
from stoker_worker.weights.network import Network
from support.diffusion import losses, sample_files, train

T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"}


def with_t5_xxl(layers):
    load = Network.load

    def load_large(part, dtype, device):
        if part.class_name != "T5EncoderModel":
            return load(part, dtype, device)
        config = transformers.T5Config(num_layers=layers or 24, **T5_XXL)
        return random_weights(lambda: transformers.T5EncoderModel(config), dtype).eval().to(device)

    return mock.patch.object(Network, "load", load_large)


def measuring(owner, method, name, peaks):
    """Keeps the highest peak of any call of a method."""
    call = getattr(owner, method)

    def measured(*arguments):
        torch.cuda.reset_peak_memory_stats()
        result = call(*arguments)
        peak = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        peaks[name] = max(peaks.get(name, peak), peak)
        return result

    return mock.patch.object(owner, method, measured if torch.cuda.is_available() else call)


def main(options, folder):
    save_encoders("flux", folder, full_size_vae=True)
    spec = encode_dataset("flux", folder, 2, (1, options.side, options.side), options.device)
    base = {"precision": options.base, "offload": options.offload}
    spec["diffusion"] |= {"config": architecture("flux", options.layers), "base": base}
    spec["training"] = {"globalBatchSize": 2, "microBatchSize": 1, "steps": 3}
    spec["evaluation"] = {"everySteps": 2, "prompts": [{"text": "a lighthouse", "steps": 2}]}
    if options.device == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, options.limit * 2**30 / total))
    peaks = {}
    with (
        random_denoisers(options.device),
        with_t5_xxl(options.layers),
        measuring(DiffusionTask, "__init__", "loading, with T5", peaks),
        measuring(Stepper, "run", "training", peaks),
        measuring(DiffusionTask, "evaluate", "sampling", peaks),
    ):
        history = train(spec, options.device)
    print(f"Flux LoRA, {options.side} x {options.side}, base {json.dumps(base)}")
    print(f"  losses {losses(history)}; {len(sample_files(folder / 'run'))} samples")
    for name, (allocated, reserved) in peaks.items():
        print(f"  {name:18} {allocated / 2**30:5.1f} GiB in use, {reserved / 2**30:5.1f} reserved")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu only tries the script out")
    parser.add_argument("--base", choices=["fp8", "bf16"], default="fp8")
    parser.add_argument("--offload", action="store_true")
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--layers", type=int, help="fewer than the real models have")
    parser.add_argument("--limit", type=float, default=22, help="GiB that torch may take")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments, Path(scratch))
