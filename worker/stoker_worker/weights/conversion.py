"""Runs a converter from a file's layout to a library's, so that it can drop no tensor unseen."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stoker_worker.weights import Tensors


def converted(tensors: Tensors, converter: Callable[[Tensors], Tensors]) -> Tensors:
    """What the converter left behind stays under its old name, for strict loading to refuse."""
    with _Uses() as uses:
        result = converter(dict(tensors))
    used = uses.ids | {id(tensor) for tensor in result.values()}
    return result | {
        f"{key} (twice)" if key in result else key: tensor
        for key, tensor in tensors.items()
        if id(tensor) not in used
    }


class _Uses(TorchFunctionMode):
    """Notes the tensors that others are made from, as by splitting or joining."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if _tensors_in([result]):  # asking for a shape is no use
            self.ids.update(map(id, _tensors_in(args)))
        return result


def _tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    groups = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [each for group in groups for each in group if isinstance(each, torch.Tensor)]
