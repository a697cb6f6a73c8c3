"""The device that a process computes on, and its share of the node's CPUs."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from stoker_agent import heap
from stoker_api.protocol import BadInput
from stoker_api.workers import Workers

_CPU_LIMIT_FILES = [
    ["/sys/fs/cgroup/cpu.max"],
    ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"],
]


def select_device(workers: Workers, local_rank: int) -> torch.device:
    """A GPU that was asked for and is missing is an error: the CPU would take weeks."""
    if not workers.uses_cuda:
        return torch.device("cpu")
    wanted, found = max(1, workers.gpus_per_node), torch.cuda.device_count()
    if found < wanted or not torch.cuda.is_available():
        cure = (
            "Check the node's NVIDIA driver and the pod's runtimeClassName"
            if torch.version.cuda
            else f"torch {torch.__version__} is built without CUDA: install a CUDA build"
        )
        raise BadInput(
            "GpuNotFound",
            f"The job asks for {wanted} GPU(s) on each node, but CUDA finds {found}. {cure}, "
            "lower workers.gpusPerNode, or set workers.device to cpu.",
        )
    device = torch.device("cuda", local_rank % wanted)
    torch.cuda.set_device(device)
    return device


def tune_cpu() -> None:
    torch.set_flush_denormal(True)  # a softmax is full of them, and each slows arithmetic down
    heap.keep_large_blocks()


def compute_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """`auto` is bf16 on the GPUs that have it, and fp32 elsewhere."""
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


@contextmanager
def true_fp32() -> Iterator[None]:
    """cuDNN runs fp32 convolutions in TF32 by default, which is off by about 1e-3."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def is_out_of_memory(error: BaseException) -> bool:
    # cuDNN, cuBLAS and the CPU allocator report it as a plain RuntimeError.
    signs = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def usable_cores() -> int:
    """The CPUs that this process may use. A container sees its node's, whatever its limit."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = visible or 1
    for files in _CPU_LIMIT_FILES:
        if os.path.exists(files[0]):
            quota, period = " ".join(Path(file).read_text() for file in files).split()
            if quota not in ("max", "-1"):
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
