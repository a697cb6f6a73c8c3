"""What the benchmarks share: fair timing and one way to print it."""

import statistics
import sys
import time
from pathlib import Path

import torch

# The tests' seeded models and cluster fixture serve the benchmarks too.
sys.path.append(str(Path(__file__).parents[1] / "tests"))


def interleaved(contenders, rounds, device="cpu"):
    """Seconds for each contender in each round. They take turns, so that noise hits all alike."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            _finish(device)
            start = time.perf_counter()
            work()
            _finish(device)
            seconds[name].append(time.perf_counter() - start)
    return seconds


def with_peak_memory(work, device):
    """The result of `work`, and the most bytes that it held on a GPU: 0 on a CPU."""
    if not str(device).startswith("cuda"):
        return work(), 0
    torch.cuda.reset_peak_memory_stats()
    return work(), torch.cuda.max_memory_allocated()


def spread(times):
    return f"{statistics.median(times):8.3f} s ({min(times):.3f}-{max(times):.3f})"


def print_comparison(title, seconds, ours="stoker"):
    """Each median with its range, and how many times faster ours is."""
    print(title)
    for name, times in seconds.items():
        line = f"  {name:24} {spread(times)}"
        ratio = statistics.median(times) / statistics.median(seconds[ours])
        print(line if name == ours else f"{line}  {ours} is {ratio:.2f} x", flush=True)


def _finish(device):
    if str(device).startswith("cuda"):
        torch.cuda.synchronize()
