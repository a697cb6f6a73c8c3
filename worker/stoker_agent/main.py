"""Sets the agent up, runs it, and leaves its last report behind."""

import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

from stoker_agent import endpoints, launch, system, termination
from stoker_agent.attempt import log_prefix
from stoker_agent.lines import write_line
from stoker_agent.pod import OwnPod, is_local
from stoker_agent.supervisor import Supervisor
from stoker_api.protocol import PORT_ENV, ExitCode

_LAST_ANSWER_SECONDS = 0.1


def main(entry_point: str = launch.ENTRY_POINT) -> None:
    pod = OwnPod.from_environment()
    job = pod.job()

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            write_line(2, f"{log_prefix(job, pod)} {record.levelname} {record.getMessage()}")

    log = logging.getLogger("stoker_agent")
    log.addHandler(Handler())
    log.setLevel(logging.INFO)
    log.propagate = False

    # A pod's shared memory is writable even if its root is not, and never waits for a disk.
    scratch = Path(tempfile.mkdtemp(dir=pod.folder if is_local() else "/dev/shm"))
    supervisor = Supervisor(pod, scratch, entry_point)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: _terminate(supervisor))
    if is_local():
        threading.Thread(target=_die_with_parent, args=[pod], daemon=True).start()
    endpoints.serve(supervisor, int(os.environ[PORT_ENV]), loopback_only=is_local())
    launch.enter_working_folder(job)
    launch.prepare(job, entry_point)

    code = supervisor.run()
    termination.leave(supervisor.report())
    time.sleep(_LAST_ANSWER_SECONDS)  # for the operator's waiting request
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(code)  # an orderly exit would wait for a process that will not die


def _terminate(supervisor: Supervisor) -> None:
    if not supervisor.has_launched:
        # There is nothing to save, and importing torch or starting the ranks may take a minute.
        os._exit(ExitCode.INTERRUPTED)
    supervisor.terminating = True


def _die_with_parent(pod: OwnPod) -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    system.kill_local_pod(pod.folder, os.getpid())
