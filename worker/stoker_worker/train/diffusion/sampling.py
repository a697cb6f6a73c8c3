"""Samples a prompt as the family's pipeline would, and saves the picture or video."""

import inspect
import io
import re
from collections.abc import Callable

import av
import torch
from PIL import Image

from stoker_worker.models.family import Tensors
from stoker_worker.train.diffusion import inputs
from stoker_worker.train.diffusion.objective import Objective
from stoker_worker.train.diffusion.prompts import Prepared

Predict = Callable[[torch.Tensor, torch.Tensor, Tensors], torch.Tensor]


def denoise(
    prepared: Prepared, objective: Objective, predict: Predict, device: torch.device
) -> torch.Tensor:
    """The normalised latent. Its noise is that of a CPU generator with the prompt's seed."""
    prompt = prepared.prompt
    generator = torch.Generator().manual_seed(
        prepared.number if prompt.seed is None else prompt.seed
    )
    scheduler = objective.sampler(prompt.steps, prepared.shape, device)
    is_stochastic = "generator" in inspect.signature(scheduler.step).parameters
    options = {"generator": generator} if is_stochastic else {}
    scale_input = getattr(scheduler, "scale_model_input", lambda latent, _: latent)
    given, negative = (
        each and inputs.on_device(inputs.collate([each]), device)
        for each in (prepared.given, prepared.negative)
    )
    assert given
    latent = torch.randn(1, *prepared.shape, generator=generator).to(device)
    latent *= getattr(scheduler, "init_noise_sigma", 1.0)
    for timestep in scheduler.timesteps:
        noisy = scale_input(latent, timestep)
        output = predict(noisy, timestep[None], given)
        if negative:
            unguided = predict(noisy, timestep[None], negative)
            output = unguided + prepared.guidance * (output - unguided)
        latent = scheduler.step(output, timestep, latent, return_dict=False, **options)[0]
    return latent[0]


def sample_file(prepared: Prepared, pixels: torch.Tensor) -> tuple[str, bytes]:
    """The name and content of a file for uint8 [T, H, W, 3]."""
    words = re.findall(r"[a-z0-9]+", prepared.prompt.text.lower())
    stem = "-".join([f"{prepared.number:02}", *words])[:60].rstrip("-")
    frames, file = pixels.contiguous().numpy(), io.BytesIO()
    if len(frames) == 1:
        Image.fromarray(frames[0]).save(file, "PNG")
        return f"{stem}.png", file.getvalue()
    with av.open(file, "w", format="mp4") as container:
        # Tagged with the matrix that the conversion uses, or players would guess it from the size.
        options = {"crf": "16", "x264-params": "colormatrix=smpte170m"}
        stream = container.add_stream("libx264", prepared.prompt.fps, options)
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return f"{stem}.mp4", file.getvalue()
