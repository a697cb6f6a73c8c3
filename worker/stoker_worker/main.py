"""The entry point of each per-GPU process, which the agent starts with torchrun's environment."""

import json
import logging
import os
import signal
import sys
import threading
from pathlib import Path

import torch

from stoker_agent.reporting import Reporter
from stoker_api.jobs import KINDS, EncodeJob, Job
from stoker_api.protocol import ATTEMPT_ENV, JOB_DIR_ENV, JOB_FILE, BadInput, ExitCode, Interrupted
from stoker_worker.runtime.device import select_device, tune_cpu, usable_cores
from stoker_worker.runtime.process import Process

log = logging.getLogger(__name__)


def main() -> None:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    reporter = Reporter.from_environment()
    code = _outcome(stop, reporter)
    reporter.flush()
    sys.stdout.flush()
    sys.stderr.flush()
    # Everything lasting is committed. An orderly exit could wait for ever on a thread that is
    # stuck in storage, or on a process group whose peers are gone.
    os._exit(code)


def _outcome(stop: threading.Event, reporter: Reporter) -> ExitCode:
    try:
        document = json.loads(Path(os.environ[JOB_DIR_ENV], JOB_FILE).read_bytes())
        job = KINDS[document["kind"]].model_validate(document)
        _log_to_stderr()
        _run(job, _this_process(job, stop, reporter))
    except Interrupted:
        log.info("Stopped on request")
        return ExitCode.INTERRUPTED
    except BadInput as error:
        log.error("%s", error.message)
        reporter.failure(error.reason, error.message)
        return ExitCode.BAD_INPUT
    except Exception as error:
        reporter.failure(type(error).__name__, f"{type(error).__name__}: {error}")
        log.exception("Crashed")
        return ExitCode.CRASHED
    return ExitCode.SUCCEEDED


def _log_to_stderr() -> None:
    logging.basicConfig(format="%(levelname)s %(message)s", force=True)
    logging.getLogger("stoker_worker").setLevel(logging.INFO)


def _this_process(job: Job, stop: threading.Event, reporter: Reporter) -> Process:
    local_rank = int(os.environ["LOCAL_RANK"])
    local_world_size = int(os.environ["LOCAL_WORLD_SIZE"])
    cores = max(1, usable_cores() // local_world_size)
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", cores)))
    return Process(
        job_uid=job.metadata.uid or job.metadata.name,
        device=select_device(job.spec.workers, local_rank),
        attempt=int(os.environ[ATTEMPT_ENV]),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        local_rank=local_rank,
        local_world_size=local_world_size,
        cores=cores,
        stop=stop,
        reporter=reporter,
    )


def _run(job: Job, process: Process) -> None:
    if process.device.type == "cpu":
        tune_cpu()
    # Each kind takes seconds to import, so a process imports only its own.
    if isinstance(job, EncodeJob):
        from stoker_worker.encode.run import run as encode

        encode(job.spec, process)
    else:
        from stoker_worker.train.run import run as train

        train(job.spec, process)


if __name__ == "__main__":
    main()
