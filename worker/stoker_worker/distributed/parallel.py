"""The trained parameters and their gradients, whole on every rank or sharded by FSDP2."""

import math
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from stoker_worker.distributed.group import Group

_ALIGNMENT = 64  # elements; fused kernels take a slow path for unaligned tensors


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def local_span(tensor: Tensor) -> tuple[int, int]:
    """Where this rank's part starts and stops in the flattened tensor."""
    if not isinstance(tensor, DTensor):
        return 0, tensor.numel()
    (chunk,) = tensor.__create_chunk_list__()
    start = chunk.offsets[0] * math.prod(tensor.shape[1:])  # FSDP2 shards by rows
    return start, start + math.prod(chunk.sizes)


class Parameters:
    """Data parallelism that sums gradients once a step, however many passes each rank made.

    DistributedDataParallel regroups its buckets after a process's first step, which changes the
    order of the sums from three ranks up, so a resumed run would differ. It also cannot let a rank
    sit a step out, or retry one that ran out of memory. One all-reduce of one buffer can.
    """

    def __init__(self, model: nn.Module, group: Group, device: torch.device) -> None:
        self._model, self._group, self.sharded = model, group, isinstance(model, FSDPModule)
        self.named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        # CUDA graphs need gradients that stay in place. Alone on a CPU, it would be a wasted pass.
        needs_buffer = group.size > 1 or device.type == "cuda"
        self._buffer = None
        if needs_buffer and not self.sharded:
            self._buffer = _share_one_buffer(self.named.values(), device)

    @property
    def gradient_factor(self) -> int:
        """What the reduced gradients must be multiplied by to be sums: FSDP2 averages."""
        return self._group.size if self.sharded else 1

    def clear_gradients(self) -> None:
        if self._buffer is not None:
            self._buffer.zero_()
            return
        for parameter in self.named.values():
            parameter.grad = None

    def reduce_gradients(self) -> Tensor:
        """Returns this rank's share of the gradient's squared norm."""
        if self._buffer is not None:
            gradients = [self._group.sum(self._buffer)]
        else:
            gradients = [local(_gradient(parameter)) for parameter in self.named.values()]
        squares = _sum_of_squares(gradients)
        return squares if self.sharded or self._group.rank == 0 else torch.zeros_like(squares)

    def reshard(self) -> None:
        """A forward pass with no backward pass leaves FSDP2 holding copies that go stale."""
        for module in self._model.modules() if self.sharded else ():
            if isinstance(module, FSDPModule):
                module.reshard()


def shard(
    model: nn.Module,
    blocks: list[nn.Module],
    group: Group,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """In place. FSDP2 gathers the blocks one at a time."""
    # T5's blocks hand their position bias on as a view, which nothing changes in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    mesh = init_device_mesh(device.type, (group.size,))
    # Gathering in bf16 halves the traffic, and autocast would round the weights anyway.
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for block in reversed(blocks):
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)


def _share_one_buffer(parameters: Iterable[Tensor], device: torch.device) -> Tensor:
    offsets, size = [], 0
    for parameter in parameters:
        offsets.append((parameter, size))
        size += math.ceil(parameter.numel() / _ALIGNMENT) * _ALIGNMENT
    buffer = torch.zeros(size, device=device)
    for parameter, offset in offsets:
        parameter.grad = buffer.as_strided(parameter.shape, parameter.stride(), offset)
    return buffer


def _gradient(parameter: Tensor) -> Tensor:
    """Zeros for an unused parameter, as it would get from the shared buffer."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cuda:
        return nn.utils.get_total_norm(tensors).double().square()
    # The CPU's norm adds up in fp32, and loses four digits over an embedding table.
    pieces = [piece for tensor in tensors for piece in tensor.reshape(-1).split(2**18)]
    return torch.stack([piece.dot(piece) for piece in pieces]).double().sum()
