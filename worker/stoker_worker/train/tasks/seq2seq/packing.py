"""A micro-batch without padding.

Padding is about half of a random batch. Here the tokens of all samples lie end to end, and only
attention, a small part of the work, sees them as padded rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker_worker.train.tasks.seq2seq.operations import IGNORED, dropout, hiding
from stoker_worker.train.tasks.seq2seq.padded import Encoded


class SideSizes(NamedTuple):
    """The sizes of the sources, or of the targets, rounded up so that few shapes occur."""

    tokens: int
    length: int


class PackedLayout(NamedTuple):
    rows: int
    source: SideSizes
    target: SideSizes


class Packed(NamedTuple):
    layout: PackedLayout
    values: Tensor  # all the indices in one tensor, for one copy to the device


class Rows(NamedTuple):
    """Moves between [tokens, width] and [rows, heads, length, head width]."""

    token_of_slot: Tensor  # [rows, length]
    slot_of_token: Tensor

    @property
    def length(self) -> int:
        return self.token_of_slot.shape[1]

    def spread(self, tokens: Tensor, heads: int) -> Tensor:
        slots = tokens.index_select(0, self.token_of_slot.flatten())
        return slots.view(*self.token_of_slot.shape, heads, -1).transpose(1, 2)

    def collect(self, rows: Tensor) -> Tensor:
        slots = rows.transpose(1, 2).reshape(self.token_of_slot.numel(), -1)
        return slots.index_select(0, self.slot_of_token)


class PackedAttention(NamedTuple):
    """Which tokens attend to which."""

    asking: Rows
    answering: Rows
    bias: Tensor

    def mix(
        self, query: Tensor, key: Tensor, value: Tensor, heads: int, rate: float, scale: float = 1.0
    ) -> Tensor:
        """From and to [tokens, width]. `rate` is the dropout's."""
        query = self.asking.spread(query, heads)
        key, value = (self.answering.spread(each, heads) for each in (key, value))
        if query.is_cuda or not torch.is_grad_enabled():
            mixed = F.scaled_dot_product_attention(query, key, value, self.bias, rate, scale=scale)
        else:  # the CPU has no fused kernel with dropout, or with a gradient for the bias
            scores = torch.add(self.bias, query @ key.mT, alpha=scale)
            mixed = dropout(scores.softmax(-1), rate) @ value
        return self.asking.collect(mixed)


class Unpacked(NamedTuple):
    ids: Tensor  # the encoder's, then the decoder's
    labels: Tensor
    source_mask: Tensor
    encoder: PackedAttention
    decoder: PackedAttention
    cross: PackedAttention

    def as_rows(self, encoded: Tensor) -> Encoded:
        return Encoded(self.encoder.asking.spread(encoded, 1).squeeze(1), self.source_mask)


def pack(
    sources: Sequence[np.ndarray],
    decoder_inputs: Sequence[np.ndarray],
    targets: Sequence[np.ndarray],
    device: torch.device,
) -> Packed:
    source, source_mask, source_places = _place(sources, device)
    target, _, target_places = _place(targets, device)
    parts = [
        _joined(sources, source.tokens, 0),
        _joined(decoder_inputs, target.tokens, 0),
        _joined(targets, target.tokens, IGNORED),
        source_mask.ravel(),
        *source_places,
        *target_places,
    ]
    values = torch.from_numpy(np.concatenate(parts, dtype=np.int64))
    return Packed(PackedLayout(len(sources), source, target), values)


def unpack(batch: Packed, device: torch.device) -> Unpacked:
    """If the batch is already on the device, this never waits for it."""
    rows, source, target = batch.layout
    sizes = [source.tokens + target.tokens, target.tokens, rows * source.length]
    sizes += [rows * source.length, source.tokens, rows * target.length, target.tokens]
    ids, labels, mask, *places = batch.values.to(device).split(sizes)
    sources = Rows(places[0].view(rows, -1), places[1])
    targets = Rows(places[2].view(rows, -1), places[3])
    mask = mask.view(rows, -1)
    hidden_keys = hiding(mask[:, None, None, :] == 0)
    later_keys = hiding(mask.new_ones(target.length, target.length).triu(1))
    return Unpacked(
        ids,
        labels,
        mask,
        encoder=PackedAttention(sources, sources, hidden_keys),
        decoder=PackedAttention(targets, targets, later_keys),
        cross=PackedAttention(targets, sources, hidden_keys),
    )


def _place(
    rows: Sequence[np.ndarray], device: torch.device
) -> tuple[SideSizes, np.ndarray, list[np.ndarray]]:
    lengths = np.array([len(row) for row in rows])
    count, longest = int(lengths.sum()), int(lengths.max())
    if device.type == "cuda":
        side = SideSizes(_round_up(count, 256), _round_up(longest, 64))
    else:
        side = SideSizes(math.ceil(count / 16) * 16, longest)
    filled = np.arange(side.length) < lengths[:, None]
    # Empty slots and filler tokens point anywhere, as nothing reads them, but not all to one
    # place, where the backward pass would queue up to add their zeros.
    token_of_slot = np.arange(filled.size) % side.tokens
    token_of_slot[filled.ravel()] = np.arange(count)
    slot_of_token = np.arange(side.tokens) % filled.size
    slot_of_token[:count] = np.flatnonzero(filled)
    return side, filled, [token_of_slot, slot_of_token]


def _joined(rows: Sequence[np.ndarray], size: int, filler: int) -> np.ndarray:
    joined = np.concatenate(rows)
    return np.concatenate([joined, np.full(size - len(joined), filler)])


def _round_up(size: int, least: int) -> int:
    """To a multiple of `least`, and to one of four values in each doubling."""
    unit = max(least, 2 ** (size - 1).bit_length() // 8)
    return math.ceil(size / unit) * unit
