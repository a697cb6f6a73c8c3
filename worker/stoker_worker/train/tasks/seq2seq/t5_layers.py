"""T5's layers on [tokens, width], given a way to attend. Training and generation share them."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from stoker_worker.train.tasks.seq2seq.operations import current_dtype, dropout

# Takes a stock attention module and its input, and returns the heads' outputs side by side.
Attend = Callable[[Any, Tensor], Tensor]


def run_block(block: Any, hidden: Tensor, own: Attend, cross: Attend | None = None) -> Tensor:
    first, last = block.layer[0], block.layer[-1]
    mixed = own(first.SelfAttention, norm(first.layer_norm, hidden))
    hidden = hidden + drop(first, first.SelfAttention.o(mixed))
    if cross:
        second = block.layer[1]
        mixed = cross(second.EncDecAttention, norm(second.layer_norm, hidden))
        hidden = hidden + drop(second, second.EncDecAttention.o(mixed))
    return hidden + drop(last, _feed_forward(last.DenseReluDense, norm(last.layer_norm, hidden)))


def norm(layer: Any, hidden: Tensor) -> Tensor:
    normed = F.rms_norm(hidden, layer.weight.shape, layer.weight, layer.variance_epsilon)
    return normed.to(current_dtype(hidden))  # once, and not by each layer that reads it


def drop(layer: Any, values: Tensor) -> Tensor:
    """What the layer's own dropout does, with the faster random numbers of `dropout`."""
    return dropout(values, layer.dropout.p) if layer.training else values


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
    inner = (layer.wi_0 if gated else layer.wi)(hidden)
    # transformers spells this activation out in eight operations.
    is_tanh_gelu = type(layer.act).__name__ == "NewGELUActivation"
    inner = F.gelu(inner, approximate="tanh") if is_tanh_gelu else layer.act(inner)
    return layer.wo(drop(layer, inner * layer.wi_1(hidden) if gated else inner))
