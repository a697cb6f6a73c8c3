"""Greedy generation for T5 that drops a row once it ends.

transformers computes every row until the batch's longest text is done, so one text that rambles
on to the limit doubles the cost of all.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker_worker.train.tasks.seq2seq import t5_layers
from stoker_worker.train.tasks.seq2seq.operations import hiding

# What a model's generation config may set without changing which token is the greedy one.
_HARMLESS_SETTINGS = {
    *("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id"),
    *(
        "do_sample",
        "temperature",
        "top_k",
        "top_p",
        "num_beams",
        "length_penalty",
        "early_stopping",
    ),
    *("max_length", "max_new_tokens", "min_length", "use_cache"),
    *("output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"),
}


def is_plain(model: Any) -> bool:
    config = model.generation_config
    return config.to_diff_dict().keys() <= _HARMLESS_SETTINGS and type(config.eos_token_id) is int


def generate(model: Any, states: Tensor, mask: Tensor, limit: int) -> list[list[int]]:
    config, decoder = model.generation_config, _CachedDecoder(model, states, mask, limit)
    rows = torch.arange(len(states), device=states.device)  # those still being computed
    tokens = torch.full_like(rows, config.decoder_start_token_id)
    written = rows.new_full((len(rows), limit), config.eos_token_id)
    ended = torch.zeros_like(rows, dtype=torch.bool)
    # Dropping copies the cache. It pays once a few rows have ended, and late on a GPU.
    share_to_drop = 0.5 if states.is_cuda else 0.125
    for position in range(limit):
        tokens = decoder.next_tokens(tokens, position)
        written[rows, position] = tokens
        ended |= tokens == config.eos_token_id
        count = int(ended.sum())
        if count == len(rows):
            break
        if count >= share_to_drop * len(rows):
            kept = (~ended).nonzero().flatten()
            rows, tokens, ended = rows[kept], tokens[kept], ended[kept]
            decoder.keep(kept)
    return [_up_to(row, config.eos_token_id) for row in written.tolist()]


def _up_to(tokens: list[int], end: int) -> list[int]:
    return tokens[: tokens.index(end) + 1] if end in tokens else tokens


class _CachedDecoder:
    def __init__(self, model: Any, states: Tensor, mask: Tensor, limit: int) -> None:
        self._model = model
        self._positions = t5_layers.position_bias(model.decoder, limit)
        self._bias = self._positions
        self._hidden_keys = hiding(mask[:, None, None, :] == 0)
        crossing = [block.layer[1].EncDecAttention for block in model.decoder.block]
        self._cache = {layer: _keys_and_values(layer, states) for layer in crossing}

    def next_tokens(self, tokens: Tensor, position: int) -> Tensor:
        stack = self._model.decoder
        self._bias = self._positions[:, :, position : position + 1, : position + 1].contiguous()
        hidden = stack.embed_tokens(tokens)
        for block in stack.block:
            hidden = t5_layers.run_block(block, hidden, self._own, self._cross)
        decoded = t5_layers.norm(stack.final_layer_norm, hidden)
        return t5_layers.logits(self._model, decoded).max(-1).indices

    def keep(self, rows: Tensor) -> None:
        self._hidden_keys = self._hidden_keys[rows]
        for layer, parts in self._cache.items():
            self._cache[layer] = [part.index_select(0, rows) for part in parts]

    def _own(self, layer: Any, normed: Tensor) -> Tensor:
        new = _keys_and_values(layer, normed.unsqueeze(1))
        if layer in self._cache:
            new = [torch.cat(pair, dim=2) for pair in zip(self._cache[layer], new, strict=True)]
        self._cache[layer] = new
        return self._attend(layer, normed, self._bias)

    def _cross(self, layer: Any, normed: Tensor) -> Tensor:
        return self._attend(layer, normed, self._hidden_keys)

    def _attend(self, layer: Any, normed: Tensor, bias: Tensor) -> Tensor:
        query = layer.q(normed).view(len(normed), layer.n_heads, 1, -1)
        keys, values = self._cache[layer]
        return F.scaled_dot_product_attention(query, keys, values, bias, scale=1.0).flatten(1)


def _keys_and_values(layer: Any, rows: Tensor) -> list[Tensor]:
    """[rows, heads, length, head width], from [rows, length, width]."""
    parts = (project(rows).unflatten(-1, (layer.n_heads, -1)) for project in (layer.k, layer.v))
    return [part.transpose(1, 2).contiguous() for part in parts]
