"""Turns `evaluation.prompts` into tensors, once, before the denoiser takes the device's memory."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import safetensors.torch
import torch

from stoker_api.diffusion import Prompt
from stoker_api.protocol import BadInput
from stoker_worker.dataset.tensors import LATENT, reference_name
from stoker_worker.diffusion import inputs
from stoker_worker.diffusion.compatibility import is_conditioned
from stoker_worker.diffusion.references import reference_framing
from stoker_worker.diffusion.sampler import PreparedPrompt
from stoker_worker.diffusion.starting_model import StartingModel
from stoker_worker.diffusion.training_set import Encoding, TrainingSet
from stoker_worker.media.decode import decode, survey
from stoker_worker.media.pixels import map_pixels
from stoker_worker.media.request import Framing, Request, Timing, Unusable
from stoker_worker.media.source_file import SourceFile
from stoker_worker.runtime.process import Process
from stoker_worker.storage import STATE_FOLDER, Store, open_file
from stoker_worker.weights import Tensors

_MAX_PIXELS = 2**27


class _PixelShape(NamedTuple):
    frames: int
    height: int
    width: int


def prepare_prompts(
    prompts: list[Prompt],
    base: StartingModel,
    sources: list[TrainingSet],
    process: Process,
    output: Store,
) -> list[PreparedPrompt]:
    if not prompts:
        return []
    require_sampleable(prompts, base, sources[0])
    shapes = Counter(each.variants[0].row.shape for one in sources for each in one.examples)
    usual = _PixelShape(*base.encoder.geometry.pixel_shape(shapes.most_common(1)[0][0]))
    # Kept in the output, so that a restart loads no text encoder.
    key = f"{STATE_FOLDER}/encoded-prompts/{process.job_uid}.safetensors"
    if output.exists(key):
        encoded = safetensors.torch.load(output.read(key))
    else:
        encoded = _PromptEncoder(base, sources[0], usual).encode(prompts, process)
        if process.is_leader:
            output.write(key, safetensors.torch.save(encoded))
    return [
        _prepared(at, prompt, _under(f"{at}/", encoded), base) for at, prompt in enumerate(prompts)
    ]


def require_sampleable(prompts: list[Prompt], base: StartingModel, source: Encoding) -> None:
    """A prompt that cannot be sampled fails now, not hours in."""
    geometry, family = base.encoder.geometry, base.family
    is_given_frames = is_conditioned(base) and not source.is_paired
    takes_last = is_given_frames and source.model["conditioning"] == "firstAndLastFrame"
    most = family.references[-1]
    for number, prompt in enumerate(prompts):
        references = len(prompt.references or ())
        faults = {
            f"width and height must be multiples of {geometry.multiple_of}": any(
                side % geometry.multiple_of for side in (prompt.height, prompt.width) if side
            ),
            f"frames must be 1 more than a multiple of {geometry.temporal}": (
                prompt.frames and (prompt.frames - 1) % geometry.temporal
            ),
            "frames is only for video models": not geometry.video and (prompt.frames or 1) > 1,
            "this model needs references": references < family.references.start,
            f"this model takes {f'at most {most}' if most else 'no'} references": references > most,
            "this model needs an image": is_conditioned(base) and not prompt.image,
            "this model takes no image": (
                prompt.image and not is_conditioned(base) and not family.keeps_first_frame
            ),
            "training gives this model a last frame, so set lastImage": (
                takes_last and not prompt.last_image
            ),
            "training gives this model no last frame, so remove lastImage": (
                prompt.last_image and not takes_last
            ),
            "this model has guidance built in, and takes no negative": (
                prompt.negative and family.embeds_guidance(base.config)
            ),
            f"sampling needs both experts, and the other is not beside {base.name}. Put it there "
            "under its published name, or remove the prompts": (
                family.has_experts and len(base.denoisers) < 2
            ),
        }
        if fault := next((fault for fault, holds in faults.items() if holds), None):
            raise BadInput("PromptInvalid", f"evaluation.prompts[{number}]: {fault}.")


def _prepared(number: int, prompt: Prompt, encoded: Tensors, base: StartingModel) -> PreparedPrompt:
    family, (frames, height, width) = base.family, encoded["extent"].tolist()
    guidance = family.default_guidance(base.config) if prompt.guidance is None else prompt.guidance
    fps = float(prompt.fps or family.fps or 0)
    shared = {
        "guidance": torch.tensor(float(guidance)),
        "fps": torch.tensor(fps),
        "sizes": torch.tensor([height, width, 0.0, 0.0, height, width]),
        **_under("pixels/", encoded),
    }
    takes_two_passes = guidance > 1 and not family.embeds_guidance(base.config)
    negative = shared | _under("negative/", encoded) if takes_two_passes else None
    shape = base.encoder.geometry.latent_shape(frames, height, width)
    given = shared | _under("text/", encoded)
    return PreparedPrompt(number, prompt, shape, guidance, fps, given, negative)


class _PromptEncoder:
    """A prompt's pictures are fitted and timed as the dataset's own were."""

    def __init__(self, base: StartingModel, source: TrainingSet, usual: _PixelShape) -> None:
        self._base, self._encoder, self._source, self._usual = base, base.encoder, source, usual
        self._recipe = source.dataset.descriptor.recipe

    def encode(self, prompts: list[Prompt], process: Process) -> Tensors:
        """All the text and then all the pixels, so that only one model is ever loaded."""
        extents = [self._extent(prompt) for prompt in prompts]
        references = [self._references(*each) for each in zip(prompts, extents, strict=True)]
        groups = {f"{at}/": {"extent": torch.tensor(each)} for at, each in enumerate(extents)}
        for at, prompt in enumerate(prompts):
            groups[f"{at}/text/"], groups[f"{at}/negative/"] = self._text(prompt, references[at])
            process.reporter.beat()
        self._encoder.unload()
        for at, prompt in enumerate(prompts):
            latents = {
                reference_name(k): self._latents(each)[LATENT]
                for k, each in enumerate(references[at])
            }
            groups[f"{at}/pixels/"] = inputs.reference_inputs(self._base, latents) | self._frames(
                prompt, extents[at]
            )
            process.reporter.beat()
        self._encoder.unload()
        return {
            prefix + name: tensor.clone(memory_format=torch.contiguous_format)
            for prefix, tensors in groups.items()
            for name, tensor in tensors.items()
        }

    def _extent(self, prompt: Prompt) -> _PixelShape:
        frames, height, width = self._usual
        if prompt.references and not (prompt.width or prompt.height):
            shape, multiple = _size_of(prompt.references[0]), self._encoder.geometry.multiple_of
            fitting = reference_framing(shape, (width, height), Framing((width, height)), multiple)
            width, height = fitting.size or (width, height)
        return _PixelShape(prompt.frames or frames, prompt.height or height, prompt.width or width)

    def _references(self, prompt: Prompt, extent: _PixelShape) -> list[torch.Tensor]:
        locations, target = prompt.references or [], self._framing(extent)
        sizes, multiple = list(map(_size_of, locations)), self._encoder.geometry.multiple_of
        follows_first = sizes and not (prompt.width or prompt.height)
        shape = sizes[0] if follows_first else (extent.width, extent.height)
        return [
            _pixels_of(location, reference_framing(size, shape, target, multiple), None)
            for location, size in zip(locations, sizes, strict=True)
        ]

    def _text(self, prompt: Prompt, references: list[torch.Tensor]) -> tuple[Tensors, Tensors]:
        def encoded(text: str) -> Tensors:
            return _on_host(self._encoder.encode_captions([text], references=references)[0])

        own = encoded(prompt.text)
        if prompt.negative is None:
            negative = inputs.unconditional_text(self._base, self._source, own)
        else:
            negative = inputs.text_inputs(self._base, encoded(prompt.negative))
        return inputs.text_inputs(self._base, own), negative

    def _frames(self, prompt: Prompt, extent: _PixelShape) -> Tensors:
        if not prompt.image:
            return {}
        if self._base.family.keeps_first_frame:
            latent = self._latents(self._clip(prompt.image, extent._replace(frames=1)))[LATENT]
            return {"first_frame": self._encoder.normalisation.apply(latent)}
        clip = self._clip(prompt.image, extent).expand(*extent, 3).clone()  # a photo fills it
        if prompt.last_image:
            clip[-1] = self._clip(prompt.last_image, extent)[-1]
        return inputs.condition_inputs(self._base, self._source, self._latents(clip))

    def _clip(self, location: str, extent: _PixelShape) -> torch.Tensor:
        timing = Timing(**self._recipe["video"])
        timing = replace(timing, lengths=(extent.frames,), window="head", repeat_last=True)
        return _pixels_of(location, self._framing(extent), timing)

    def _framing(self, extent: _PixelShape) -> Framing:
        return Framing((extent.width, extent.height), stretch=self._recipe["size"]["stretch"])

    def _latents(self, pixels: torch.Tensor) -> Tensors:
        batch = self._encoder.encode_pixels(pixels[None])
        return _on_host({name: each[0] for name, each in batch.items()})


def _size_of(location: str) -> tuple[int, int]:
    with _opened(location) as file:
        return survey(file, Request(location, Framing(), None, _MAX_PIXELS)).size


def _pixels_of(location: str, framing: Framing, timing: Timing | None) -> torch.Tensor:
    """uint8 [T, H, W, 3]."""
    with _opened(location) as file:
        cut, pixels = next(decode(file, Request(location, framing, timing, _MAX_PIXELS)))
    with pixels:
        pixels.flush()
        return torch.from_numpy(map_pixels(pixels.fileno(), cut))


@contextmanager
def _opened(location: str) -> Iterator[SourceFile]:
    store, key = open_file(location)
    try:
        with store.open(key) as stream:
            yield SourceFile(stream)
    except (FileNotFoundError, IsADirectoryError, PermissionError, Unusable, ValueError) as error:
        message = f"The prompt's image {location} cannot be read: {error}"
        raise BadInput("PromptInvalid", message) from error


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _on_host(tensors: Tensors) -> Tensors:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
