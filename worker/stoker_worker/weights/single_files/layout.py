"""What is known of one class's files, and the tools that every layout uses."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.conversion import renamed

VAE_INSIDE = r"(first_stage_model|vae)\."


class OtherNetwork(Exception):
    """The file holds a network of another class. The text says how that shows."""


class FileLayout(NamedTuple):
    """`config` and `convert` get the file's own weights. A KeyError means another network."""

    config: Callable[[Tensors], Config]
    convert: Callable[[Tensors], Tensors]
    inside: str = "$"  # matches the prefix under which a whole checkpoint holds the network
    beside: str = "$"  # matches the start of the names that are no part of the network
    select: Callable[[Tensors], Tensors] = dict  # for what a pattern cannot say. It sees scales too

    def tensors_inside(self, tensors: Tensors) -> Tensors:
        inside = {key: tensor for key, tensor in tensors.items() if re.match(self.inside, key)}
        return renamed(inside, {f"^(?:{self.inside})": ""})

    def own_tensors(self, tensors: Tensors) -> Tensors:
        tensors = self.tensors_inside(tensors) or tensors
        return self.select({k: v for k, v in tensors.items() if not re.match(self.beside, k)})


def count(keys: Iterable[str], numbered: str) -> int:
    """How many different numbers the pattern's group finds."""
    return len({match[1] for key in keys if (match := re.match(numbered, key))})


def split_in_three(tensors: Tensors, fused: str, apart: str) -> Tensors:
    """Parts attention's query, key and value. `{}` in `apart` stands for q, k or v."""
    result = dict(tensors)
    for key in [key for key in tensors if fused in key]:
        for letter, third in zip("qkv", result.pop(key).tensor_split(3), strict=True):
            result[key.replace(fused, apart.format(letter))] = third
    return result
