"""A stored sample, noised. Everything random in it follows from (seed, epoch, its number)."""

import torch

from stoker_api.diffusion import DiffusionSpec
from stoker_worker.dataset.tensors import LATENT, MASK, TEXT, caption_tensors
from stoker_worker.diffusion import inputs
from stoker_worker.diffusion.compatibility import is_conditioned
from stoker_worker.diffusion.objective import Objective
from stoker_worker.diffusion.starting_model import StartingModel
from stoker_worker.diffusion.training_set import TrainingSet
from stoker_worker.train.batches import keyed_seed
from stoker_worker.train.tasks.diffusion.data import Data
from stoker_worker.weights import Tensors

# A held-out sample is scored at these quantiles of the noise level, with the same noise each time.
_HELD_OUT_QUANTILES = (0.125, 0.375, 0.625, 0.875)
HELD_OUT_DRAWS = len(_HELD_OUT_QUANTILES)  # each takes the place of an epoch


class Draws:
    def __init__(
        self, spec: DiffusionSpec, data: Data, base: StartingModel, objective: Objective, seed: int
    ) -> None:
        self._spec, self._data, self._base = spec, data, base
        self._objective, self._seed = objective, seed
        self._levels = {
            expert: objective.levels_within(base.noise_range(expert), expert)
            for expert in base.trained
        }

    def gives_first_frame(self, source: TrainingSet) -> bool:
        return self._base.family.keeps_first_frame and source.model["conditioning"] != "none"

    def shape(self, number: int, epoch: int) -> tuple[int, ...]:
        """Equal for samples that can share a pass."""
        sample, tokens = self._data[number], 0
        example = sample.example
        family = self._base.family
        if family.pads_text or not family.masks_text:  # more padding would change the result
            is_dropped = self._spec.caption_dropout and self._chances(number, epoch)[2]
            own = (example.tokens, *example.later_tokens)[sample.caption(epoch)]
            tokens = len(sample.source.empty_caption[TEXT]) if is_dropped else own
        sides = (side for shape in example.references for side in shape)
        has_frame = self.gives_first_frame(sample.source)
        return (*example.variants[0].row.shape, tokens, has_frame, *sides)

    def draw(self, number: int, epoch: int) -> dict[str, Tensors]:
        """For each expert that is trained, at a noise level of its own."""
        sample, base = self._data[number], self._base
        variant, stored, pair = sample.read(sample.variant(epoch))
        stored = caption_tensors(stored, sample.caption(epoch))
        generator, quantile, is_dropped = self._chances(number, epoch)
        latent = stored[LATENT].float()
        noise = torch.randn(latent.shape, generator=generator)
        if "vae_latent_std" in stored:
            spread = stored["vae_latent_std"]
            latent = latent + spread * torch.randn(latent.shape, generator=generator)
        latent = base.encoder.normalisation.apply(latent)
        if is_dropped:
            given = inputs.unconditional_text(base, sample.source, stored)
        else:
            given = inputs.text_inputs(base, stored)
        given |= inputs.reference_inputs(base, stored)
        if is_conditioned(base):
            given |= inputs.condition_inputs(base, sample.source, pair or stored)
        # The VAE is causal, so this is the first frame's own latent. A photo has nothing after it.
        if self.gives_first_frame(sample.source) and latent.shape[1] > 1:
            given["first_frame"] = latent[:, :1]
        counted = stored[MASK] if MASK in stored else torch.ones(latent.shape[-2:])
        given["mask"] = counted * (sample.source.spec.weight or 1)
        row = variant.row
        facts = {
            "sizes": [*variant.original_size, *variant.crop_top_left, row.height, row.width],
            "guidance": self._spec.guidance,
            "fps": row.fps or base.family.fps or 0,
        }
        drawn = {}
        for expert, levels in self._levels.items():
            noised = self._objective.noised(latent, noise, quantile, levels)._asdict() | facts
            numbers = {k: torch.as_tensor(v, dtype=torch.float32) for k, v in noised.items()}
            drawn[expert] = given | numbers
        return drawn

    def _chances(self, number: int, epoch: int) -> tuple[torch.Generator, float, bool]:
        """The sample's generator, its noise level's quantile, and whether it loses its caption."""
        generator = torch.Generator().manual_seed(keyed_seed(self._seed, "noise", epoch, number))
        quantile, chance = torch.rand(2, dtype=torch.float64, generator=generator).tolist()
        if number >= self._data.size:
            return generator, _HELD_OUT_QUANTILES[epoch], False
        return generator, quantile, chance < self._spec.caption_dropout
