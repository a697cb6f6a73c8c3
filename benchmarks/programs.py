"""Runs Stoker and its peers as whole programs, and measures their time and memory."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from common import print_comparison

HERE = Path(__file__).absolute().parent
_CONSTRAINTS = HERE.parent / "constraints.txt"
_PEER_ENVIRONMENT = HERE.parent / "build/peer-environment"
# Without its dependencies: they include torchvision, which its VAE does not need.
_DIFFSYNTH = "diffsynth==2.1.12"
_SAMPLE_SECONDS = 0.25
_HEAVY_LOAD = 0.9


@dataclass(frozen=True)
class Run:
    output: str
    seconds: float
    peak_mib: float  # of its largest process
    gpu_busy: float | None  # a share of the time from its first heavy work to its last

    @property
    def status(self):
        """The final status of the job that `stoker run -o json` printed."""
        return json.loads(self.output)["items"][0]["status"]


def run(command, folder):
    """A failure ends the benchmark with what the program printed."""
    start, peak, printed = time.perf_counter(), 0, None
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = psutil.Popen(list(map(str, command)), cwd=folder, **pipes)
    with _gpu_loads() as loads:
        while printed is None:
            try:
                printed = process.communicate(timeout=_SAMPLE_SECONDS)
            except subprocess.TimeoutExpired:
                peak = max(peak, _largest_process(process))
        seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"{command} failed:\n{printed[0][-2000:]}{printed[1][-4000:]}")
    heavy = [at for at, load in enumerate(loads) if load >= _HEAVY_LOAD]
    busy = statistics.mean(loads[heavy[0] : heavy[-1] + 1]) if heavy else None
    return Run(printed[0], seconds, peak / 2**20, busy)


def stoker(*arguments, folder):
    """Each run compiles its GPU kernels anew, as a new pod does. The peers keep their caches."""
    with tempfile.TemporaryDirectory() as kernels:
        command = ["env", f"TRITON_CACHE_DIR={kernels}", sys.executable, "-m", "stoker_cli"]
        return run([*command, *arguments], folder)


def write_job(kind, spec, folder):
    job = {"apiVersion": "stoker.dev/v1alpha1", "kind": kind, "metadata": {"name": "benchmark"}}
    Path(folder, "job.json").write_text(json.dumps(job | {"spec": spec}))
    return "job.json"


def stoker_run(kind, spec, folder):
    return stoker("run", write_job(kind, spec, folder), "-o", "json", folder=folder)


def peer_command(script):
    return [_peer_python(), HERE / script]


def peer(script, *arguments, folder):
    return run([*peer_command(script), *arguments], folder)


def compare(title, contenders, rounds):
    """Each contender returns a `Run`. They take turns, so that noise hits all alike."""
    runs = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            runs[name].append(work())
    seconds = {name: [each.seconds for each in own] for name, own in runs.items()}
    print_comparison(title, seconds)
    peaks = (f"{name} {max(each.peak_mib for each in own):.0f}" for name, own in runs.items())
    print(f"  MiB in the largest process: {', '.join(peaks)}", flush=True)
    for name, own in runs.items():
        if shares := [f"{each.gpu_busy:.1%}" for each in own if each.gpu_busy]:
            print(f"  {name} kept the GPU busy: {', '.join(shares)}", flush=True)
    return seconds


def compare_at_two_sizes(what, sizes, contenders_at, rounds):
    """The difference between the two sizes' runs leaves start-up out."""
    small, large = (compare(f"{size} x {what}", contenders_at(size), rounds) for size in sizes)
    more = sizes[1] - sizes[0]
    each = {
        name: [(b - a) / more for a, b in zip(small[name], large[name], strict=True)]
        for name in small
    }
    print_comparison(f"Each further {what}", each)


@cache
def _peer_python():
    """STOKER_PEER_PYTHON names a ready one, for a machine that cannot install packages."""
    if named := os.environ.get("STOKER_PEER_PYTHON"):
        return named
    python, record = _PEER_ENVIRONMENT / "bin/python", _PEER_ENVIRONMENT / "installed"
    wanted = (HERE / "peers.txt").read_text() + _CONSTRAINTS.read_text() + _DIFFSYNTH
    if not record.exists() or record.read_text() != wanted:
        print(f"Installing the peers in {_PEER_ENVIRONMENT}", flush=True)
        run([sys.executable, "-m", "venv", _PEER_ENVIRONMENT], HERE)
        run([python, "-m", "pip", "install", "-c", _CONSTRAINTS, "-r", "peers.txt"], HERE)
        run([python, "-m", "pip", "install", "--no-deps", _DIFFSYNTH], HERE)
        record.write_text(wanted)
    return python


@contextmanager
def _gpu_loads():
    """A list that, afterwards, holds the first GPU's load ten times a second."""
    loads = []
    if not shutil.which("nvidia-smi"):
        yield loads
        return
    query = "--query-gpu=utilization.gpu --format=csv,noheader,nounits --id=0 --loop-ms=100"
    with subprocess.Popen(["nvidia-smi", *query.split()], stdout=subprocess.PIPE) as watcher:
        try:
            yield loads
        finally:
            watcher.terminate()
        # A MIG slice answers [N/A].
        loads += [int(word) / 100 for word in watcher.stdout.read().split() if word.isdigit()]


def _largest_process(root):
    """Sampled, since the kernel's own peak starts at that of the process that forked it."""
    with suppress(psutil.Error):
        return max(each.memory_info().rss for each in [root, *root.children(recursive=True)])
    return 0
