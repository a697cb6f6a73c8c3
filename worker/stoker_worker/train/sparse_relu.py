"""A ReLU feed-forward layer that skips its zeros, for a CPU.

In a trained T5, about one in twenty of the inner values is positive. Of the six matrix products
in the two passes, only the first needs the others.
"""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Above this share of positive values, dense products are as fast.
_MOST_ACTIVE = 0.15

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def feed_forward(rows: Tensor, first: nn.Linear, dropout: nn.Module, second: nn.Linear) -> Tensor:
    """`second(dropout(relu(first(rows))))`, in fp32, for layers without a bias."""
    inner = first(rows)
    values = inner.detach().numpy()
    active = ~(values <= 0)  # so that a NaN stays in
    if np.count_nonzero(active) > _MOST_ACTIVE * active.size:
        return second(dropout(F.relu(inner)))
    places = np.flatnonzero(active)
    pattern = _Pattern(*np.divmod(places, inner.shape[1]), inner.shape)
    kept = _Narrow.apply(rows, first.weight, pattern, torch.from_numpy(values.take(places)))
    return _Widen.apply(dropout(kept), second.weight, pattern)


class _Pattern:
    """Where a matrix's values are, in row order. The products take those values as a vector."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, ...]) -> None:
        self._rows, self._columns = torch.from_numpy(rows), torch.from_numpy(columns)
        self._shape = shape
        self._bounds = torch.searchsorted(self._rows, torch.arange(shape[0] + 1))

    def times(self, values: Tensor, dense: Tensor) -> Tensor:
        starts = self._bounds[:-1]
        return F.embedding_bag(self._columns, dense, starts, mode="sum", per_sample_weights=values)

    def transposed_times(self, values: Tensor, dense: Tensor) -> Tensor:
        order, pattern = self._transposed
        return pattern.times(values[order], dense)

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """The values of `left @ right.T` at these places."""
        zeros = left.new_zeros(len(self._columns))
        places = torch.sparse_csr_tensor(
            self._bounds, self._columns, zeros, self._shape, check_invariants=False
        )
        return torch.sparse.sampled_addmm(places, left, right.T).values()

    @cached_property
    def _transposed(self) -> tuple[Tensor, "_Pattern"]:
        rows, columns = self._rows.numpy(), self._columns.numpy()
        # numpy sorts small integers by counting them.
        order = columns.astype(np.min_scalar_type(self._shape[1])).argsort(kind="stable")
        return torch.from_numpy(order), _Pattern(columns[order], rows[order], self._shape[::-1])


class _Narrow(torch.autograd.Function):
    """`rows @ weight.T` at the pattern's places, whose values the caller already has."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, pattern: _Pattern, known: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.pattern = pattern
        return known

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = (each.detach() for each in ctx.saved_tensors)
        return (
            ctx.pattern.times(gradient, weight) if ctx.needs_input_grad[0] else None,
            ctx.pattern.transposed_times(gradient, rows) if ctx.needs_input_grad[1] else None,
            None,
            None,
        )


class _Widen(torch.autograd.Function):
    """The matrix that has `values` at the pattern's places, times `weight.T`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, pattern: _Pattern) -> Tensor:
        by_neuron = weight.T.contiguous()
        ctx.save_for_backward(values, by_neuron)
        ctx.pattern = pattern
        return pattern.times(values.detach(), by_neuron)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, by_neuron = (each.detach() for each in ctx.saved_tensors)
        gradient, pattern, wanted = gradient.contiguous(), ctx.pattern, ctx.needs_input_grad
        return (
            pattern.sample(gradient, by_neuron) if wanted[0] else None,
            pattern.transposed_times(values, gradient).T if wanted[1] else None,
            None,
        )
