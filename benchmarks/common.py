"""What the benchmarks share: fair timing and one way to print it."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

# The tests' seeded models and cluster fixture serve the benchmarks too.
sys.path.append(str(Path(__file__).parents[1] / "tests"))


def run_quietly(command, folder):
    """Its standard output. A failure ends the benchmark with what it printed."""
    result = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stdout[-2000:]}{result.stderr[-4000:]}")
    return result.stdout


def stoker(*arguments, folder):
    return run_quietly([sys.executable, "-m", "stoker_cli", *arguments], folder)


def stoker_run(kind, spec, folder):
    """Run a job as a user would, and return its final status."""
    job = {"apiVersion": "stoker.dev/v1alpha1", "kind": kind, "metadata": {"name": "benchmark"}}
    Path(folder, "job.json").write_text(json.dumps(job | {"spec": spec}))
    return json.loads(stoker("run", "job.json", "-o", "json", folder=folder))["items"][0]["status"]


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


def print_comparison(title, seconds, ours="stoker"):
    """Each median with its range, and how many times faster ours is."""
    print(title)
    for name, times in seconds.items():
        median = statistics.median(times)
        line = f"  {name:24} {median:8.3f} s ({min(times):.3f}-{max(times):.3f})"
        ratio = median / statistics.median(seconds[ours])
        print(line if name == ours else f"{line}  {ours} is {ratio:.2f} x", flush=True)


def relative_error(result, expected):
    return ((result.float() - expected).norm() / expected.norm()).item()


def _finish(device):
    if str(device).startswith("cuda"):
        torch.cuda.synchronize()
