"""A trained denoiser, saved with its encoders as a pipeline that plain diffusers loads."""

import inspect
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights

from stoker_worker.diffusion.starting_model import StartingModel
from stoker_worker.families.wan_condition import image_processor
from stoker_worker.weights import Tensors
from stoker_worker.weights.loading import load_tensors

_CPU = torch.device("cpu")


def export_pipeline(
    base: StartingModel, weights: Tensors, scheduler: Any, text_dtype: torch.dtype, folder: Path
) -> None:
    with init_empty_weights():
        denoiser = base.denoiser_class(**base.config)
    buffers = {name: each for name, each in denoiser.state_dict().items() if not each.is_meta}
    load_tensors(denoiser, buffers | weights, base.name)
    parts = base.encoder.components
    components = {
        base.family.denoiser_folder: denoiser,
        "scheduler": scheduler,
        "vae": parts.vae.load(torch.float32, _CPU),
        "requires_safety_checker": False,
    }
    for suffix, text in zip(["", "_2"], parts.load_text(text_dtype, _CPU), strict=False):
        components |= {f"text_encoder{suffix}": text.model, f"tokenizer{suffix}": text.tokenizer}
    if parts.image_encoder:
        components["image_encoder"] = parts.image_encoder.load(text_dtype, _CPU)
        components["image_processor"] = image_processor(parts.image_encoder, parts.image_processor)
    flags = {key: value for key, value in base.pipeline_config.items() if isinstance(value, bool)}
    pipeline = getattr(diffusers, base.family.pipeline_class(base.config))
    arguments = {
        name: (flags | components).get(name)
        for name, parameter in inspect.signature(pipeline).parameters.items()
        if name in flags | components or parameter.default is parameter.empty
    }
    pipeline(**arguments).save_pretrained(folder)
