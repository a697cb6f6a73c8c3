"""Faster forms of the operations that take most of a transformer's training time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

IGNORED = -100  # the label of a padding token


def speed_up_on_cpu(model: nn.Module) -> None:
    """Swap the model's layers, in place, for subclasses that compute the same."""
    faster: dict[type, type[nn.Module]] = {nn.Dropout: _Dropout}
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512":
        faster[nn.Linear] = _Linear
    for module in model.modules():
        if type(module) in faster:
            module.__class__ = faster[type(module)]


class FasterFunctions(TorchFunctionMode):
    """Gives a stock model's forward pass the `look_up` and `dropout` below, on a CPU."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.dropout and kwargs["training"]:
            return dropout(args[0], kwargs["p"])
        if func is F.embedding and not (kwargs["max_norm"] or kwargs["scale_grad_by_freq"]):
            return look_up(args[0], args[1], kwargs["padding_idx"])
        return func(*args, **kwargs or {})


def look_up(ids: Tensor, table: Tensor, padding_id: int | None = None) -> Tensor:
    """`F.embedding`, adding the rows' gradients straight to `table.grad`. Autograd would first make
    a tensor as large as the table, even for a sparse gradient, once the head shares the table."""
    if not (torch.is_grad_enabled() and table.requires_grad and table.is_leaf):
        return F.embedding(ids, table, padding_id)

    def add_to_table(gradient: Tensor) -> None:
        if table.grad is None:
            table.grad = torch.zeros_like(table)
        counted = ids != (-1 if padding_id is None else padding_id % len(table))
        table.grad.index_add_(0, ids[counted], gradient[counted])

    rows = F.embedding(ids, table.detach()).requires_grad_()
    rows.register_hook(add_to_table)
    return rows.clone()  # the model may change it in place, which a leaf forbids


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


class _Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


class _Linear(nn.Linear):
    """Through oneDNN: torch's default for fp32, MKL, leaves AVX-512 unused on AMD's processors."""

    def forward(self, input: Tensor) -> Tensor:
        plain = input.dtype == self.weight.dtype == torch.float32
        if not plain or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        product = _Product.apply(input.reshape(-1, self.in_features), self.weight)
        product = product.view(*input.shape[:-1], self.out_features)
        return product if self.bias is None else product + self.bias


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _times_transposed(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        return (
            _times_transposed(gradient, weight.T) if ctx.needs_input_grad[0] else None,
            _times_transposed(gradient.T, rows.T) if ctx.needs_input_grad[1] else None,
        )
