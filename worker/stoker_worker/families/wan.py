"""Wan2.1: text-to-video, I2V and Fun-InP. Caches umT5's states at the caption's length.

With conditioning it also caches `first_frame_latent`, the normalised latent of a grey clip that
holds only the given frames, and `clip_feature`, CLIP's penultimate states for those frames.
"""

import html
import re
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from stoker_worker.families.family import Family
from stoker_worker.families.text_encoder import TextEncoder
from stoker_worker.weights import Config, Tensors

MASK_CHANNELS = 4  # one for each of the frames that a latent frame stands for
GIVEN_FRAMES = {"none": [], "firstFrame": [0], "firstAndLastFrame": [0, -1]}

_ORIGINAL_LAYERS = {
    r"attn1\.": "self_attn.",
    r"attn2\.": "cross_attn.",
    r"to_([qkv])$": r"\1",
    r"to_out\.0$": "o",
    r"add_([kv])_proj$": r"\1_img",
    r"ffn\.net\.(\d)(\.proj)?$": r"ffn.\1",
    r"^proj_out$": "head.head",
    r"condition_embedder\.time_proj$": "time_projection.1",
    r"condition_embedder\.(time|text)_embedder\.linear_1$": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2$": r"\1_embedding.2",
    r"condition_embedder\.image_embedder\.ff\.net\.0\.proj$": "img_emb.proj.1",
    r"condition_embedder\.image_embedder\.ff\.net\.2$": "img_emb.proj.3",
}


class Wan(Family):
    name = "wan"
    pipeline_prefix = "Wan"
    vae_class = "AutoencoderKLWan"
    text_classes = ("UMT5EncoderModel",)
    denoiser_class = "WanTransformer3DModel"
    is_video = True
    fps = 16.0
    scheduler: ClassVar[Config] = {
        "_class_name": "UniPCMultistepScheduler",
        "prediction_type": "flow_prediction",
        "use_flow_sigmas": True,
        "flow_shift": 3.0,
    }
    guidance = 5.0
    lora_loader = "WanLoraLoaderMixin"
    lora_targets = (*Family.lora_targets, "ffn.net.0.proj", "ffn.net.2")

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        import ftfy

        cleaned = [html.unescape(html.unescape(ftfy.fix_text(caption))) for caption in captions]
        rows = encoders[0].at_true_length([" ".join(caption.split()) for caption in cleaned])
        return [{"text_embedding": row} for row in rows]

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        text = given["text_embedding"]
        if "condition" in given:
            noisy = torch.cat([noisy, given["condition"]], dim=1)
        features = given.get("clip_feature")
        if features is not None and denoiser.config.pos_embed_seq_len:
            features = features.unflatten(1, (2, -1)).flatten(0, 1)  # a row for each given frame
        return denoiser(
            hidden_states=noisy,
            timestep=timesteps,
            # Wan has no mask: it attends to zeros, up to a fixed length.
            encoder_hidden_states=F.pad(text, (0, 0, 0, self.max_tokens - text.shape[1])),
            encoder_hidden_states_image=features,
            return_dict=False,
        )[0]

    def input_config(self, channels: int, text: Tensors, chosen: Config) -> Config:
        width = text["text_embedding"].shape[-1]
        return {"in_channels": channels, "out_channels": channels, "text_dim": width}

    def pipeline_class(self, denoiser_config: Config) -> str:
        is_conditioned = conditioning_of(denoiser_config) != "none"
        return "WanImageToVideoPipeline" if is_conditioned else "WanPipeline"

    def comfy_lora(self, layer: str, down: torch.Tensor, up: torch.Tensor) -> Tensors:
        for pattern, original in _ORIGINAL_LAYERS.items():
            layer = re.sub(pattern, original, layer)
        key = f"diffusion_model.{layer}"
        return {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}


def conditioning_of(denoiser_config: Config) -> str:
    """The least that a denoiser must be given. Fun-InP takes a last frame too, if there is one."""
    if denoiser_config["in_channels"] == denoiser_config["out_channels"]:
        return "none"
    return "firstAndLastFrame" if denoiser_config.get("pos_embed_seq_len") else "firstFrame"


def with_mask(latent: torch.Tensor, conditioning: str | None) -> torch.Tensor:
    """A normalised [C, T, H, W] latent under the mask of its given frames; None gives them all."""
    mask = latent.new_zeros(MASK_CHANNELS, *latent.shape[1:])
    if conditioning is None:
        mask[:] = 1
    mask[:, 0] = 1  # the first latent frame stands for the first frame alone
    if conditioning == "firstAndLastFrame":
        mask[-1, -1] = 1
    return torch.cat([mask, latent])
