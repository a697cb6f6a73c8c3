"""Samples a prompt as the family's pipeline would."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch

from stoker_api.diffusion import Prompt
from stoker_worker.diffusion import inputs
from stoker_worker.diffusion.objective import Objective
from stoker_worker.weights import Tensors

Predict = Callable[[torch.Tensor, torch.Tensor, Tensors], torch.Tensor]


@dataclass(frozen=True)
class PreparedPrompt:
    number: int
    prompt: Prompt
    shape: tuple[int, ...]  # of its latent
    guidance: float
    fps: float
    given: Tensors
    negative: Tensors | None  # for a second pass, if guidance takes one


def denoise(
    prepared: PreparedPrompt, objective: Objective, predict: Predict, device: torch.device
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
    latent = objective.family.starting_noise(prepared.shape, generator).to(device)
    latent *= getattr(scheduler, "init_noise_sigma", 1.0)
    ends = torch.cat([scheduler.timesteps[1:], scheduler.timesteps.new_zeros(1)])
    for timestep, end in zip(scheduler.timesteps, ends, strict=True):
        noisy = scale_input(latent, timestep)
        step = {"next_timestep": end[None]}
        output = predict(noisy, timestep[None], given | step)
        if negative:
            unguided = predict(noisy, timestep[None], negative | step)
            output = objective.family.guide(output, unguided, prepared.guidance)
        latent = scheduler.step(output, timestep, latent, return_dict=False, **options)[0]
    if "first_frame" in given:
        latent[:, :, :1] = given["first_frame"]
    return latent[0]
