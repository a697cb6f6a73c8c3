"""From stored tensors to what a denoiser is given, in training and in sampling alike."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from stoker_worker.dataset.tensors import TEXT, reference_latents
from stoker_worker.diffusion.given_frames import GIVEN_FRAMES
from stoker_worker.diffusion.references import without_caption
from stoker_worker.diffusion.starting_model import StartingModel
from stoker_worker.diffusion.training_set import TrainingSet
from stoker_worker.weights import Tensors


def text_inputs(base: StartingModel, tensors: Tensors) -> Tensors:
    return {name: tensors[name].float() for name in base.encoder.text_names}


def unconditional_text(base: StartingModel, source: TrainingSet, stored: Tensors) -> Tensors:
    """For the sample whose tensors are `stored`."""
    empty = without_caption(stored) or source.empty_caption
    return text_inputs(base, base.family.unconditional(empty))


def reference_inputs(base: StartingModel, tensors: Tensors) -> Tensors:
    latents = enumerate(reference_latents(tensors))
    return {
        f"reference_{at}": base.encoder.normalisation.apply(each.float()) for at, each in latents
    }


def condition_inputs(base: StartingModel, source: TrainingSet, tensors: Tensors) -> Tensors:
    """For a model that takes frames as extra channels: from a row of the condition stream, or else
    from the sample's own."""
    family, conditioning = base.family, source.model["conditioning"]
    if source.is_paired:
        latent = base.encoder.normalisation.apply(tensors["vae_latent"].float())
        given = {"condition": family.condition(latent, None)}
    else:
        given = {"condition": family.condition(tensors["first_frame_latent"].float(), conditioning)}
    if not (shape := family.feature_shape(base.config)):
        return given
    held = len(GIVEN_FRAMES[conditioning]) if "imageEncoder" in source.model["parts"] else 0
    needed = len(GIVEN_FRAMES[family.conditioning_of(base.config)])
    if held >= needed:
        features = tensors["clip_feature"].float()
        return {**given, "clip_feature": features[: len(features) * needed // held]}
    return {**given, "clip_feature": torch.zeros(shape)}


def collate(samples: Sequence[Tensors]) -> Tensors:
    """One batch, with the text padded by zeros to its longest."""

    def join(tensors: list[torch.Tensor]) -> torch.Tensor:
        is_even = len({tensor.shape for tensor in tensors}) == 1
        return torch.stack(tensors) if is_even else pad_sequence(tensors, batch_first=True)

    batch = {name: join([sample[name] for sample in samples]) for name in samples[0]}
    lengths = [len(sample[TEXT]) for sample in samples]
    if len(set(lengths)) > 1:  # any mask rules out the fastest attention kernels
        batch["text_mask"] = join([torch.ones(length) for length in lengths])
    return batch


def on_device(batch: Tensors, device: torch.device) -> Tensors:
    return {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
