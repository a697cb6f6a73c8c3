"""Wan2.1 and Wan2.2. Caches umT5's states at the caption's length.

I2V and Fun-InP models take their given frames as extra channels, and Wan2.1's also take CLIP's
view of them. Wan2.2's 5B model, which has a VAE of its own, keeps the first frame in its place.
Wan2.2's A14B models have one denoiser for high noise levels and one for low.
"""

import html
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from stoker_worker.families.common.family import Family, Shapes
from stoker_worker.families.common.text_encoder import TextEncoder, TextSlot
from stoker_worker.families.common.tokens import clean_first_frame
from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.conversion import renamed
from stoker_worker.weights.lora import LoraLayers, lora_tensors

_MASK_CHANNELS = 4  # one for each of the frames that a latent frame stands for
_CLIP_TOKENS = 257  # of ViT-H/14
_TEXT_TO_VIDEO, _IMAGE_TO_VIDEO = "WanPipeline", "WanImageToVideoPipeline"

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
    pipelines = (
        *(_TEXT_TO_VIDEO, _IMAGE_TO_VIDEO, "WanVideoToVideoPipeline"),
        *("WanDMDPipeline", "WanCausalDMDPipeline"),  # FastVideo's
    )
    vae_class = "AutoencoderKLWan"
    text_slots = (TextSlot("UMT5EncoderModel"),)
    denoiser_class = "WanTransformer3DModel"
    text_width = "text_dim"
    published = {
        "14B": {},
        "1.3B": {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960},
        "5B": {
            **{"num_layers": 30, "num_attention_heads": 24, "ffn_dim": 14336},
            **{"in_channels": 48, "out_channels": 48},
        },
    }
    is_video = True
    is_read_by_fastvideo = True
    guidance = 5.0
    blocks = ("WanTransformerBlock",)
    lora_loader = "WanLoraLoaderMixin"
    lora_targets = (*Family.lora_targets, "ffn.net.0.proj", "ffn.net.2")
    original_classes = ("WanModel",)
    file_names = {r"img_emb\.emb_pos": "condition_embedder.image_embedder.pos_embed"}
    unused_tensors = r".*norm_added_q"
    expert_folders = {
        "high": ("transformer", "high_noise_model"),
        "low": ("transformer_2", "low_noise_model"),
    }
    expert_file = r"(high|low)[-_ ]?noise"

    def __init__(self, index: Config, vae_config: Config) -> None:
        super().__init__(index, vae_config)
        self.has_experts = index.get("boundary_ratio") is not None
        self.keeps_first_frame = is_5b = bool(vae_config.get("patch_size"))
        self.fps = 24.0 if is_5b else 16.0
        self.bucket = (960, 32) if is_5b else (624, 32)  # for 16:9, 1280x704 and 832x480
        self.scheduler = {
            "_class_name": "UniPCMultistepScheduler",
            "prediction_type": "flow_prediction",
            "use_flow_sigmas": True,
            "flow_shift": 5.0 if is_5b else 3.0,
        }

    def text_shapes(self, configs: Sequence[Config], tokens: int) -> Shapes:
        return {"text_embedding": (tokens, configs[0]["d_model"])}

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        import ftfy

        cleaned = [html.unescape(html.unescape(ftfy.fix_text(caption))) for caption in captions]
        rows = encoders[0].at_true_length([" ".join(caption.split()) for caption in cleaned])
        return [{"text_embedding": row} for row in rows]

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        text = given["text_embedding"]
        if "first_frame" in given:
            timesteps = clean_first_frame(timesteps, noisy, self.patch)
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

    def input_config(self, channels: int, text: Shapes, chosen: Config) -> Config:
        is_conditioned = chosen.get("in_channels", channels) > channels
        return {
            "in_channels": 2 * channels + _MASK_CHANNELS if is_conditioned else channels,
            "out_channels": channels,
            "text_dim": text["text_embedding"][-1],
        }

    def config_from(self, weights: Tensors, like: Config) -> Config:
        width, channels, *patch = weights["patch_embedding.weight"].shape
        # No shape shows the heads. An original folder's config counts them.
        heads = like.get("num_heads") or max(1, width // like.get("attention_head_dim", 128))
        clip = weights.get("condition_embedder.image_embedder.norm1.weight")
        places = weights.get("condition_embedder.image_embedder.pos_embed")
        return {
            **like,
            "num_layers": sum(key.endswith(".attn1.to_q.weight") for key in weights),
            "num_attention_heads": heads,
            "attention_head_dim": width // heads,
            "patch_size": patch,
            "in_channels": channels,
            "out_channels": len(weights["proj_out.weight"]) // math.prod(patch),
            "ffn_dim": weights["blocks.0.ffn.net.2.weight"].shape[1],
            "text_dim": weights["condition_embedder.text_embedder.linear_1.weight"].shape[1],
            "freq_dim": weights["condition_embedder.time_embedder.linear_1.weight"].shape[1],
            "image_dim": None if clip is None else len(clip),
            "added_kv_proj_dim": None if clip is None else width,
            "pos_embed_seq_len": None if places is None else places.shape[1],
        }

    def pipeline_entries(self, denoiser_config: Config, conditioning: str) -> Config:
        if not self.keeps_first_frame:
            conditioning = self.conditioning_of(denoiser_config)
        return {
            "_class_name": _TEXT_TO_VIDEO if conditioning == "none" else _IMAGE_TO_VIDEO,
            "expand_timesteps": self.keeps_first_frame,
            "boundary_ratio": self._boundary(denoiser_config) if self.has_experts else None,
        }

    def noise_range(self, expert: str, denoiser_config: Config) -> tuple[float, float]:
        boundary = self._boundary(denoiser_config)
        return (boundary, 1.0) if expert == "high" else (0.0, boundary)

    def conditioning_of(self, denoiser_config: Config) -> str:
        """Fun-InP takes a last frame too, if there is one."""
        if denoiser_config["in_channels"] > denoiser_config["out_channels"]:
            return "firstAndLastFrame" if denoiser_config.get("pos_embed_seq_len") else "firstFrame"
        return "none"

    def condition(self, latent: torch.Tensor, conditioning: str | None) -> torch.Tensor:
        """The latent, under a mask of its given frames."""
        mask = latent.new_zeros(_MASK_CHANNELS, *latent.shape[1:])
        if conditioning is None:
            mask[:] = 1
        mask[:, 0] = 1  # the first latent frame stands for the first frame alone
        if conditioning == "firstAndLastFrame":
            mask[-1, -1] = 1
        return torch.cat([mask, latent])

    def feature_shape(self, denoiser_config: Config) -> tuple[int, int] | None:
        width = denoiser_config["image_dim"]
        return (denoiser_config["pos_embed_seq_len"] or _CLIP_TOKENS, width) if width else None

    def comfy_lora(self, layers: LoraLayers) -> Tensors:
        return lora_tensors("diffusion_model.", renamed(layers, _ORIGINAL_LAYERS))

    def _boundary(self, denoiser_config: Config) -> float:
        """The pipeline's, or else that of the published model of this kind."""
        published = 0.875 if self.conditioning_of(denoiser_config) == "none" else 0.9
        return self.index.get("boundary_ratio") or published
