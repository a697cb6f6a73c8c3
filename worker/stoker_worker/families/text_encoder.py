"""A text encoder with its tokenizer, and the two ways in which families run one."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_SPECIAL_TOKENS = 3  # at most: a start, an end, and a mark for the first word


@dataclass
class TextEncoder:
    model: Any
    tokenizer: Any
    max_tokens: int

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
        return self.tokenizer(
            list(captions),
            padding=padding,
            padding_side="right",
            truncation=True,
            max_length=self.max_tokens,
            return_attention_mask=True,
            return_tensors="pt",
        )

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.model.device, non_blocking=True)


class TokenLimit:
    """Tells which captions an encoder cuts, without its weights. Any thread may ask."""

    def __init__(self, limit: int, load_tokenizer: Callable[[], Any]) -> None:
        self._limit, self._load_tokenizer = limit, load_tokenizer
        self._tokenizer: Any = None
        self._lock = threading.Lock()

    def cuts(self, caption: str) -> bool:
        if len(caption.encode()) + _SPECIAL_TOKENS <= self._limit:  # a token has at least one byte
            return False
        with self._lock:
            self._tokenizer = self._tokenizer or self._load_tokenizer()
            return len(self._tokenizer(caption, verbose=False).input_ids) > self._limit
