"""Turns `evaluation.prompts` into tensors, once, before the denoiser takes the device's memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import safetensors.torch
import torch

from stoker_api.diffusion import Prompt
from stoker_api.protocol import BadInput
from stoker_worker.diffusion import inputs
from stoker_worker.diffusion.compatibility import is_conditioned
from stoker_worker.diffusion.sampler import PreparedPrompt
from stoker_worker.diffusion.starting_model import StartingModel
from stoker_worker.diffusion.training_set import TrainingSet
from stoker_worker.media.decode import decode
from stoker_worker.media.pixels import map_pixels
from stoker_worker.media.request import Framing, Request, Timing, Unusable
from stoker_worker.media.source_file import SourceFile
from stoker_worker.runtime.process import Process
from stoker_worker.storage import STATE_FOLDER, Store, open_file
from stoker_worker.weights import Tensors

_MAX_PIXELS = 2**27


def prepare_prompts(
    prompts: list[Prompt],
    base: StartingModel,
    sources: list[TrainingSet],
    process: Process,
    output: Store,
) -> list[PreparedPrompt]:
    source = sources[0]
    if not prompts:
        return []
    shapes = Counter(each.variants[0].row.shape for one in sources for each in one.examples)
    usual = base.encoder.geometry.pixel_shape(shapes.most_common(1)[0][0])
    sizes = [_size(number, prompt, usual, base, source) for number, prompt in enumerate(prompts)]
    encoded = _encoded_once(process, output, base, source, prompts, sizes)
    prepared = []
    for number, (prompt, size) in enumerate(zip(prompts, sizes, strict=True)):
        guidance = prompt.guidance
        if guidance is None:
            guidance = base.family.default_guidance(base.config)
        shared = {
            "guidance": torch.tensor(guidance),
            "sizes": torch.tensor([*size[1:], 0.0, 0.0, *size[1:]]),
            **_under(f"{number}/condition/", encoded),
        }
        negative = None
        if guidance > 1 and not base.family.embeds_guidance(base.config):
            text = _under(f"{number}/negative/", encoded) or inputs.unconditional_text(base, source)
            negative = shared | text
        shape = base.encoder.geometry.latent_shape(*size)
        given = shared | _under(f"{number}/text/", encoded)
        prepared.append(PreparedPrompt(number, prompt, shape, guidance, given, negative))
    return prepared


def _size(
    number: int, prompt: Prompt, usual: Sequence[int], base: StartingModel, source: TrainingSet
) -> tuple[int, int, int]:
    """Frames, height and width. A prompt that cannot be sampled fails now, not hours in."""
    geometry = base.encoder.geometry
    frames, height, width = prompt.frames, prompt.height or usual[1], prompt.width or usual[2]
    is_given_frames = is_conditioned(base) and not source.is_paired
    takes_last = is_given_frames and source.model["conditioning"] == "firstAndLastFrame"
    faults = {
        f"width and height must be multiples of {geometry.multiple_of}": (
            height % geometry.multiple_of or width % geometry.multiple_of
        ),
        f"frames must be 1 more than a multiple of {geometry.temporal}": (
            frames and (frames - 1) % geometry.temporal
        ),
        "frames is only for video models": not geometry.video and (frames or 1) > 1,
        "this model needs an image": is_conditioned(base) and not prompt.image,
        "this model takes no image": prompt.image and not is_conditioned(base),
        "training gives this model a last frame, so set lastImage": (
            takes_last and not prompt.last_image
        ),
        "training gives this model no last frame, so remove lastImage": (
            prompt.last_image and not takes_last
        ),
        "this model has guidance built in, and takes no negative": (
            prompt.negative and base.family.embeds_guidance(base.config)
        ),
    }
    if fault := next((fault for fault, holds in faults.items() if holds), None):
        raise BadInput("PromptInvalid", f"evaluation.prompts[{number}]: {fault}.")
    return frames or usual[0], height, width


def _encoded_once(
    process: Process,
    output: Store,
    base: StartingModel,
    source: TrainingSet,
    prompts: list[Prompt],
    sizes: list[tuple[int, int, int]],
) -> Tensors:
    """Kept in the output, so that a restart loads no text encoder."""
    key = f"{STATE_FOLDER}/prompts/{process.job_uid}.safetensors"
    if output.exists(key):
        return safetensors.torch.load(output.read(key))
    groups: dict[str, Tensors] = {}
    for number, prompt in enumerate(prompts):
        for role, text in [("text", prompt.text), ("negative", prompt.negative)]:
            if text is not None:
                tensors = _on_host(base.encoder.encode_captions([text])[0])
                groups[f"{number}/{role}/"] = inputs.text_inputs(base, tensors)
    base.encoder.unload()
    for number, (prompt, size) in enumerate(zip(prompts, sizes, strict=True)):
        if prompt.image:
            batch = base.encoder.encode_pixels(_clip(prompt, size, source)[None])
            tensors = _on_host({name: each[0] for name, each in batch.items()})
            groups[f"{number}/condition/"] = inputs.condition_inputs(base, source, tensors)
        process.reporter.beat()
    base.encoder.unload()
    encoded = {
        prefix + name: tensor.clone(memory_format=torch.contiguous_format)
        for prefix, tensors in groups.items()
        for name, tensor in tensors.items()
    }
    if process.is_leader:
        output.write(key, safetensors.torch.save(encoded))
    return encoded


def _clip(prompt: Prompt, size: tuple[int, int, int], source: TrainingSet) -> torch.Tensor:
    """uint8 [T, H, W, 3]. A photo fills every frame."""
    assert prompt.image
    clip = _read(prompt.image, size, source).expand(*size, 3).clone()
    if prompt.last_image:
        clip[-1] = _read(prompt.last_image, size, source)[-1]
    return clip


def _read(location: str, size: tuple[int, int, int], source: TrainingSet) -> torch.Tensor:
    """Fitted and timed as the dataset's own clips were."""
    frames, height, width = size
    recipe = source.dataset.descriptor.recipe
    framing = Framing((width, height), stretch=recipe["size"]["stretch"])
    timing = replace(Timing(**recipe["video"]), lengths=(frames,), window="head", repeat_last=True)
    store, key = open_file(location)
    try:
        with store.open(key) as stream:
            request = Request(location, framing, timing, _MAX_PIXELS)
            cut, pixels = next(decode(SourceFile(stream), request))
        with pixels:
            pixels.flush()
            return torch.from_numpy(map_pixels(pixels.fileno(), cut))
    except (FileNotFoundError, IsADirectoryError, PermissionError, Unusable, ValueError) as error:
        message = f"The prompt's image {location} cannot be read: {error}"
        raise BadInput("PromptInvalid", message) from error


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _on_host(tensors: Tensors) -> Tensors:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
