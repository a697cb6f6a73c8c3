"""BART's forward pass without padding, for a CPU.

The stock model takes a micro-batch as one long row. It is told each token's place in its own text,
and attends through a function that keeps the texts apart.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface, AttentionMaskInterface

from stoker_worker.train.tasks.seq2seq.operations import IGNORED, summed_cross_entropy
from stoker_worker.train.tasks.seq2seq.packing import Packed, Rows, Unpacked, pack, unpack
from stoker_worker.train.tasks.seq2seq.padded import Encoded, StockModel, pad

MODEL_TYPES = ("bart", "mbart", "marian", "pegasus")
_ATTENTION = "stoker_unpadded"


class UnpaddedBart:
    def __init__(self, stock: StockModel, device: torch.device) -> None:
        self._stock, self._device = stock, device
        AttentionInterface.register(_ATTENTION, _attend)
        AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
        stock.model.set_attn_implementation(_ATTENTION)

    def collate(self, sources: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> Packed:
        padded = self._stock.decoder_inputs(pad(targets, IGNORED)).numpy()
        shifted = [row[: len(target)] for row, target in zip(padded, targets, strict=True)]
        return pack(sources, shifted, targets, self._device)

    def loss(self, batch: Packed, smoothing: float = 0.0) -> tuple[Tensor, Encoded]:
        model, inputs = self._stock.model, unpack(batch, self._device)
        sources, shifted = inputs.ids[None].tensor_split([batch.layout.source.tokens], dim=1)
        with (
            _give_positions(model.get_encoder(), inputs.encoder.asking),
            _give_positions(model.get_decoder(), inputs.decoder.asking),
        ):
            output = self._stock.forward(
                input_ids=sources, decoder_input_ids=shifted, unpacked=inputs
            )
        loss = summed_cross_entropy(output.logits, inputs.labels, smoothing)
        return loss, inputs.as_rows(output.encoder_last_hidden_state[0])


def _give_positions(stack: Any, rows: Rows) -> RemovableHandle:
    """The stack would count along the whole row, and takes no argument to say otherwise."""
    positions = {"position_ids": rows.slot_of_token % rows.length}
    return stack.embed_positions.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | positions), with_kwargs=True
    )


def _attend(
    layer: Any, *tensors: Tensor, unpacked: Unpacked | None = None, **settings: Any
) -> tuple[Tensor, None]:
    """`tensors` are the query, key and value as [1, heads, tokens, head width], and a mask."""
    if unpacked is None:  # generation, on padded rows
        return AttentionInterface()["sdpa"](layer, *tensors, **settings)
    in_decoder = unpacked.decoder if layer.is_causal else unpacked.cross
    attention = in_decoder if layer.is_decoder else unpacked.encoder
    query, key, value = (each.squeeze(0).transpose(0, 1).flatten(1) for each in tensors[:3])
    rate, scale = settings["dropout"], settings["scaling"]
    return attention.mix(query, key, value, layer.num_heads, rate, scale), None
