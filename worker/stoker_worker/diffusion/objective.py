"""How a latent is noised and what the denoiser must say of it, as the scheduler's config has it."""

import inspect
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import diffusers
import torch

from stoker_api.diffusion import DiffusionSpec
from stoker_api.protocol import BadInput
from stoker_worker.families import Family
from stoker_worker.weights import Config

_FLOW = "flow_prediction"
_PREDICTIONS = ("epsilon", "v_prediction", "sample", _FLOW)
_ZERO_SNR = "rescale_betas_zero_snr"
_ZERO_SNR_SCHEDULER = "EulerDiscreteScheduler"

Levels = tuple[float, float]  # the least and the most noise, after the shift


class Noised(NamedTuple):
    noisy: torch.Tensor
    target: torch.Tensor
    timestep: float
    weight: float


class Objective:
    def __init__(self, spec: DiffusionSpec, family: Family, scheduler_config: Config) -> None:
        self._spec, self.family = spec, family
        self.scheduler = _scheduler(scheduler_config, spec.scheduler or {})
        self._config = config = self.scheduler.config
        is_flow = type(self.scheduler).__name__.startswith("FlowMatch")
        self.prediction = _FLOW if is_flow else config.get("prediction_type")
        has_levels = self.prediction == _FLOW or hasattr(self.scheduler, "alphas_cumprod")
        if self.prediction not in _PREDICTIONS or not has_levels:
            raise BadInput(
                "SchedulerInvalid",
                f"Stoker cannot train for {type(self.scheduler).__name__} with prediction_type "
                f"{self.prediction}. It takes a flow or DDPM-like scheduler that predicts one of "
                f"{', '.join(_PREDICTIONS)}: set it in diffusion.scheduler.",
            )

    def levels_within(self, served: Levels, expert: str) -> Levels:
        """What the job trains of the levels that a denoiser serves."""
        timesteps = self._spec.timesteps
        low, high = max(served[0], timesteps.min or 0), min(served[1], timesteps.max or 1)
        if low >= high:
            raise BadInput(
                "ConfigInvalid",
                f"diffusion.timesteps leaves the expert for {expert} noise nothing to train on: it "
                f"serves the levels from {served[0]:g} to {served[1]:g}. Widen min and max, or set "
                "diffusion.expert to the other one.",
            )
        return low, high

    def noised(
        self, latent: torch.Tensor, noise: torch.Tensor, quantile: float, levels: Levels
    ) -> Noised:
        """`quantile`, between 0 and 1, picks the noise level from its distribution."""
        level = self._level(quantile, latent.shape, levels)
        timestep = level * self._config.num_train_timesteps
        if self.prediction == _FLOW:
            signal, spread = 1 - level, level
        else:
            timestep = min(int(timestep), self._config.num_train_timesteps - 1)
            kept = float(self.scheduler.alphas_cumprod[timestep])
            signal, spread = math.sqrt(kept), math.sqrt(1 - kept)
        # Each target is a mix of the latent and the noise. `error` is what a unit of squared error
        # in the clean latent comes to in that target, which is what min-SNR weighs against.
        snr = (signal / spread) ** 2
        of_latent, of_noise, error = {
            "epsilon": (0.0, 1.0, snr),
            "sample": (1.0, 0.0, 1.0),
            "v_prediction": (-spread, signal, snr + 1),
            _FLOW: (-1.0, 1.0, spread**-2),
        }[self.prediction]
        gamma = self._spec.min_snr_gamma
        weight = min(snr, gamma) / error if gamma and error else 1.0
        noisy, target = signal * latent + spread * noise, of_latent * latent + of_noise * noise
        return Noised(noisy, target, timestep, weight)

    def sampler(self, steps: int, shape: Sequence[int], device: torch.device) -> Any:
        """A fresh scheduler, set up as the family's pipeline would."""
        config = dict(self._config)
        if steps == 1 and config.get("shift_terminal"):  # stretching one level divides by zero
            config["shift_terminal"] = None
        scheduler = type(self.scheduler).from_config(config)
        options: dict[str, Any] = {"num_inference_steps": steps}
        if self._config.get("use_dynamic_shifting"):
            options["mu"] = self._log_shift(shape, steps)
        sigmas = self.family.sigmas(steps)
        if sigmas is not None and type(scheduler).__name__.startswith("FlowMatchEuler"):
            options |= {"sigmas": sigmas, "num_inference_steps": len(sigmas)}
        scheduler.set_timesteps(device=device, **options)
        return scheduler

    def _level(self, quantile: float, shape: Sequence[int], levels: Levels) -> float:
        """The distribution is cut to `levels`, and keeps its shape between them."""
        timesteps = self._spec.timesteps
        shift = timesteps.shift or self._default_shift(shape)
        by_default = timesteps.sampling == "auto" and self.prediction == _FLOW
        is_logit = by_default or timesteps.sampling == "logitNormal"
        logits = NormalDist(timesteps.logit_mean, timesteps.logit_std)

        def share_below(shifted: float) -> float:
            if not 0 < shifted < 1:
                return shifted
            level = _inside(_shifted(shifted, 1 / shift))
            return logits.cdf(math.log(level / (1 - level))) if is_logit else level

        first, last = map(share_below, levels)
        level = _inside(first + quantile * (last - first))
        if is_logit:
            level = 1 / (1 + math.exp(-min(max(logits.inv_cdf(level), -30), 30)))
        return min(max(_shifted(level, shift), levels[0]), levels[1])

    def _default_shift(self, shape: Sequence[int]) -> float:
        if self.prediction != _FLOW:
            return 1.0
        if self._config.get("use_dynamic_shifting"):
            return math.exp(self._log_shift(shape, None))
        return self._config.get("flow_shift") or self._config.get("shift") or 1.0

    def _log_shift(self, shape: Sequence[int], steps: int | None) -> float:
        tokens = math.prod(shape[1:]) / self.family.patch**2
        return self.family.log_shift(self._config, tokens, steps)


def _inside(share: float) -> float:
    return min(max(share, 1e-7), 1 - 1e-7)


def _shifted(level: float, shift: float) -> float:
    return shift * level / (1 + (shift - 1) * level)


def require_arguments(config: Config, target: type, field: str) -> None:
    """diffusers ignores an entry that it does not know, so a mistyped one would go unnoticed."""
    known = list(inspect.signature(target.__init__).parameters)[1:]  # type: ignore[misc]
    if unknown := [key for key in config if key not in known and not key.startswith("_")]:
        raise BadInput(
            "ConfigInvalid",
            f"{field} has {', '.join(unknown)}, which {target.__name__} does not take. "
            f"It takes {', '.join(known)}.",
        )


def corrected_scheduler(config: Config, corrections: Config, chosen: Config) -> Config:
    """A pipeline's scheduler config, with what a model's own file says. `chosen` is the user's."""
    corrected = {**config, **corrections}
    if not corrections.get(_ZERO_SNR):
        return corrected
    corrected["timestep_spacing"] = "trailing"  # sampling must start from pure noise
    scheduler = _scheduler_class({**config, **chosen})
    if _ZERO_SNR in inspect.signature(scheduler).parameters:
        return corrected
    if "_class_name" in chosen:
        raise BadInput(
            "SchedulerInvalid",
            f"The model's file holds ztsnr, but {scheduler.__name__} cannot end at zero SNR. Set "
            f"diffusion.scheduler._class_name to one that can, such as {_ZERO_SNR_SCHEDULER}.",
        )
    return corrected | {"_class_name": _ZERO_SNR_SCHEDULER}


def scheduler_corrections(config: Config, marked: Config, chosen: Config) -> Config:
    """The entries that a model's file has `marked`, and that would otherwise be different."""
    if chosen.get("prediction_type") == "epsilon":
        return {}  # at zero SNR there is no noise to predict: the input is the answer
    return {k: v for k, v in marked.items() if k not in chosen and config.get(k) != v}


def _scheduler_class(config: Config) -> Any:
    name = str(config.get("_class_name"))
    scheduler = getattr(diffusers, name, None) if name.endswith("Scheduler") else None
    if scheduler is None:
        message = f"diffusers has no scheduler {name}. Set diffusion.scheduler._class_name."
        raise BadInput("SchedulerInvalid", message)
    return scheduler


def _scheduler(config: Config, changes: Config) -> Any:
    scheduler = _scheduler_class({**config, **changes})
    require_arguments(changes, scheduler, "diffusion.scheduler")
    known = inspect.signature(scheduler.__init__).parameters
    try:
        return scheduler(**{k: v for k, v in {**config, **changes}.items() if k in known})
    except (ValueError, TypeError, NotImplementedError, ImportError) as error:
        message = f"{scheduler.__name__} refuses its config: {error}"
        raise BadInput("SchedulerInvalid", message) from error
