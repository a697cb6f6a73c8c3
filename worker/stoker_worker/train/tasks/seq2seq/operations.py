"""The tensor operations that the forward passes share."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100  # the label of a padding token


def dropout(values: Tensor, rate: float) -> Tensor:
    """On the CPU, torch draws a double for each element. Sixteen bits do as well."""
    if not rate or values.is_cuda:
        return F.dropout(values, rate)
    seed = int(torch.randint(2**62, ()))  # through torch, which recomputation knows to rewind
    noise = np.random.SFC64(seed).random_raw(values.numel() // 4 + 1).view(np.uint16)
    dropped = min(round(rate * 2**16), 2**16 - 1)
    kept = torch.from_numpy((noise[: values.numel()] >= dropped).view(np.uint8))
    return (values * kept.view(values.shape).to(values.dtype)).mul_(2**16 / (2**16 - dropped))


def hiding(hidden: Tensor) -> Tensor:
    """The attention bias that hides the keys marked true."""
    return hidden.to(current_dtype(hidden)) * -1e30


def current_dtype(tensor: Tensor) -> torch.dtype:
    return torch.bfloat16 if torch.is_autocast_enabled(tensor.device.type) else torch.float32


def summed_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """`F.cross_entropy(..., reduction="sum")` in fp32, with one vocabulary-sized tensor of its own
    in place of three."""
    return _CrossEntropy.apply(logits.flatten(0, -2), labels.flatten(), smoothing)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        counted, labels = (labels != IGNORED).unsqueeze(1), labels.clamp(min=0).unsqueeze(1)
        log_odds = logits.log_softmax(-1, dtype=torch.float32)
        losses = -log_odds.gather(1, labels)
        if smoothing:
            losses = losses.lerp(-log_odds.mean(1, keepdim=True), smoothing)
        ctx.held = log_odds, labels, counted, smoothing, logits.dtype
        return losses.where(counted, 0).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None]:
        log_odds, labels, counted, smoothing, dtype = ctx.held
        del ctx.held
        gradient = log_odds.exp_()
        if smoothing:
            gradient -= smoothing / gradient.shape[1]
        gradient.scatter_(1, labels, gradient.gather(1, labels) - (1 - smoothing))
        result = gradient if dtype == gradient.dtype else torch.empty_like(gradient, dtype=dtype)
        return torch.mul(gradient, counted * scale, out=result), None, None
