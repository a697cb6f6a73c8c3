"""From stored tensors to what a denoiser is given, in training and in sampling alike."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from stoker_worker.diffusion.starting_model import StartingModel
from stoker_worker.diffusion.training_set import TrainingSet
from stoker_worker.families import wan
from stoker_worker.weights import Tensors

_CLIP_TOKENS = 257  # of ViT-H/14


def text_inputs(base: StartingModel, tensors: Tensors) -> Tensors:
    text = {name: tensors[name].float() for name in base.family.text_tensors}
    return {**text, "text_mask": torch.ones(len(text["text_embedding"]))}


def unconditional_text(base: StartingModel, source: TrainingSet) -> Tensors:
    return text_inputs(base, base.family.unconditional(source.empty_caption, base.pipeline_config))


def condition_inputs(base: StartingModel, source: TrainingSet, tensors: Tensors) -> Tensors:
    """For Wan's I2V and Fun-InP, from a row of the condition stream, or else the sample's own."""
    conditioning = source.model["conditioning"]
    if source.is_paired:
        latent = base.encoder.normalisation.apply(tensors["vae_latent"].float())
        given = {"condition": wan.with_mask(latent, None)}
    else:
        given = {"condition": wan.with_mask(tensors["first_frame_latent"].float(), conditioning)}
    if not (width := base.config["image_dim"]):
        return given
    held = len(wan.GIVEN_FRAMES[conditioning]) if "imageEncoder" in source.model["parts"] else 0
    needed = len(wan.GIVEN_FRAMES[wan.conditioning_of(base.config)])
    if held >= needed:
        features = tensors["clip_feature"].float()
        return {**given, "clip_feature": features[: len(features) * needed // held]}
    tokens = base.config["pos_embed_seq_len"] or _CLIP_TOKENS
    return {**given, "clip_feature": torch.zeros(tokens, width)}


def collate(samples: Sequence[Tensors]) -> Tensors:
    """One batch, with the text padded by zeros to its longest."""

    def join(tensors: list[torch.Tensor]) -> torch.Tensor:
        is_even = len({tensor.shape for tensor in tensors}) == 1
        return torch.stack(tensors) if is_even else pad_sequence(tensors, batch_first=True)

    return {name: join([sample[name] for sample in samples]) for name in samples[0]}


def on_device(batch: Tensors, device: torch.device) -> Tensors:
    return {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
