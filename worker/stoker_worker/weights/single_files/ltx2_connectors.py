"""The connectors that turn Gemma's states into LTX-2's text embeddings.

A whole checkpoint keeps their first layer apart, and the rest among the denoiser's tensors. A file
of the denoiser alone may have only that rest.
"""

from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.conversion import renamed
from stoker_worker.weights.single_files.layout import FileLayout, count

_INSIDE = r"(model\.diffusion_model\.)?(?=\w+_embeddings_connector\.|text_embedding_projection\.)"
_NAMES = {
    r"^text_embedding_projection\.(\w*)aggregate_embed": r"\1text_proj_in",
    r"_embeddings_connector": "_connector",
    r"transformer_1d_blocks": "transformer_blocks",
    r"\.([qk])_norm": r".norm_\1",
}
# As published, for where no shape tells them.
_HEAD_WIDTH = 128
_GEMMA_STATES = 49


def section_of(key: str) -> str:
    """By diffusers' name, the part that a copy may lack."""
    return "projection" if "text_proj_in" in key else "rest"


def _convert(tensors: Tensors) -> Tensors:
    return renamed(tensors, _NAMES)


def _config(tensors: Tensors) -> Config:
    tensors = _convert(tensors)
    config = {**_stream(tensors, "video"), **_stream(tensors, "audio"), "rope_type": "split"}
    if "text_proj_in.weight" in tensors:  # LTX-2 has one projection for both streams
        width, inputs = tensors["text_proj_in.weight"].shape
        return config | {"caption_channels": width, "text_proj_in_factor": inputs // width}
    if "video_text_proj_in.weight" not in tensors:
        return config  # enough to compare it with another copy, but not to load it
    width, inputs = tensors["video_text_proj_in.weight"].shape
    return config | {
        "caption_channels": inputs // _GEMMA_STATES,
        "text_proj_in_factor": _GEMMA_STATES,
        "per_modality_projections": True,
        "video_hidden_dim": width,
        "audio_hidden_dim": len(tensors["audio_text_proj_in.weight"]),
        "proj_bias": "video_text_proj_in.bias" in tensors,
    }


def _stream(tensors: Tensors, stream: str) -> dict[str, object]:
    name = f"{stream}_connector"
    registers, width = tensors[f"{name}.learnable_registers"].shape
    gates = tensors.get(f"{name}.transformer_blocks.0.attn1.to_gate_logits.weight")
    heads = max(1, width // _HEAD_WIDTH) if gates is None else len(gates)
    return {
        f"{name}_num_attention_heads": heads,
        f"{name}_attention_head_dim": width // heads,
        f"{name}_num_layers": count(tensors, rf"{name}\.transformer_blocks\.(\d+)"),
        f"{name}_num_learnable_registers": registers,
        f"{stream}_gated_attn": gates is not None,
    }


LAYOUTS = {"LTX2TextConnectors": FileLayout(_config, _convert, _INSIDE)}
