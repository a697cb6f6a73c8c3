"""The forward pass that every model has: its own, on padded rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker_worker.train.tasks.seq2seq.operations import IGNORED, summed_cross_entropy


class Padded(NamedTuple):
    input_ids: Tensor
    attention_mask: Tensor
    decoder_input_ids: Tensor
    labels: Tensor


class Encoded(NamedTuple):
    """The encoder's output as padded rows, so that generation need not compute it again."""

    states: Tensor
    mask: Tensor


def pad(rows: Sequence[np.ndarray], filler: int) -> Tensor:
    padded = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return torch.from_numpy(padded)


class StockModel:
    """A transformers model, called through its own `forward`."""

    def __init__(self, model: Any, pad_token: int, *, recompute: bool) -> None:
        self.model, self.pad_token = model, pad_token
        if recompute:
            model.gradient_checkpointing_enable({"use_reentrant": False})

    def decoder_inputs(self, labels: Tensor) -> Tensor:
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            return self.model.prepare_decoder_input_ids_from_labels(labels=labels)
        shifted = labels.masked_fill(labels == IGNORED, self.pad_token).roll(1, dims=1)
        shifted[:, 0] = self.model.config.decoder_start_token_id
        return shifted

    def forward(self, **inputs: Any) -> Any:
        return self.model(**inputs, use_cache=False)


class PaddedForward:
    def __init__(self, stock: StockModel, device: torch.device) -> None:
        self._stock, self._device = stock, device

    def collate(self, sources: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> Padded:
        ids, labels = pad(sources, -1), pad(targets, IGNORED)
        filled = ids.masked_fill(ids < 0, self._stock.pad_token)
        return Padded(filled, (ids >= 0).long(), self._stock.decoder_inputs(labels), labels)

    def loss(self, batch: Padded, smoothing: float = 0.0) -> tuple[Tensor, Encoded]:
        inputs = {name: tensor.to(self._device) for name, tensor in batch._asdict().items()}
        labels = inputs.pop("labels")
        output = self._stock.forward(**inputs)
        encoded = Encoded(output.encoder_last_hidden_state, inputs["attention_mask"])
        return summed_cross_entropy(output.logits, labels, smoothing), encoded
