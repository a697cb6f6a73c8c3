"""AdamW with its moments in 8 bits (Dettmers et al., arXiv:2110.02861).

A flattened matrix is cut into blocks. Each block keeps its largest magnitude as a scale, and each
value one byte, which names the nearest of 256 levels.

torchao and bitsandbytes cut blocks from each rank's shard, so their state depends on the process
count. Here blocks are cut from the whole matrix. One may then span two ranks, so every rank keeps
all the scales, and they agree on them at each step.
"""

import math
from collections.abc import Mapping
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from stoker_api.train import Training
from stoker_worker.distributed.group import Group
from stoker_worker.distributed.parallel import local, local_span
from stoker_worker.train.optim.adamw import AdamW
from stoker_worker.train.optim.base import Optimizer, gradient_of, in_batches

_BLOCK = 256
_DECADES = 7


class AdamW8bit(Optimizer):
    """Biases and norms are few and sensitive, so they keep their moments in fp32."""

    def __init__(self, parameters: Mapping[str, Tensor], training: Training, group: Group) -> None:
        super().__init__(parameters, training, group)
        matrices = {name: each for name, each in parameters.items() if each.ndim > 1}
        vectors = {name: each for name, each in parameters.items() if name not in matrices}
        self._of_vectors = AdamW(vectors, training, group) if vectors else None
        if self._of_vectors:
            self.state |= self._of_vectors.state
        self._batches = []
        for batch in in_batches(matrices):
            blocks = _Blocks(batch)
            means, squares = _Moment(blocks, signed=True), _Moment(blocks, signed=False)
            self.state |= means.state("exp_avg") | squares.state("exp_avg_sq")
            self._batches.append((blocks, means, squares))

    @torch.no_grad()
    def update(self, step: int, rate: float, gradient_scale: float) -> None:
        if self._of_vectors:
            self._of_vectors.update(step, rate, gradient_scale)
        beta1, beta2 = self._training.beta1, self._training.beta2
        for blocks, stored_means, stored_squares in self._batches:
            gradients = blocks.gradients().mul_(gradient_scale)
            means = stored_means.read().lerp_(gradients, 1 - beta1)
            squares = stored_squares.read().lerp_(gradients.square_(), 1 - beta2)
            del gradients
            stored_means.write(means)
            stored_squares.write(squares)
            divisors = squares.div_(1 - beta2**step).sqrt_().add_(self._training.epsilon)
            changes = blocks.parts(means.div_(divisors))
            weights = [local(parameter) for parameter in blocks.parameters.values()]
            if self._training.weight_decay:
                torch._foreach_mul_(weights, 1 - rate * self._training.weight_decay)
            torch._foreach_add_(weights, changes, alpha=-rate / (1 - beta1**step))


class _Blocks:
    """Lays this rank's parts of some matrices out as a table, with a row for each block that they
    reach into. What they leave of a row counts as zeros."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters = parameters
        first = next(iter(parameters.values()))
        self.device = first.device
        self.sharded_over = first.device_mesh.get_group() if isinstance(first, DTensor) else None
        self.counts = [math.ceil(each.numel() / _BLOCK) for each in parameters.values()]
        self._places: list[tuple[slice, torch.Size]] = []
        numbers, rows = [], 0
        for parameter, before in zip(
            parameters.values(), [0, *accumulate(self.counts)], strict=False
        ):
            start, stop = local_span(parameter)
            numbers.append(before + torch.arange(start // _BLOCK, math.ceil(stop / _BLOCK)))
            offset = rows * _BLOCK + start % _BLOCK
            self._places.append((slice(offset, offset + stop - start), local(parameter).shape))
            rows += len(numbers[-1])
        # Each row's place among the blocks of all ranks.
        self.numbers = torch.cat(numbers).to(self.device, torch.int32)
        self.shape = (rows, _BLOCK)

    def parts(self, table: Tensor) -> list[Tensor]:
        """A view for each matrix."""
        values = table.view(-1)
        return [values[place].view(shape) for place, shape in self._places]

    def gradients(self) -> Tensor:
        table = torch.zeros(self.shape, device=self.device)
        gradients = [local(gradient_of(parameter)) for parameter in self.parameters.values()]
        torch._foreach_copy_(self.parts(table), gradients)
        return table


class _Moment:
    """A table of values, kept in 8 bits."""

    def __init__(self, blocks: _Blocks, signed: bool) -> None:
        self._blocks = blocks
        levels = _levels(signed)
        self._levels = levels.to(blocks.device)
        self._borders = ((levels[:-1] + levels[1:]) / 2).to(blocks.device)
        if not signed:
            # Only 0 is stored as 0. A small square that was rounded away would leave its mean to be
            # divided by epsilon alone, and throw the weight far off.
            self._borders[0] = 0
        zero = levels.tolist().index(0)
        self._codes = torch.full(blocks.shape, zero, dtype=torch.uint8, device=blocks.device)
        self._scales = torch.zeros(sum(blocks.counts), device=blocks.device)

    def state(self, moment: str) -> dict[str, Tensor]:
        """Views, by matrix."""
        blocks, state = self._blocks, {}
        parts = blocks.parts(self._codes), self._scales.split(blocks.counts)
        for (name, parameter), codes, scales in zip(blocks.parameters.items(), *parts, strict=True):
            state[f"{name}.{moment}.codes"] = _sharded_as(parameter, codes)
            state[f"{name}.{moment}.scales"] = scales
        return state

    def read(self) -> Tensor:
        values = self._levels.index_select(0, self._codes.view(-1).int()).view(self._blocks.shape)
        return values.mul_(self._scales[self._blocks.numbers, None])

    def write(self, values: Tensor) -> None:
        self._scales.zero_()
        self._scales[self._blocks.numbers] = values.abs().amax(dim=1)
        if self._blocks.sharded_over is not None:
            dist.all_reduce(self._scales, dist.ReduceOp.MAX, self._blocks.sharded_over)
        scales = self._scales[self._blocks.numbers, None].clamp_(min=torch.finfo().tiny)
        self._codes.copy_(torch.bucketize(values / scales, self._borders, out_int32=True))


def _levels(signed: bool) -> Tensor:
    """The paper's dynamic type: evenly spaced within each power of ten below 1, with half as many
    in each as in the one above. A checkpoint's codes mean these, so they must never change."""
    decades = []
    for below in range(_DECADES):
        count = (64 if signed else 128) >> below
        middles = (torch.arange(count, dtype=torch.float64) + 0.5) / count
        decades.append((0.1 + 0.9 * middles) / 10**below)
    negatives = [-decade for decade in decades] if signed else []
    return torch.cat([*decades, *negatives, torch.tensor([0.0, 1.0])]).sort().values.float()


def _sharded_as(parameter: Tensor, part: Tensor) -> Tensor:
    if not isinstance(parameter, DTensor):
        return part
    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(
        part, mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )
