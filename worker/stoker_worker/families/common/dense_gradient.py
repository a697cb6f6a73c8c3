"""cuDNN's attention keeps one backward plan for a shape, made for the first gradient's strides.

A block that joins its attention's output to something else hands it a slice of a wider gradient.
Beside blocks that hand it a dense one, it would then read out of bounds (seen with torch 2.11 on
an H100).
"""

from collections.abc import Callable

import torch
from torch import nn


def densify_gradient(attention: nn.Module) -> None:
    attention.register_forward_hook(lambda module, inputs, output: _dense_copy(output))


def with_dense_gradient(attend: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """For a block that does the joining inside its attention module, where no hook reaches."""
    return lambda *inputs, **options: _dense_copy(attend(*inputs, **options))


@torch.library.custom_op("stoker::dense_copy", mutates_args=())
def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """An operator of its own, since the compiler would drop a plain copy."""
    return tensor.clone(memory_format=torch.contiguous_format)


_dense_copy.register_fake(lambda tensor: tensor.new_empty(tensor.shape))
_dense_copy.register_autograd(lambda _, gradient: _dense_copy(gradient))
