"""Linear layers that multiply through oneDNN, for training in fp32 on a CPU.

torch's default, MKL, leaves AVX-512 unused on AMD's processors, where a step then takes almost
twice as long. torch has no public switch for this, so the operator called here is a private one.
"""

from typing import Any

import torch
from torch import Tensor, nn


def speed_up_on_cpu(model: nn.Module) -> None:
    """Each layer only changes its class, so it keeps its parameters, hooks and adapters."""
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512":
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = _OneDnnLinear


class _OneDnnLinear(nn.Linear):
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
