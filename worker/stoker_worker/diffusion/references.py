"""What a row holds of the pictures that an editing model is given.

A text encoder that sees those pictures makes each sample's empty caption differ. It is causal, and
the pictures come first, so the empty caption's states differ from the caption's only at their end.
That end is all that is stored.
"""

import math

import torch

from stoker_worker.dataset.tensors import TEXT
from stoker_worker.media import geometry
from stoker_worker.media.request import Framing
from stoker_worker.weights import Tensors

_EMPTY, _EMPTY_LENGTH = "empty_", "length_of_empty"
_ENDING = 16  # tokens; more than follow the caption in any template
_SIDE_STEP = 32  # as the stock pipelines round
_SAME_SHAPE = 0.01


def reference_framing(
    source: tuple[int, int],
    target_source: tuple[int, int],
    target: Framing,
    multiple_of: int,
) -> Framing:
    """A picture of the target's shape is fitted as the target is, or edits would learn to drift.
    Any other keeps its own shape, at about the target's area. Sizes are width and height."""
    assert target.size
    ratio = source[0] * target_source[1] / (source[1] * target_source[0])
    if abs(ratio - 1) <= _SAME_SHAPE:
        return Framing(target.size, stretch=target.stretch)
    resolution = math.isqrt(math.prod(target.size))
    return Framing(geometry.bucket(source, resolution, math.lcm(_SIDE_STEP, multiple_of)))


def empty_caption_names(text_names: tuple[str, ...]) -> tuple[str, ...]:
    return (_EMPTY_LENGTH, *(_EMPTY + name for name in text_names))


def ending_of(empty_caption: Tensors) -> Tensors:
    text = empty_caption[TEXT]
    ending = {_EMPTY + name: tensor[-_ENDING:] for name, tensor in empty_caption.items()}
    return ending | {_EMPTY_LENGTH: text.new_full([1], len(text), dtype=torch.int64)}


def without_caption(stored: Tensors) -> Tensors:
    """The sample's own empty caption, or nothing if it shares its dataset's."""
    endings = {k.removeprefix(_EMPTY): v for k, v in stored.items() if k.startswith(_EMPTY)}
    return {
        name: torch.cat([stored[name][: int(stored[_EMPTY_LENGTH]) - len(ending)], ending])
        for name, ending in endings.items()
    }
