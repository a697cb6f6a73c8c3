"""A few numbers by which weights are recognised in another layout or precision."""

import math
import re
from collections.abc import Iterable

import torch
import torch.nn.functional as F

from stoker_worker.weights import Tensors

# Weights that have no effect on what is encoded: a VAE with a tuned decoder is the same encoder.
_NOT_ENCODING = (
    r"decoder\.|post_quant_conv|lm_head|loss\.|(visual|text)_projection|.*\bposition_ids$"
)
_LATENT_STATISTICS = r"bn\.running_|latents_(mean|std)$"
_SIZE = 32
TOLERANCE = 5e-3  # rounding the weights to bf16 moves a sketch by about 2e-3
# Rounding to these moves it by up to about 0.027 and 0.046. Unrelated weights lie about 1.4 apart.
_FP8_TOLERANCES = {torch.float8_e4m3fn: 0.08, torch.float8_e5m2: 0.16}


def sketch(tensors: Tensors) -> list[float]:
    """The sum of every matrix's first values: no tensor's name, place or scale has a say in it."""
    heads = {
        tuple(tensor.flatten()[:_SIZE].tolist())  # a set, as tied weights may repeat
        for tensor in _telling(tensors)
    }
    rows = [[*head, *[0.0] * (_SIZE - len(head))] for head in sorted(heads)] or [[0.0] * _SIZE]
    total = F.normalize(torch.tensor(rows).nan_to_num(0, 0, 0)).sum(dim=0)
    return [round(value, 5) for value in total.tolist()]


def tolerance_of(tensors: Tensors) -> float:
    """How far the rounding of these weights may have moved their sketch."""
    found = (_FP8_TOLERANCES.get(tensor.dtype, TOLERANCE) for tensor in _telling(tensors))
    return max(found, default=TOLERANCE)


def joined(sketches: Iterable[list[float]]) -> list[float]:
    return [sum(values) for values in zip(*sketches, strict=True)]


def sketches_agree(one: list[float], other: list[float], tolerance: float = TOLERANCE) -> bool:
    return math.dist(one, other) <= tolerance * math.hypot(*other)


def _telling(tensors: Tensors) -> list[torch.Tensor]:
    return [
        tensor
        for name, tensor in tensors.items()
        if (tensor.ndim > 1 or re.match(_LATENT_STATISTICS, name))
        and tensor.is_floating_point()
        and not re.match(_NOT_ENCODING, name)
    ]
