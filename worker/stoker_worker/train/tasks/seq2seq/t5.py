"""T5's forward pass without padding, on the stock model's own layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stoker_worker.train.tasks.seq2seq import t5_layers
from stoker_worker.train.tasks.seq2seq.operations import summed_cross_entropy
from stoker_worker.train.tasks.seq2seq.packing import Packed, PackedAttention, pack, unpack
from stoker_worker.train.tasks.seq2seq.padded import Encoded
from stoker_worker.train.tasks.seq2seq.t5_layers import Attend

MODEL_TYPES = ("t5", "mt5")


class UnpaddedT5:
    def __init__(self, model: Any, device: torch.device, recompute: bool) -> None:
        self._model, self._device, self._recompute = model, device, recompute

    def collate(self, sources: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> Packed:
        start = [self._model.config.decoder_start_token_id]
        shifted = [np.concatenate([start, row[:-1]]) for row in targets]
        return pack(sources, shifted, targets, self._device)

    def loss(self, batch: Packed, smoothing: float = 0.0) -> tuple[Tensor, Encoded]:
        """The summed loss. On inputs that are already on the device, it never waits for it."""
        model, inputs = self._model, unpack(batch, self._device)
        embedded = self._embed(inputs.ids, batch.layout.source.tokens)
        encoded = self._stack(model.encoder, embedded[0], inputs.encoder)
        cross = partial(_attend, inputs.cross, encoded)
        decoded = self._stack(model.decoder, embedded[1], inputs.decoder, cross)
        loss = summed_cross_entropy(t5_layers.logits(model, decoded), inputs.labels, smoothing)
        return loss, inputs.as_rows(encoded)

    def _embed(self, ids: Tensor, source_tokens: int) -> Sequence[Tensor]:
        tables = self._model.encoder.embed_tokens, self._model.decoder.embed_tokens
        plain = all(type(table) is torch.nn.Embedding for table in tables)
        if not plain or tables[0].weight is not tables[1].weight:
            return tables[0](ids[:source_tokens]), tables[1](ids[source_tokens:])
        # One lookup, since each one's gradient is as large as the table.
        return tables[0].weight.index_select(0, ids).tensor_split([source_tokens])

    def _stack(
        self, stack: Any, hidden: Tensor, attention: PackedAttention, cross: Attend | None = None
    ) -> Tensor:
        bias = t5_layers.position_bias(stack, attention.asking.length) + attention.bias
        own = partial(_attend, attention._replace(bias=bias), None)
        run: Any = t5_layers.run_block
        if self._recompute and stack.training:
            run = partial(checkpoint, run, use_reentrant=False)
        hidden = t5_layers.drop(stack, hidden)
        for block in stack.block:
            hidden = run(block, hidden, own, cross)
        return t5_layers.drop(stack, t5_layers.norm(stack.final_layer_norm, hidden))


def _attend(
    attention: PackedAttention, memory: Tensor | None, layer: Any, normed: Tensor
) -> Tensor:
    answering = normed if memory is None else memory
    parts = layer.q(normed), layer.k(answering), layer.v(answering)
    return attention.mix(*parts, layer.n_heads, layer.dropout if layer.training else 0.0)
