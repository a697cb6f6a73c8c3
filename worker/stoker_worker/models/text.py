"""A text encoder with its tokenizer, and the two ways in which families run one."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

log = logging.getLogger(__name__)


@dataclass
class TextEncoder:
    model: Any
    tokenizer: Any
    max_tokens: int
    _warned: bool = False

    def at_true_length(self, captions: Sequence[str]) -> list[torch.Tensor]:
        """Each caption's last hidden states, [length, width]. The denoiser masks the rest."""
        tokens = self._tokenize(captions, padding="longest")
        states = self.model(
            input_ids=self._on_device(tokens.input_ids),
            attention_mask=self._on_device(tokens.attention_mask),
        )[0]
        lengths = tokens.attention_mask.sum(dim=1).tolist()
        return [row[:length] for row, length in zip(states, lengths, strict=True)]

    def padded(self, captions: Sequence[str], **options: Any) -> Any:
        """The model's output at full length and without a mask, as such denoisers were trained."""
        tokens = self._tokenize(captions, padding="max_length")
        return self.model(input_ids=self._on_device(tokens.input_ids), **options)

    def _tokenize(self, captions: Sequence[str], padding: str) -> Any:
        tokens = self.tokenizer(
            list(captions),
            padding=padding,
            padding_side="right",
            truncation=True,
            max_length=self.max_tokens,
            return_attention_mask=True,
            return_tensors="pt",
        )
        if not self._warned and tokens.attention_mask.sum(dim=1).max() == self.max_tokens:
            self._warned = True
            name = type(self.model).__name__
            log.warning(
                "Some captions fill %s's %d tokens, and are cut there", name, self.max_tokens
            )
        return tokens

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.model.device, non_blocking=True)
