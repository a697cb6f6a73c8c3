"""T5's forward pass without padding, on the stock model's own layers.

Padding is about half of a random batch. Here the tokens of all samples lie end to end, and only
attention, a small part of the work, sees them as padded rows.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stoker_worker.train.kernels import IGNORED, dropout, look_up, summed_cross_entropy
from stoker_worker.train.seq2seq import t5_layers
from stoker_worker.train.seq2seq.padded import Encoded
from stoker_worker.train.seq2seq.t5_layers import Attend

MODEL_TYPES = ("t5", "mt5")


class Side(NamedTuple):
    """The sizes of the sources, or of the targets, rounded up so that few shapes occur."""

    tokens: int
    length: int


class Layout(NamedTuple):
    rows: int
    source: Side
    target: Side


class Packed(NamedTuple):
    layout: Layout
    values: Tensor  # all the indices in one tensor, for one copy to the device


class _Rows(NamedTuple):
    """Moves between [tokens, width] and [rows, heads, length, head width]."""

    token_of_slot: Tensor  # [rows, length]
    slot_of_token: Tensor

    def spread(self, tokens: Tensor, heads: int) -> Tensor:
        slots = tokens.index_select(0, self.token_of_slot.flatten())
        return slots.view(*self.token_of_slot.shape, heads, -1).transpose(1, 2)

    def collect(self, rows: Tensor) -> Tensor:
        slots = rows.transpose(1, 2).reshape(self.token_of_slot.numel(), -1)
        return slots.index_select(0, self.slot_of_token)


class UnpaddedT5:
    def __init__(self, model: Any, device: torch.device, recompute: bool) -> None:
        self._model, self._device, self._recompute = model, device, recompute

    def collate(self, sources: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> Packed:
        start = self._model.config.decoder_start_token_id
        source, source_mask, source_places = self._place(sources)
        target, _, target_places = self._place(targets)
        shifted = [part for row in targets for part in ([start], row[:-1])]
        parts = [
            _joined(sources, source.tokens, 0),
            _joined(shifted, target.tokens, 0),
            _joined(targets, target.tokens, IGNORED),
            source_mask.ravel(),
            *source_places,
            *target_places,
        ]
        values = torch.from_numpy(np.concatenate(parts, dtype=np.int64))
        return Packed(Layout(len(sources), source, target), values)

    def loss(self, batch: Packed, smoothing: float = 0.0) -> tuple[Tensor, Encoded]:
        """The summed loss. On inputs that are already on the device, it never waits for it."""
        model, (rows, source, target) = self._model, batch.layout
        sizes = [source.tokens + target.tokens, target.tokens, rows * source.length]
        sizes += [rows * source.length, source.tokens, rows * target.length, target.tokens]
        ids, labels, mask, *places = batch.values.to(self._device).split(sizes)
        sources = _Rows(places[0].view(rows, -1), places[1])
        targets = _Rows(places[2].view(rows, -1), places[3])
        mask = mask.view(rows, -1)

        embedded = self._embed(ids, source.tokens)
        hidden_keys = t5_layers.hiding(mask[:, None, None, :] == 0)
        later_keys = t5_layers.hiding(mask.new_ones(target.length, target.length).triu(1))
        encoded = self._stack(model.encoder, embedded[0], sources, hidden_keys)
        cross = partial(_attend, targets, hidden_keys, (encoded, sources))
        decoded = self._stack(model.decoder, embedded[1], targets, later_keys, cross)
        loss = summed_cross_entropy(t5_layers.logits(model, decoded), labels, smoothing)
        return loss, Encoded(sources.spread(encoded, 1).squeeze(1), mask)

    def _place(self, rows: Sequence[np.ndarray]) -> tuple[Side, np.ndarray, list[np.ndarray]]:
        lengths = np.array([len(row) for row in rows])
        count, longest = int(lengths.sum()), int(lengths.max())
        if self._device.type == "cuda":
            side = Side(_round_up(count, 256), _round_up(longest, 64))
        else:
            side = Side(math.ceil(count / 16) * 16, longest)
        filled = np.arange(side.length) < lengths[:, None]
        # Empty slots and filler tokens point anywhere, as nothing reads them, but not all to one
        # place, where the backward pass would queue up to add their zeros.
        token_of_slot = np.arange(filled.size) % side.tokens
        token_of_slot[filled.ravel()] = np.arange(count)
        slot_of_token = np.arange(side.tokens) % filled.size
        slot_of_token[:count] = np.flatnonzero(filled)
        return side, filled, [token_of_slot, slot_of_token]

    def _embed(self, ids: Tensor, source_tokens: int) -> Sequence[Tensor]:
        tables = self._model.encoder.embed_tokens, self._model.decoder.embed_tokens
        plain = all(type(table) is torch.nn.Embedding for table in tables)
        if not plain or tables[0].weight is not tables[1].weight:
            return tables[0](ids[:source_tokens]), tables[1](ids[source_tokens:])
        # One lookup, since on a GPU each one's gradient is as large as the table.
        weight = tables[0].weight
        found = weight.index_select(0, ids) if ids.is_cuda else look_up(ids, weight)
        return found.tensor_split([source_tokens])

    def _stack(
        self, stack: Any, hidden: Tensor, rows: _Rows, mask: Tensor, cross: Attend | None = None
    ) -> Tensor:
        bias = t5_layers.position_bias(stack, rows.token_of_slot.shape[1]) + mask
        own = partial(_attend, rows, bias, None)
        run: Any = t5_layers.run_block
        if self._recompute and stack.training:
            run = partial(checkpoint, run, use_reentrant=False)
        hidden = stack.dropout(hidden)
        for block in stack.block:
            hidden = run(block, hidden, own, cross)
        return stack.dropout(t5_layers.norm(stack.final_layer_norm, hidden))


def _attend(
    rows: _Rows, bias: Tensor, memory: tuple[Tensor, _Rows] | None, layer: Any, normed: Tensor
) -> Tensor:
    answering, key_rows = memory or (normed, rows)
    query = rows.spread(layer.q(normed), layer.n_heads)
    key = key_rows.spread(layer.k(answering), layer.n_heads)
    value = key_rows.spread(layer.v(answering), layer.n_heads)
    rate = layer.dropout if layer.training else 0.0
    if query.is_cuda or not layer.training:
        mixed = F.scaled_dot_product_attention(query, key, value, bias, rate, scale=1.0)
    else:  # the CPU has no fused kernel with dropout, or with a gradient for the bias
        mixed = dropout((query @ key.mT).add_(bias).softmax(-1), rate) @ value
    return rows.collect(mixed)


def _joined(rows: Sequence[Any], size: int, filler: int) -> np.ndarray:
    joined = np.concatenate(rows)
    return np.concatenate([joined, np.full(size - len(joined), filler)])


def _round_up(size: int, least: int) -> int:
    """To a multiple of `least`, and to one of four values in each doubling."""
    unit = max(least, 2 ** (size - 1).bit_length() // 8)
    return math.ceil(size / unit) * unit
