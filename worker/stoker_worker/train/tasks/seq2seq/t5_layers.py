"""T5's layers on [tokens, width], given a way to attend. Training and generation share them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker_worker.train import sparse_relu
from stoker_worker.train.kernels import current_dtype

# Takes a stock attention module and its input, and returns the heads' outputs side by side.
Attend = Callable[[Any, Tensor], Tensor]

_MANY_ROWS = 128


def run_block(block: Any, hidden: Tensor, own: Attend, cross: Attend | None = None) -> Tensor:
    first, last = block.layer[0], block.layer[-1]
    mixed = own(first.SelfAttention, norm(first.layer_norm, hidden))
    hidden = hidden + first.dropout(first.SelfAttention.o(mixed))
    if cross:
        second = block.layer[1]
        mixed = cross(second.EncDecAttention, norm(second.layer_norm, hidden))
        hidden = hidden + second.dropout(second.EncDecAttention.o(mixed))
    return hidden + last.dropout(_feed_forward(last.DenseReluDense, norm(last.layer_norm, hidden)))


def norm(layer: Any, hidden: Tensor) -> Tensor:
    normed = F.rms_norm(hidden, layer.weight.shape, layer.weight, layer.variance_epsilon)
    return normed.to(current_dtype(hidden))  # once, and not by each layer that reads it


def logits(model: Any, decoded: Tensor) -> Tensor:
    if getattr(model.config, "scale_decoder_outputs", False):
        decoded = decoded * model.config.d_model**-0.5
    return model.lm_head(decoded)


def position_bias(stack: Any, length: int) -> Tensor:
    """[1, heads, query, key]"""
    bias = stack.block[0].layer[0].SelfAttention.compute_bias(length, length)
    return bias.to(current_dtype(bias)).contiguous()


def _feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    gated = hasattr(layer, "wi_0")
    if not gated and _can_skip_zeros(layer, hidden):
        return sparse_relu.feed_forward(hidden, layer.wi, layer.dropout, layer.wo)
    inner = (layer.wi_0 if gated else layer.wi)(hidden)
    # transformers spells this activation out in eight operations.
    is_tanh_gelu = type(layer.act).__name__ == "NewGELUActivation"
    inner = F.gelu(inner, approximate="tanh") if is_tanh_gelu else layer.act(inner)
    return layer.wo(layer.dropout(inner * layer.wi_1(hidden) if gated else inner))


def _can_skip_zeros(layer: Any, hidden: Tensor) -> bool:
    """A layer with a LoRA is no `nn.Linear`. A few rows would not repay the set-up."""
    plain = isinstance(layer.wi, nn.Linear) and isinstance(layer.wo, nn.Linear)
    in_fp32 = hidden.is_cpu and hidden.dtype == torch.float32
    return plain and in_fp32 and isinstance(layer.act, nn.ReLU) and len(hidden) >= _MANY_ROWS
