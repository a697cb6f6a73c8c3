"""A denoiser published as one file, which may hold the rest of its pipeline too, or as the
shards of such a file."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from stoker_api.protocol import BadInput
from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.conversion import converted, diffusers_converter, renamed
from stoker_worker.weights.loading import read_tensors
from stoker_worker.weights.location import ModelSource
from stoker_worker.weights.quantisation import separate_scales

_PREFIX = "model.diffusion_model."
# Tensors that say, by being there, what a model was trained for.
_SCHEDULER_MARKS: dict[str, Config] = {
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True},
}
_EDM_MARKS = ("edm_mean", "edm_std", "edm_vpred.sigma_max")
# The encoders, an average of the weights, and tables that follow from the scheduler's config.
_NOT_THE_DENOISER = re.compile(
    r"(first_stage_model|vae|audio_vae|vocoder|cond_stage_model|conditioner|text_encoders|model_ema|denoiser)\."
    r"|text_embedding_projection\."
    r"|(\w*alphas_cumprod\w*|betas|posterior_\w+|logvar|v_pred|ztsnr)$"
)
_INPUT_LAYERS = ("input_blocks.0.0", "conv_in", "img_in", "x_embedder")
_Fused = dict[str, tuple[str, ...]]  # as in `Family.fused_layers`


class DenoiserFile:
    def __init__(
        self, source: ModelSource, names: dict[str, str], fused: _Fused | None = None
    ) -> None:
        """`names` are patterns to replace, after diffusers' converter has run. The `fused` layers
        are then split."""
        self._name, self._names, self._fused = source.name, names, fused or {}
        files = map(read_tensors, source.fetch_weight_files())
        self.tensors = {name: tensor for file in files for name, tensor in file.items()}
        if mark := next((mark for mark in _EDM_MARKS if mark in self.tensors), None):
            raise BadInput(
                "ModelInvalid",
                f"{self._name} holds {mark}, so it was trained with EDM's noise levels, which "
                "Stoker cannot train for.",
            )
        keys = [key for key in self.tensors if not _NOT_THE_DENOISER.match(key)]
        own = {key for key in keys if key.startswith(_PREFIX)} or set(keys)
        self.unknown = [key for key in keys if key not in own]  # beside the denoiser
        tensors = {key.removeprefix(_PREFIX): self.tensors[key] for key in keys if key in own}
        self._stored = separate_scales(tensors, self._name)

    @property
    def is_scaled(self) -> bool:
        return bool(self._stored.scales)

    @property
    def scheduler_entries(self) -> Config:
        marks = (entries for mark, entries in _SCHEDULER_MARKS.items() if mark in self.tensors)
        return {name: value for entries in marks for name, value in entries.items()}

    @property
    def in_channels(self) -> int | None:
        """Of an image model."""
        weights = (self._stored.weights.get(f"{layer}.weight") for layer in _INPUT_LAYERS)
        return next((each.shape[1] for each in weights if each is not None), None)

    def weights_for(self, model: Any, config: Config, dtype: torch.dtype) -> Tensors:
        """Under the model's names. Those that were scaled are in `dtype`."""
        return self._renamed(self._stored.scaled(dtype), model, config)

    def shapes_for(self, model: Any, config: Config) -> Tensors:
        """The same without their values, so that nothing is read."""
        weights = self._stored.weights.items()
        return self._renamed(
            {k: torch.empty(v.shape, device="meta") for k, v in weights}, model, config
        )

    def _renamed(self, tensors: Tensors, model: Any, config: Config) -> Tensors:
        class_name, ours, theirs = type(model).__name__, _kinds(model.state_dict()), _kinds(tensors)
        # The model may only be a guess, with more or fewer layers than the file has.
        if theirs >= ours or theirs <= ours:
            return tensors

        def convert(tensors: Tensors) -> Tensors:
            # A U-Net's converter wants the prefix. Some of the others cannot take it off.
            prefix = _PREFIX * class_name.startswith("UNet")
            prefixed = {prefix + key: tensor for key, tensor in tensors.items()}
            return diffusers_converter(class_name)(checkpoint=prefixed, config=config)

        try:
            return _unfused(renamed(converted(tensors, convert), self._names), self._fused)
        except (KeyError, IndexError, ValueError, RuntimeError) as error:
            message = f"{self._name} is not a checkpoint of {class_name} ({error!r})."
            raise BadInput("ModelInvalid", message) from error


def _unfused(tensors: Tensors, layers: _Fused) -> Tensors:
    for fused, parts in layers.items():
        for key in [key for key in tensors if fused in key]:
            for part, rows in zip(parts, tensors.pop(key).chunk(len(parts)), strict=True):
                tensors[key.replace(fused, part)] = rows
    return tensors


def _kinds(names: Iterable[str]) -> set[str]:
    """The names without their numbers."""
    return {re.sub(r"\d+", "", name) for name in names}
