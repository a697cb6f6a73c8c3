"""Pixels and captions in, a family's named tensors out. Each part loads when first needed."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import torch
from PIL import Image

from stoker_api.encoder import EncoderSpec
from stoker_worker.autoencoders import autoencoder_of
from stoker_worker.autoencoders.autoencoder import Encode
from stoker_worker.autoencoders.latents import Geometry, Normalisation
from stoker_worker.diffusion import given_frames
from stoker_worker.diffusion.components import locate_components, pinned
from stoker_worker.diffusion.references import empty_caption_names, ending_of
from stoker_worker.families import TextEncoder, TokenLimit
from stoker_worker.runtime.device import compute_dtype, true_fp32
from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.loading import load_tokenizer

# Raise these when the same weights would give other numbers: every dataset is then encoded again.
PIXEL_VERSION = 1
TEXT_VERSION = 1

_CPU = torch.device("cpu")
_PixelModels = tuple[Encode, given_frames.FrameFeatures | None]


class Encoder:
    """Results stay on the device, and nothing here waits for the device."""

    def __init__(self, spec: EncoderSpec, hub: Hub, device: torch.device = _CPU) -> None:
        self.spec, self._hub, self.device = spec, hub, device
        self.components = locate_components(spec, hub)
        self.family = self.components.family
        self.autoencoder = vae = autoencoder_of(self.components.vae)
        multiple = vae.spatial * self.family.patch
        self.geometry = Geometry(
            self.family.is_video, vae.channels, vae.spatial, vae.temporal, multiple
        )
        self.text_names = tuple(self._text_shapes(1))  # of the tensors that a denoiser is given
        # A first frame that stays in its place is the clip's own, so nothing more is cached.
        self._conditioning = (
            "none" if self.family.keeps_first_frame else self.components.conditioning
        )
        self._given = given_frames.GIVEN_FRAMES[self._conditioning]
        self._dtype = compute_dtype(device, spec.precision)
        self._text_dtype = compute_dtype(device) if spec.precision == "fp16" else self._dtype
        self._vae: Any = None
        self._pixels: _PixelModels | None = None
        self._text: list[TextEncoder] = []
        # Of two text encoders, the last is the one whose every token the denoiser reads.
        last = [each for each in self.components.text if each.tokenizer][-1]
        assert last.tokenizer
        self._token_limit = last.token_limit(self.components.max_tokens)
        limit = self._token_limit - self.family.template_tokens
        self.cuts_caption = TokenLimit(limit, partial(load_tokenizer, last.tokenizer)).cuts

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
            self._conditioning,
            self.components.image_processor,
            self.spec.precision,
        ]
        return _key(PIXEL_VERSION, [part.identity for part in parts], options)

    @cached_property
    def text_key(self) -> str:
        """Changes whenever the tensors of `encode_captions` would."""
        text = self.components.text
        models = [each.network.identity for each in text]
        tokenizers = [each.tokenizer.settings_digest() for each in text if each.tokenizer]
        options: list[Any] = [self.family.name, self.components.max_tokens, self.spec.precision]
        options += [each.picture_settings for each in text if each.picture_settings]
        options += self.family.text_options
        return _key(TEXT_VERSION, models, tokenizers, options)

    @property
    def caption_names(self) -> tuple[str, ...]:
        """Of every tensor that `encode_captions` may give."""
        return (*self.text_names, *empty_caption_names(self.text_names))

    def input_config(self, chosen: Config) -> Config:
        """The entries of a denoiser's config that these encoders decide."""
        return self.family.input_config(self.geometry.channels, self._text_shapes(1), chosen)

    def describe(self, *, without_weights: bool = False) -> dict[str, Any]:
        """For the dataset's descriptor. It reads a few values from each weight file."""
        parts = {**self.components.by_field, "imageEncoder": self.components.image_encoder}
        return {
            "family": self.family.name,
            "spec": pinned(self.spec, self._hub).to_dict(),
            "geometry": asdict(self.geometry),
            "normalisation": asdict(self.normalisation),
            "conditioning": self.components.conditioning,
            "maxTokens": self.components.max_tokens,
            "parts": {
                field: {"name": each.source.name} if without_weights else each.describe()
                for field, each in parts.items()
                if each
            },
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
            shapes["clip_feature"] = given_frames.feature_shape(vision, len(self._given))
        return shapes

    def text_floats(self, caption: str) -> int:
        """Roughly how many numbers a caption's tensors hold, without loading a tokenizer."""
        limit, tokens = self._token_limit, 1 + len(caption) // 4
        if self.family.pads_text:
            step = self.family.padding_step or limit
            tokens = step * math.ceil((tokens + self.family.template_tokens) / step)
        return sum(map(math.prod, self._text_shapes(min(limit, tokens)).values()))

    @property
    def text_bytes(self) -> int:
        """Of each number that `encode_captions` gives."""
        return self._text_dtype.itemsize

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

        `vae_latent` is the raw posterior mean, in float32. Pixels are best left in pinned host
        memory, where CLIP's frames are resized.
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
                latents = encode(given_frames.only_frames(on_device, self._given))
                normalised = [self.normalisation.apply(each) for each in latents]
                tensors["first_frame_latent"] = torch.stack(normalised)
            if features:
                tensors["clip_feature"] = features(pixels, self._given)
        return tensors

    @torch.no_grad()
    def encode_captions(
        self,
        captions: Sequence[str],
        fp32: bool = False,
        references: Sequence[torch.Tensor] = (),
    ) -> list[Tensors]:
        """Each caption's tensors, in the type that made them. Captions of like length make the
        cheapest batch. `references`, uint8 [1, H, W, 3], go with every one of the captions."""
        if fp32 and self._text_dtype != torch.float32:
            encoders = self.components.load_text(torch.float32, self.device)  # too large to keep
        else:
            self.load_text()
            encoders = self._text
        if not (references and self.family.text_sees_references):
            return self.family.encode_text(captions, encoders)
        pictures = [Image.fromarray(each[0].numpy()) for each in references]
        encoded = {
            caption: self.family.encode_with_references(caption, pictures, encoders)
            for caption in dict.fromkeys(["", *captions])
        }
        return [encoded[caption] | ending_of(encoded[""]) for caption in captions]

    @torch.no_grad()
    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        """One `vae_latent` to uint8 [T, H, W, 3] on the host."""
        return self.autoencoder.decode(self._load_vae(), latent)

    def _text_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        return self.family.text_shapes([each.config for each in self.components.text], tokens)

    def _pixel_models(self, fp32: bool) -> _PixelModels:
        if fp32 and self._dtype != torch.float32:
            encode = self.autoencoder.reference_encoder(self._load_vae(), torch.float32)
            return encode, self._load_features(torch.float32)
        self.load_pixels()
        assert self._pixels
        return self._pixels

    def _load_features(self, dtype: torch.dtype) -> given_frames.FrameFeatures | None:
        if part := self.components.image_encoder:
            return given_frames.FrameFeatures(
                part, self.components.image_processor, dtype, self.device
            )
        return None

    def _load_vae(self) -> Any:
        if self._vae is None:
            self._vae = self.components.vae.load(torch.float32, self.device)
        return self._vae


def _key(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
