"""Runs a converter from a file's layout to a library's, so that it can drop no tensor unseen."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from stoker_worker.weights import Tensors

T = TypeVar("T")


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


def renamed(named: Mapping[str, T], names: Mapping[str, Any]) -> dict[str, T]:
    """Each pattern is replaced in turn, by a text or as a function says."""
    result: dict[str, T] = {}
    for key, value in named.items():
        for pattern, replacement in names.items():
            key = re.sub(pattern, replacement, key)
        result[f"{key} (twice)" if key in result else key] = value
    return result


def diffusers_converter(class_name: str) -> Callable[..., Tensors]:
    """What `from_single_file` renames a class's tensors with.

    diffusers does not make it public. `from_single_file` itself cannot serve: it takes the config
    from the hub, drops scales, and only warns of unused tensors.
    """
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    layout = SINGLE_FILE_LOADABLE_CLASSES.get(class_name, {})
    return layout.get("checkpoint_mapping_fn", lambda checkpoint, **_: checkpoint)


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
