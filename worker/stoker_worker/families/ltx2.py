"""LTX-2, 2.3 and 2.5, without sound. Caches the video embedding that the connectors make of all
of Gemma's states. They fill the padding with tokens of their own, so every row is kept.

The denoiser has a stream for video and one for audio. Without audio, Lightricks' own code skips
the attention between the two. diffusers calls that `isolate_modalities`, and still wants an audio
input: it gets one token, which has no effect on the video.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from stoker_api.protocol import BadInput
from stoker_worker.families.common.family import Family, Shapes
from stoker_worker.families.common.text_encoder import TextEncoder, TextSlot
from stoker_worker.families.common.tokens import clean_first_frame
from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.conversion import renamed
from stoker_worker.weights.lora import LoraLayers, lora_tensors

_TEXT_TO_VIDEO, _IMAGE_TO_VIDEO = "LTX2Pipeline", "LTX2ImageToVideoPipeline"
_GEMMA_3, _GEMMA_4 = "Gemma3ForConditionalGeneration", "Gemma4UnifiedForConditionalGeneration"
_CONNECTORS = TextSlot("LTX2TextConnectors", "connectors", tokenizer=None)

_SINCE_2_3 = (
    *("gated_attn", "audio_gated_attn", "perturbed_attn"),
    *("cross_attn_mod", "audio_cross_attn_mod"),
)
_VERSION_2_3 = {
    **dict.fromkeys(_SINCE_2_3, True),
    "rope_type": "split",
    "use_prompt_embeddings": False,
}
_AUDIO_LAYERS_OF_A_BLOCK = (
    *("audio_attn1", "audio_attn2", "audio_ff"),
    *("audio_to_video_attn", "video_to_audio_attn"),
)
_ORIGINAL_LAYERS = {
    r"^(audio_)?proj_in\.": r"\1patchify_proj.",
    r"^(audio_)?time_embed\.": r"\1adaln_single.",
    r"prompt_adaln\.": "prompt_adaln_single.",
    r"^av_cross_attn_(\w+_scale_shift)\.": r"av_ca_\1_adaln_single.",
    r"^av_cross_attn_\w+_(\w2\w_gate)\.": r"av_ca_\1_adaln_single.",
}


class Ltx2(Family):
    name = "ltx2"
    pipelines = (_TEXT_TO_VIDEO, _IMAGE_TO_VIDEO)
    vae_class = "AutoencoderKLLTX2Video"
    text_slots = (TextSlot(_GEMMA_3), _CONNECTORS)
    denoiser_class = "LTX2VideoTransformer3DModel"
    text_width = "caption_channels"
    published = {
        "2": {"rope_type": "split"},
        "2.3": _VERSION_2_3,
        "2.5": {**_VERSION_2_3, "ff_bias": False, "use_keyframes_abs_pos_embedding": True},
    }
    bucket = (640, 32)  # for 3:2, 768x512
    patch = 1
    is_video = True
    fps = 24.0
    max_tokens = 1024
    pads_text = True
    keeps_first_frame = True
    scheduler = {
        "_class_name": "FlowMatchEulerDiscreteScheduler",
        "use_dynamic_shifting": True,
        "base_shift": 0.95,
        "max_shift": 2.05,
        "base_image_seq_len": 1024,
        "max_image_seq_len": 4096,
        "shift_terminal": 0.1,
    }
    guidance = 3.0
    linear_sigmas = True
    blocks = ("LTX2VideoTransformerBlock",)
    lora_loader = "LTX2LoraLoaderMixin"
    lora_targets = tuple(f"attn{n}.{layer}" for n in "12" for layer in Family.lora_targets)
    # The audio stream, what joins it to the video, and a mark that these pipelines never set.
    idle_weights = r".*(audio|a2v)|av_cross_attn|keyframes_abs_pos_embedding"
    file_names = {"prompt_adaln_single": "prompt_adaln"}
    unused_tensors = r"(video|audio)_embeddings_connector\."

    def __init__(self, index: Config, vae_config: Config) -> None:
        super().__init__(index, vae_config)
        if _GEMMA_4 in index.get("text_encoder", ()):
            self.text_slots = (TextSlot(_GEMMA_4), _CONNECTORS)

    def text_shapes(self, configs: Sequence[Config], tokens: int) -> Shapes:
        gemma, connectors = configs
        if "caption_channels" not in connectors:
            raise BadInput(
                "ModelIncomplete",
                "The connectors have no text_embedding_projection. Set model.textEncoder2 to a "
                "whole checkpoint, or to a pipeline's connectors.",
            )
        made = gemma["num_hidden_layers"] + 1, gemma["hidden_size"]
        taken = connectors["text_proj_in_factor"], connectors["caption_channels"]
        if made != taken:
            raise BadInput(
                "ModelInvalid",
                f"The text encoder makes {made[0]} states of width {made[1]}, but the connectors "
                f"take {taken[0]} of width {taken[1]}. Set model.textEncoder to the Gemma that "
                "this model was published with.",
            )
        heads = connectors["video_connector_num_attention_heads"]
        width = heads * connectors["video_connector_attention_head_dim"]
        return {"text_embedding": (_padded_length(tokens, connectors), width)}

    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        gemma, connectors = encoders[0], encoders[1].model
        connectors.audio_text_proj_in, connectors.audio_connector = _Skipped(), _SkippedConnector()
        length = _padded_length(gemma.max_tokens, connectors.config)
        tokens = gemma.tokenize([caption.strip() for caption in captions], padding_side="left")
        masks = tokens["attention_mask"]
        # Gemma is spared most of the padding, but each token keeps the position that it has there.
        spared = length - masks.shape[1]
        positions = torch.arange(spared, length, device=masks.device).expand_as(masks)
        states = gemma.hidden_states(tokens | {"position_ids": positions})
        encoded = []
        for row, mask in enumerate(masks):  # one at a time: at full length, each takes gigabytes
            stacked = torch.stack([each[row] for each in states], dim=-1)
            padded = F.pad(stacked, (0, 0, 0, 0, spared, 0)), F.pad(mask, (spared, 0))
            video, _, _ = connectors(*(each[None] for each in padded), padding_side="left")
            encoded.append({"text_embedding": video[0]})
        return encoded

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        config, (rows, _, *grid) = denoiser.config, noisy.shape
        # Time is counted in seconds, and the clips of one batch may differ in their rates.
        places = denoiser.rope.prepare_video_coords(rows, *grid, noisy.device, fps=1.0)
        places[:, 0] /= given["fps"].view(rows, 1, 1)
        is_continued = "first_frame" in given
        audio_text = (
            "caption_channels" if config.use_prompt_embeddings else "audio_cross_attention_dim"
        )
        video, _ = denoiser(
            hidden_states=noisy.flatten(2).mT,
            encoder_hidden_states=given["text_embedding"],
            encoder_attention_mask=given.get("text_mask"),
            timestep=clean_first_frame(timesteps, noisy, self.patch) if is_continued else timesteps,
            sigma=timesteps,
            video_coords=places,
            isolate_modalities=True,
            audio_hidden_states=noisy.new_zeros(rows, 1, config.audio_in_channels),
            audio_encoder_hidden_states=noisy.new_zeros(rows, 1, config[audio_text]),
            audio_timestep=timesteps,
            audio_num_frames=1,
            use_cross_timestep=True,  # or an embedding that nothing reads is made for every token
            return_dict=False,
        )
        return video.mT.unflatten(2, grid)

    def input_config(self, channels: int, text: Shapes, chosen: Config) -> Config:
        width = {self.text_width_entry(chosen): text["text_embedding"][-1]}
        return {"in_channels": channels, "out_channels": channels, **width}

    def text_width_entry(self, denoiser_config: Config) -> str:
        """From 2.3 on, the denoiser takes the text as it is, without a projection."""
        is_projected = denoiser_config.get("use_prompt_embeddings", True)
        return self.text_width if is_projected else "cross_attention_dim"

    def config_from(self, weights: Tensors, like: Config) -> Config:
        is_first_version = "caption_projection.linear_1.weight" in weights
        return {
            **like,
            **dict.fromkeys(_SINCE_2_3, not is_first_version),
            "use_prompt_embeddings": is_first_version,
            "ff_bias": "transformer_blocks.0.ff.net.2.bias" in weights,
            "use_keyframes_abs_pos_embedding": "keyframes_abs_pos_embedding" in weights,
        }

    def pipeline_entries(self, denoiser_config: Config, conditioning: str) -> Config:
        return {"_class_name": _TEXT_TO_VIDEO if conditioning == "none" else _IMAGE_TO_VIDEO}

    def adjust(self, denoiser: Any) -> None:
        """The blocks' audio layers are nearly a third of the weights. They take no memory now."""
        for block in denoiser.transformer_blocks:
            for layer in _AUDIO_LAYERS_OF_A_BLOCK:
                setattr(block, layer, _Skipped())
        for name, parameter in denoiser.named_parameters():
            if re.match(self.idle_weights, name):
                parameter.requires_grad_(False)

    def log_shift(self, scheduler_config: Config, tokens: float, steps: int | None) -> float:
        """The pipeline's line reaches a shift of 280 for five seconds at 720p, where training would
        see little but noise. So training stops at the scheduler's `max_shift`."""
        on_line = super().log_shift(scheduler_config, tokens, steps)
        return min(on_line, scheduler_config["max_shift"]) if steps is None else on_line

    def comfy_lora(self, layers: LoraLayers) -> Tensors:
        return renamed(lora_tensors("", layers), {**_ORIGINAL_LAYERS, "^": "diffusion_model."})


class _Skipped(nn.Module):
    """Stands in for an audio layer, whose output nothing reads."""

    def forward(self, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        return hidden_states


class _SkippedConnector(nn.Module):
    def forward(self, *states_and_mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return states_and_mask


def _padded_length(tokens: int, connectors: Config) -> int:
    """The connectors take only a multiple of the count of their own tokens."""
    step = connectors["video_connector_num_learnable_registers"] or 1
    return step * math.ceil(tokens / step)
