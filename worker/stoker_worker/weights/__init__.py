"""From a model's name to its tensors."""

from collections.abc import Mapping
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]
Config = Mapping[str, Any]
