"""Decoder-only language models as text encoders, of which only the hidden states are read.

Folders and files are loaded alike, and only the weights that will run are read.
"""

import copy
import re
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError

from stoker_api.protocol import BadInput
from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.conversion import renamed
from stoker_worker.weights.loading import load_tensors
from stoker_worker.weights.quantisation import Stored, scaled

MODEL_TYPES = {
    "Qwen2_5_VLForConditionalGeneration": "qwen2_5_vl",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3Model": "qwen3",
    "Qwen3VLForConditionalGeneration": "qwen3_vl",
    "Qwen3VLModel": "qwen3_vl",
    "Mistral3ForConditionalGeneration": "mistral3",
    "Gemma3ForConditionalGeneration": "gemma3",
    "Gemma4UnifiedForConditionalGeneration": "gemma4_unified",
}
LAYER = r"language_model\.layers\.(\d+)\."
# Gemma 4 also hears. That part is kept or left out with the one that sees.
_VISION_PARTS = ("visual", "vision_tower", "multi_modal_projector", "embed_vision", "embed_audio")
# Prefixes differ by the class that saved a model, by transformers' version, and in ComfyUI.
_NAMES = {
    r"^(model\.|language_model\.)+": "",
    r"^(vision_tower\.)?vision_model\.": "vision_tower.",
    r"^embed_vision\.(?=embedding_projection)": "embed_vision.multimodal_embedder.",
    r"^vision_embedder\.": "embed_vision.",
    r"^(?=(embed_tokens|layers|norm)\.)": "language_model.",
}
_NEVER_READ = r"lm_head\.|.*\.(inv_freq|position_ids)$"


def with_common_names(tensors: Tensors) -> Tensors:
    """Under `language_model.` and the vision parts' names, and without the head."""
    named = renamed(tensors, _NAMES)
    return {key: tensor for key, tensor in named.items() if not re.match(_NEVER_READ, key)}


def section_of(key: str) -> str:
    """The parts that a copy of a model may lack: each layer, and the vision tower."""
    if layer := re.match(LAYER, key):
        return f"layer {layer[1]}"
    return "vision" if key.partition(".")[0] in _VISION_PARTS else "rest"


def load_language_model(
    model_class: Any,
    config: Config,
    stored: Stored,
    name: str,
    dtype: torch.dtype,
    device: torch.device,
    *,
    depth: int | None,
    sees_pictures: bool,
) -> Any:
    """`stored` has the common names. See `Network.load` for the rest."""
    if sees_pictures:
        _require_vision(config, stored.weights, name)
    try:
        settings = model_class.config_class(**copy.deepcopy(dict(config)))
        layers = settings.get_text_config().num_hidden_layers
        _require_layers(stored.weights, name, layers if depth is None else depth)
        model = _empty_model(model_class, settings, depth, sees_pictures)
    except (StrictDataclassError, KeyError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        message = f"The config of {name} has a value that transformers cannot use: {cause}"
        raise BadInput("ModelInvalid", f"{message}. Use the published config.json.") from error
    body = getattr(model, "model", model)
    prefix = "" if hasattr(body, "language_model") else "language_model."

    left_out = set() if sees_pictures else {"vision"}
    if depth is not None:
        left_out |= {f"layer {index}" for index in range(depth, layers)}
    weights = {
        key.removeprefix(prefix): tensor
        for key, tensor in stored.weights.items()
        if section_of(key) not in left_out
    }
    load_tensors(
        body, weights, name, unused=None if depth is None else r"(language_model\.)?norm\."
    )

    # One weight at a time, so that the host never holds a second copy. Buffers keep their dtype:
    # the rotary frequencies need fp32.
    for key, weight in body.requires_grad_(False).named_parameters():
        moved, scale = weight.data.to(device), stored.scales.get(prefix + key)
        weight.data = moved.to(dtype) if scale is None else scaled(moved, scale, dtype)
    return model.eval().to(device)


def layers_in(weights: Tensors) -> int:
    return len({match[1] for key in weights if (match := re.match(LAYER, key))})


def filled_out(model: Any, layers: int) -> Any:
    """What `load_language_model` gave, as a model of so many layers with no weight missing.

    Its head is its embedding. Whatever else it lacked is zeros, so an added layer changes nothing.
    """
    from accelerate import init_empty_weights

    settings = copy.deepcopy(model.config)
    text = settings.get_text_config()
    if getattr(text, "layer_types", None):
        text.layer_types += text.layer_types[-1:] * (layers - text.num_hidden_layers)
    text.num_hidden_layers = layers
    settings.tie_word_embeddings = text.tie_word_embeddings = True
    held = model.state_dict()
    if "vision" not in map(section_of, with_common_names(held)):
        for count in ("depth", "num_hidden_layers"):
            if hasattr(getattr(settings, "vision_config", None), count):
                setattr(settings.vision_config, count, 0)
    with init_empty_weights():
        whole = type(model)(settings)
    lacking = {
        key: torch.zeros(each.shape, dtype=model.dtype)
        for key, each in whole.state_dict().items()
        if key not in held
    }
    whole.load_state_dict(held | lacking, assign=True)
    whole.tie_weights()
    return whole


def _empty_model(model_class: Any, settings: Any, depth: int | None, sees_pictures: bool) -> Any:
    from accelerate import init_empty_weights

    if depth is not None:
        text = settings.get_text_config()
        text.num_hidden_layers = depth
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[:depth]
        # Or the last hidden state would include what Qwen3-VL adds between its first layers.
        settings.tie_last_hidden_states = text.tie_last_hidden_states = False
    with init_empty_weights():
        model = model_class(settings)
    body = getattr(model, "model", model)
    if body is not model:
        model.lm_head = torch.nn.Identity()
    if depth is not None:
        getattr(body, "language_model", body).norm = torch.nn.Identity()
    for part in _VISION_PARTS:
        if hasattr(body, part) and not sees_pictures:
            setattr(body, part, None)
    return model


def _require_layers(weights: Tensors, name: str, needed: int) -> None:
    if (held := layers_in(weights)) < needed:
        raise BadInput(
            "ModelInvalid",
            f"{name} has {held} layers, but this family reads {needed}. Use a whole copy of the "
            "family's own text encoder.",
        )


def _require_vision(config: Config, weights: Tensors, name: str) -> None:
    if "vision_config" not in config or "vision" not in map(section_of, weights):
        raise BadInput(
            "ModelIncomplete",
            f"The text encoder must see pictures, but {name} has no vision tower that Stoker can "
            "load. Use the text encoder's folder from the model's pipeline.",
        )
