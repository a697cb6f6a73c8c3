"""Pixels and captions in, a family's named tensors out. Each part loads when first needed."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import torch

from stoker_api.encoder import EncoderSpec
from stoker_worker.autoencoders import autoencoder_of
from stoker_worker.autoencoders.autoencoder import Encode
from stoker_worker.autoencoders.latents import Geometry, Normalisation
from stoker_worker.diffusion.components import locate_components, pinned
from stoker_worker.families import wan, wan_condition
from stoker_worker.families.text_encoder import TextEncoder, TokenLimit
from stoker_worker.runtime.device import compute_dtype, true_fp32
from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.loading import load_tokenizer

# Raise these when the same weights would give other numbers: every dataset is then encoded again.
PIXEL_VERSION = 1
TEXT_VERSION = 1

_CPU = torch.device("cpu")
_PixelModels = tuple[Encode, wan_condition.FrameFeatures | None]


class Encoder:
    """Results stay on the device, in float32, and nothing here waits for the device."""

    def __init__(self, spec: EncoderSpec, hub: Hub, device: torch.device = _CPU) -> None:
        self.spec, self._hub, self.device = spec, hub, device
        self.components = locate_components(spec, hub)
        self.family = self.components.family
        self.autoencoder = vae = autoencoder_of(self.components.vae)
        multiple = vae.spatial * self.family.patch
        self.geometry = Geometry(
            self.family.is_video, vae.channels, vae.spatial, vae.temporal, multiple
        )
        self.text_tensors = self.family.text_tensors
        self._given = wan.GIVEN_FRAMES[self.components.conditioning]
        self._dtype = compute_dtype(device, spec.precision)
        self._text_dtype = compute_dtype(device) if spec.precision == "fp16" else self._dtype
        self._vae: Any = None
        self._pixels: _PixelModels | None = None
        self._text: list[TextEncoder] = []
        # Of two text encoders, the last is the one whose every token the denoiser reads.
        tokenizer = partial(load_tokenizer, self.components.tokenizers[-1])
        self.cuts_caption = TokenLimit(self._token_limit(), tokenizer).cuts

    @classmethod
    def from_description(cls, described: Config) -> "Encoder":
        """The models that encoded a dataset, given what `describe` returned then."""
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return cls(EncoderSpec.model_validate(described["spec"]), Hub(), device)

    @cached_property
    def normalisation(self) -> Normalisation:
        return self.autoencoder.normalisation()

    @cached_property
    def pixel_key(self) -> str:
        """Changes whenever the tensors of `encode_pixels` would."""
        parts = filter(None, [self.components.vae, self.components.image_encoder])
        options = [
            self.components.conditioning,
            self.components.image_processor,
            self.spec.precision,
        ]
        return _key(PIXEL_VERSION, [part.identity for part in parts], options)

    @cached_property
    def text_key(self) -> str:
        """Changes whenever the tensors of `encode_captions` would."""
        models = [part.identity for part in self.components.text_encoders]
        tokenizers = [source.settings_digest() for source in self.components.tokenizers]
        options = [self.family.name, self.components.max_tokens, self.spec.precision]
        return _key(TEXT_VERSION, models, tokenizers, options)

    def describe(self) -> dict[str, Any]:
        """For the dataset's descriptor. It reads a few values from each weight file."""
        parts = {**self.components.by_field, "imageEncoder": self.components.image_encoder}
        return {
            "family": self.family.name,
            "spec": pinned(self.spec, self._hub).to_dict(),
            "geometry": asdict(self.geometry),
            "normalisation": asdict(self.normalisation),
            "conditioning": self.components.conditioning,
            "maxTokens": self.components.max_tokens,
            "parts": {field: part.describe() for field, part in parts.items() if part},
        }

    def pixel_shapes(self, frames: int, height: int, width: int) -> dict[str, tuple[int, ...]]:
        """What `encode_pixels` gives for one sample."""
        latent = self.geometry.latent_shape(frames, height, width)
        shapes = {"vae_latent": latent}
        if not self.autoencoder.has_time_axis:
            shapes["vae_latent_std"] = latent
        if self._given:
            shapes["first_frame_latent"] = latent
        if vision := self.components.image_encoder:
            shapes["clip_feature"] = wan_condition.feature_shape(vision, len(self._given))
        return shapes

    def text_floats(self, caption: str) -> int:
        """Roughly how many numbers a caption's tensors hold, without loading a tokenizer."""
        configs = [
            part.config.get("text_config", part.config) for part in self.components.text_encoders
        ]
        if "d_model" not in configs[-1]:
            return sum(
                each.get("max_position_embeddings", 77) * each["hidden_size"] for each in configs
            )
        limit = self.components.max_tokens
        tokens = limit if self.family.pads_text else min(limit, 1 + len(caption) // 4)
        return tokens * configs[-1]["d_model"]

    def load_pixels(self) -> None:
        """Load the VAE, and check its fast path against diffusers on these weights."""
        if self._pixels is None:
            with torch.no_grad(), true_fp32():
                encode = self.autoencoder.checked_encoder(self._load_vae(), self._dtype)
            self._pixels = encode, self._load_features(self._dtype)

    def load_text(self) -> None:
        self._text = self._text or self.components.load_text(self._text_dtype, self.device)

    def unload(self) -> None:
        self._vae, self._pixels, self._text = None, None, []

    @torch.no_grad()
    def encode_pixels(self, pixels: torch.Tensor, fp32: bool = False) -> Tensors:
        """uint8 [B, T, H, W, 3] to tensors [B, ...]. Images have T = 1.

        `vae_latent` is the raw posterior mean. Pixels are best left in pinned host memory, where
        CLIP's frames are resized.
        """
        encode, features = self._pixel_models(fp32)
        on_device = pixels.to(self.device, non_blocking=True)
        with true_fp32():
            latent = encode(on_device)
            if not self.autoencoder.has_time_axis:
                mean, log_variance = latent.chunk(2, dim=1)
                std = (log_variance.clamp(-30, 20) / 2).exp()
                return {"vae_latent": mean, "vae_latent_std": std}
            tensors = {"vae_latent": latent if self.geometry.video else latent[:, :, 0]}
            if self._given:
                latents = encode(wan_condition.only_frames(on_device, self._given))
                normalised = [self.normalisation.apply(each) for each in latents]
                tensors["first_frame_latent"] = torch.stack(normalised)
            if features:
                tensors["clip_feature"] = features(pixels, self._given)
        return tensors

    @torch.no_grad()
    def encode_captions(self, captions: Sequence[str], fp32: bool = False) -> list[Tensors]:
        """`text_tensors` for each caption. Captions of like length make the cheapest batch."""
        if fp32 and self._text_dtype != torch.float32:
            encoders = self.components.load_text(torch.float32, self.device)  # too large to keep
        else:
            self.load_text()
            encoders = self._text
        encoded = self.family.encode_text(captions, encoders)
        return [{name: tensor.float() for name, tensor in each.items()} for each in encoded]

    @torch.no_grad()
    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        """One `vae_latent` to uint8 [T, H, W, 3] on the host."""
        return self.autoencoder.decode(self._load_vae(), latent)

    def _token_limit(self) -> int:
        config = self.components.text_encoders[-1].config
        config = config.get("text_config", config)
        is_t5 = "d_model" in config
        return self.components.max_tokens if is_t5 else config.get("max_position_embeddings", 77)

    def _pixel_models(self, fp32: bool) -> _PixelModels:
        if fp32 and self._dtype != torch.float32:
            encode = self.autoencoder.reference_encoder(self._load_vae(), torch.float32)
            return encode, self._load_features(torch.float32)
        self.load_pixels()
        assert self._pixels
        return self._pixels

    def _load_features(self, dtype: torch.dtype) -> wan_condition.FrameFeatures | None:
        if part := self.components.image_encoder:
            return wan_condition.FrameFeatures(
                part, self.components.image_processor, dtype, self.device
            )
        return None

    def _load_vae(self) -> Any:
        if self._vae is None:
            self._vae = self.components.vae.load(torch.float32, self.device)
        return self._vae


def _key(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
