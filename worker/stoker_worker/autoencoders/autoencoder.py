"""What a VAE class says of itself, and the check that its fast encoder must pass."""

import copy
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from stoker_worker.autoencoders.latents import Normalisation
from stoker_worker.runtime.device import is_out_of_memory
from stoker_worker.weights.network import Network

log = logging.getLogger(__name__)

# Pixels [B, T, H, W, 3] to float32. With a time axis that is the posterior mean, [B, C, T, H, W].
# Without one it is the mean and the log variance, [B, 2C, H, W].
Encode = Callable[[torch.Tensor], torch.Tensor]

FP32_TOLERANCE = 1e-4
HALF_ALLOWANCE = 1.5  # times the error of diffusers' encoder in bf16


class Autoencoder(ABC):
    """Made from the config alone. A method's `vae` is the loaded diffusers model, in fp32."""

    class_name: ClassVar[str]  # in diffusers
    has_time_axis: ClassVar[bool]  # in its latents, even if it only ever sees photos
    channels: int
    spatial: int  # pixels to a latent position, along each side
    temporal = 1  # a clip has 1 + temporal × k frames, and its latent 1 + k

    def __init__(self, network: Network) -> None:
        self.network = network

    @abstractmethod
    def normalisation(self) -> Normalisation:
        """It may read weights."""

    @abstractmethod
    def fast_encoder(self, vae: Any, dtype: torch.dtype) -> Encode | None:
        """None if this class has no fast path."""

    def checked_encoder(self, vae: Any, dtype: torch.dtype) -> Encode:
        """The fast path if it passes on these very weights, else the reference.

        A VAE that overflows in fp16, as SDXL's does on any picture, is run in fp32 instead.
        """
        try:
            if (fast := self.fast_encoder(vae, dtype)) is None:
                return self.reference_encoder(vae, dtype)
            error, limit = self._compare(fast, vae, dtype)
        except Exception as failure:  # an architecture that it does not cover, or no compiler
            if is_out_of_memory(failure):
                raise
            cause = f"cannot run: {failure!r}"
        else:
            if error <= limit < math.inf:  # and false if either is NaN
                log.info("The VAE's fast path is within %.1e of diffusers in fp32", error)
                return fast
            if dtype == torch.float16 and not math.isfinite(error):
                log.warning("Encoding in fp32, since this VAE overflows in fp16")
                del fast  # and its copy of the weights
                return self.checked_encoder(vae, torch.float32)
            cause = f"is off by {error:.1e}, past {limit:.1e}"
        log.warning("Encoding with diffusers' VAE, since the fast path %s", cause)
        return self.reference_encoder(vae, dtype)

    def reference_encoder(self, vae: Any, dtype: torch.dtype) -> Encode:
        if dtype != vae.dtype:
            vae = torch.nn.Module.to(copy.deepcopy(vae), dtype)

        def encode(pixels: torch.Tensor) -> torch.Tensor:
            scaled = self.reference_input(pixels).to(dtype).contiguous()
            if self.has_time_axis:
                return vae.encode(scaled).latent_dist.mean.float()
            return vae.encode(scaled[:, :, 0]).latent_dist.parameters.float()

        return encode

    def reference_input(self, pixels: torch.Tensor) -> torch.Tensor:
        """What diffusers' encoder takes: between -1 and 1, channels second."""
        return pixels.permute(0, 4, 1, 2, 3).float() / 127.5 - 1

    def decode(self, vae: Any, latent: torch.Tensor) -> torch.Tensor:
        """One raw latent to uint8 [T, H, W, 3]. Tiles show seams, so they are a last resort."""
        if self.has_time_axis and latent.ndim == 3:
            latent = latent[:, None]
        batch = latent[None].to(vae.device, vae.dtype)
        try:
            pixels = self.decode_batch(vae, batch)[0]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            pixels = None
        if pixels is None:  # out here, the failed attempt's memory is free
            vae.enable_tiling()
            pixels = self.decode_batch(vae, batch)[0]
            vae.disable_tiling()
        frames = pixels if pixels.ndim == 4 else pixels[:, None]
        return ((frames.float() + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 3, 0).cpu()

    def decode_batch(self, vae: Any, latents: torch.Tensor) -> torch.Tensor:
        """To RGB between -1 and 1, channels second."""
        return vae.decode(latents).sample

    def _compare(self, fast: Encode, vae: Any, dtype: torch.dtype) -> tuple[float, float]:
        """The fast path's error on the probes, and the most that it may be."""
        # A single frame takes other layers than a clip does, so a video VAE is tried on both.
        probes = [_probe(vae.device, is_video=False)]
        if self.temporal > 1:
            probes.append(_probe(vae.device, is_video=True))

        def means(encode: Encode) -> list[torch.Tensor]:
            # The log variance is far larger than the mean, and would hide the mean's error.
            return [encode(probe)[:, : self.channels] for probe in probes]

        exact = means(self.reference_encoder(vae, torch.float32))

        def error_of(encode: Encode) -> float:
            pairs = zip(means(encode), exact, strict=True)
            errors = [(found - right).norm() / right.norm() for found, right in pairs]
            return float(torch.stack(errors).max())  # unlike Python's, torch's max keeps a NaN

        if dtype == torch.float32:
            return error_of(fast), FP32_TOLERANCE
        rounded = self.reference_encoder(vae, torch.bfloat16)
        return error_of(fast), HALF_ALLOWANCE * error_of(rounded)


def _probe(device: torch.device, is_video: bool) -> torch.Tensor:
    """Moving patches of colour with some grain: like footage, and small enough to cost little."""
    frames, side = (21, 128) if device.type == "cuda" else (9, 32)
    size = (frames, side, side) if is_video else (1, 2 * side, 2 * side)
    generator = torch.Generator().manual_seed(0)
    patches = F.interpolate(torch.rand(1, 3, 4, 8, 8, generator=generator), size, mode="trilinear")
    picture = patches * 224 + torch.rand(patches.shape, generator=generator) * 31
    return picture.byte().permute(0, 2, 3, 4, 1).contiguous().to(device)
