"""The layers that the image and the video encoder share.

Both encoders work on pictures turned upside down. Their downsamplers pad the right and bottom
edges alone, which takes a copy; turned over, that is a convolution's own padding.
"""

import importlib.util
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker_worker.autoencoders.fast import onednn, portable
from stoker_worker.autoencoders.fast.convolution import Conv

_QUERIES_AT_ONCE = 512


def operations_for(device: torch.device) -> ModuleType:
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        from stoker_worker.autoencoders.fast import fused

        return fused
    return portable


def turn_over(frames: Tensor) -> Tensor:
    return frames.flip(1, 2)


def scale_pixels(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """0..255 to [-1, 1], rounded once."""
    return pixels.to(torch.float32, copy=True).div_(127.5).sub_(1).to(dtype)


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """One head, over the pixels of each frame."""
    if onednn.serves(queries):
        return torch.stack(list(map(_attend_by_onednn, queries, keys, values)))
    q, k, v = (each.flatten(1, 2).unsqueeze(1) for each in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v).reshape(queries.shape)


def _attend_by_onednn(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    keys = keys.flatten(0, 1) * keys.shape[-1] ** -0.5
    values = values.flatten(0, 1).T.contiguous()
    parts = queries.flatten(0, 1).split(_QUERIES_AT_ONCE)
    results = [onednn.linear(onednn.linear(part, keys).softmax(-1), values) for part in parts]
    return torch.cat(results).view(queries.shape)


class Linear:
    """A 1 x 1 convolution."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._weight = weight.detach().flatten(1).to(dtype)
        self._bias = None if bias is None else bias.detach().to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        if onednn.serves(x):
            return onednn.linear(x, self._weight, self._bias)
        return F.linear(x, self._weight, self._bias)


class InputConv:
    """The first convolution. Its bias rides on a channel of ones, which saves a pass."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        # Tensor cores want a multiple of eight channels.
        self._extra = 8 - weight.shape[1] % 8
        padded = F.pad(weight.detach(), (0, 0, 0, 0, 0, self._extra))
        padded[:, -1, 1, 1] = bias.detach()
        self._conv = Conv(padded, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self._conv(F.pad(x, (0, self._extra), value=1.0))
