"""The names of a row's tensors."""

import re
from collections.abc import Mapping
from itertools import count, takewhile
from typing import TypeVar

T = TypeVar("T")
LATENT = "vae_latent"
TEXT = "text_embedding"
MASK = "loss_mask"
_REFERENCE = "reference_latent_"


def reference_name(number: int) -> str:
    return f"{_REFERENCE}{number}"


def is_reference(name: str) -> bool:
    return name.startswith(_REFERENCE)


def reference_latents(tensors: Mapping[str, T]) -> list[T]:
    return [tensors[name] for name in takewhile(tensors.__contains__, map(reference_name, count()))]


def caption_prefix(number: int) -> str:
    """Of the names of a caption's tensors, for a sample with several. The first has none."""
    return f"caption{number}_" if number else ""


def caption_tensors(tensors: Mapping[str, T], number: int) -> dict[str, T]:
    """A row's tensors, with this caption's under the first one's names."""
    prefix = caption_prefix(number)
    return {
        **tensors,
        **{k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)},
    }


def without_caption_prefix(name: str) -> str:
    return re.sub(r"^caption\d+_", "", name)
