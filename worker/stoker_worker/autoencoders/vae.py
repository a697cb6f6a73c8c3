"""Runs a VAE: the fast encoder once it has agreed with diffusers' own, and the decoder."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from stoker_worker.runtime.device import is_out_of_memory

log = logging.getLogger(__name__)

# Pixels [B, T, H, W, 3] to float32: the posterior mean of clips, [B, C, T, H, W], or the mean and
# log variance of images, [B, 2C, H, W].
Encode = Callable[[torch.Tensor], torch.Tensor]

FP32_TOLERANCE = 1e-4
HALF_ALLOWANCE = 1.5  # times the error of diffusers' encoder in bf16


def checked_encoder(vae: Any, dtype: torch.dtype, is_video: bool) -> Encode:
    """The fast path if it passes on these very weights, else the reference. `vae` is in fp32."""
    try:
        fast = _fast_encoder(vae, dtype, is_video)
        error, limit = _compare(fast, vae, dtype, is_video)
    except Exception as failure:  # an architecture that it does not cover, or a missing compiler
        if is_out_of_memory(failure):
            raise
        log.warning("Encoding with diffusers' VAE, since the fast path cannot run: %r", failure)
        return reference_encoder(vae, dtype, is_video)
    if error <= limit:
        log.info("The VAE's fast path is within %.1e of diffusers in fp32", error)
        return fast
    log.warning(
        "Encoding with diffusers' VAE, since the fast path is off by %.1e, past %.1e", error, limit
    )
    return reference_encoder(vae, dtype, is_video)


def reference_encoder(vae: Any, dtype: torch.dtype, is_video: bool) -> Encode:
    if dtype != vae.dtype:
        vae = torch.nn.Module.to(copy.deepcopy(vae), dtype)

    def encode(pixels: torch.Tensor) -> torch.Tensor:
        scaled = (pixels.permute(0, 4, 1, 2, 3).float() / 127.5 - 1).to(dtype).contiguous()
        if is_video:
            return vae.encode(scaled).latent_dist.mean.float()
        return vae.encode(scaled[:, :, 0]).latent_dist.parameters.float()

    return encode


def decode(vae: Any, latent: torch.Tensor) -> torch.Tensor:
    """One raw latent to uint8 [T, H, W, 3]. Tiles show seams, so they are a last resort."""
    batch = latent[None].to(vae.device, vae.dtype)
    try:
        pixels = vae.decode(batch).sample[0]
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        pixels = None
    if pixels is None:  # out here, the failed attempt's memory is free
        vae.enable_tiling()
        pixels = vae.decode(batch).sample[0]
        vae.disable_tiling()
    frames = pixels if pixels.ndim == 4 else pixels[:, None]
    return ((frames.float() + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 3, 0).cpu()


def _fast_encoder(vae: Any, dtype: torch.dtype, is_video: bool) -> Encode:
    if is_video:
        from stoker_worker.autoencoders.wan_vae import WanEncoder

        encode_clip = WanEncoder(vae, dtype)
        return lambda clips: torch.stack([encode_clip(clip) for clip in clips])
    from stoker_worker.autoencoders.image_vae import ImageEncoder

    encode_images = ImageEncoder(vae, dtype)
    return lambda pixels: encode_images(pixels[:, 0])


def _compare(fast: Encode, vae: Any, dtype: torch.dtype, is_video: bool) -> tuple[float, float]:
    """The fast path's error on a probe, and the most that it may be."""
    probe = _probe(vae.device, is_video)
    reference = partial(reference_encoder, vae, is_video=is_video)
    exact = reference(torch.float32)(probe)

    def error_of(encode: Encode) -> float:
        # The log variance is far larger than the mean, and would hide the mean's error.
        channels = slice(None if is_video else exact.shape[1] // 2)
        return float((encode(probe) - exact)[:, channels].norm() / exact[:, channels].norm())

    if dtype == torch.float32:
        return error_of(fast), FP32_TOLERANCE
    return error_of(fast), HALF_ALLOWANCE * error_of(reference(torch.bfloat16))


def _probe(device: torch.device, is_video: bool) -> torch.Tensor:
    """Moving patches of colour with some grain: like footage, and small enough to cost little."""
    frames, side = (21, 128) if device.type == "cuda" else (9, 32)
    size = (frames, side, side) if is_video else (1, 2 * side, 2 * side)
    generator = torch.Generator().manual_seed(0)
    patches = F.interpolate(torch.rand(1, 3, 4, 8, 8, generator=generator), size, mode="trilinear")
    picture = patches * 224 + torch.rand(patches.shape, generator=generator) * 31
    return picture.byte().permute(0, 2, 3, 4, 1).contiguous().to(device)
