"""Stands in for the built-in worker under a real agent: it counts steps and saves them.

`python -m support.standin_worker` is an agent that runs it. Variables steer it: STEPS; FAULT,
which strikes the last rank at step 3 of the first attempt; CHURN, a count of tensors to make; and
NOTES, a note on each line.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from stoker_agent.reporting import Reporter
from stoker_api.protocol import ATTEMPT_ENV, ExitCode, Phase


def main():
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    reporter = Reporter.from_environment()
    code = _work(stop, reporter)
    reporter.flush()
    os._exit(code)


def _work(stop, reporter):
    rank, attempt = int(os.environ["RANK"]), int(os.environ[ATTEMPT_ENV])
    is_last = rank == int(os.environ["WORLD_SIZE"]) - 1
    steps, saved = int(os.environ.get("STEPS", 6)), Path("saved")
    fault = os.environ.get("FAULT") if attempt == 1 else None
    print(f"attempt {attempt} pid {os.getpid()} forked from {os.getppid()}", flush=True)
    reporter.phase(Phase.STEP)
    for topic, text in enumerate(os.environ.get("NOTES", "").splitlines()):
        reporter.note(str(topic), text if rank == 0 else "Only rank 0's notes count")
        print(text, file=sys.stderr)
    if count := int(os.environ.get("CHURN", 0)):
        print(f"the tensors lay in {_places_taken(count)} places", flush=True)
    for step in range(int(saved.read_text()) + 1 if saved.exists() else 1, steps + 1):
        time.sleep(0.05)
        if step == 3 and fault and is_last and (code := _strike(fault, reporter)):
            return code
        while step == 3 and fault:  # as in a collective whose peer is gone
            reporter.beat()
            time.sleep(0.05)
        reporter.worked(4)
        reporter.add_stage("compute", 0.05)
        reporter.progress(step, steps)
        reporter.training(loss=1 / step, grad_norm=2.0, learning_rate=1e-3)
        if stop.is_set():
            if rank == 0:
                time.sleep(1)  # the other ranks are gone well before the commit
                saved.write_text(str(step))
                reporter.checkpoint(step)
            return ExitCode.INTERRUPTED
    reporter.evaluation({"loss": 0.5, "chrf": 61.0})
    reporter.best(steps, 61.0)
    return ExitCode.SUCCEEDED


def _places_taken(count):
    """Large tensors come and go while small ones stay, as in training. No page is touched."""
    import torch

    from stoker_worker.runtime.device import tune_cpu

    tune_cpu()
    places, kept = set(), []
    for _ in range(count):
        first, second = (torch.empty(2**24, dtype=torch.uint8) for _ in range(2))
        places |= {first.data_ptr() // 2**24, second.data_ptr() // 2**24}
        del first
        kept.append(torch.empty(1))
        del second
    return len(places)


def _strike(fault, reporter):
    if fault == "badInput":
        reporter.failure("InputNotFound", "There is no pairs.jsonl. Mount it.")
        return ExitCode.BAD_INPUT
    if fault == "hang":
        wait_for_ever()
    os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[fault])
    return None


def wait_for_ever():
    threading.Event().wait()


AGENT_COMMAND = (sys.executable, "-m", "support.standin_worker")

if __name__ == "__main__":
    from stoker_agent.main import main as agent

    agent("support.standin_worker:main")
