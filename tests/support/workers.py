"""Runs a job's ranks as the agent would, from a forkserver that has the libraries imported."""

import itertools
import json
import multiprocessing
import os
import signal
import tempfile
import uuid
from pathlib import Path

from stoker_api import manifests
from stoker_api.base import API_VERSION
from stoker_api.protocol import ATTEMPT_ENV, JOB_DIR_ENV, JOB_FILE, REPORT_DIR_ENV, ExitCode
from stoker_operator.local.pod import free_port
from support.checks import wait_for

_FAILURES = {ExitCode.CRASHED, ExitCode.BAD_INPUT}
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["support.preload"])


class Workers:
    """One attempt of a job. As a context manager, it kills what is left at the end.

    `setup(rank)` runs in each process before the worker, to inject faults or shorten delays. It
    must be picklable: a function of a `support` module, or a `functools.partial` of one.
    """

    def __init__(self, kind, spec, cwd, *, ranks=1, uid=None, attempt=1, setup=None, env=None):
        self.uid = uid or str(uuid.uuid4())
        self._scratch = tempfile.TemporaryDirectory(prefix="stoker-workers-")
        self.folder = Path(self._scratch.name)
        metadata = {"name": "test", "uid": self.uid}
        job = {"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}
        (self.folder / JOB_FILE).write_text(json.dumps(manifests.parse(job).to_dict()))
        variables = {
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            JOB_DIR_ENV: str(self.folder),
            REPORT_DIR_ENV: str(self.folder),
            ATTEMPT_ENV: str(attempt),
            **(env or {}),
        }
        self.processes = [
            _context.Process(target=_run_rank, args=(rank, variables, str(cwd), setup))
            for rank in range(ranks)
        ]
        # The forkserver starts with the first process, and does not inherit sys.path.
        os.environ["PYTHONPATH"] = _with_tests_folder(os.environ.get("PYTHONPATH", ""))
        for process in self.processes:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def codes(self):
        return [process.exitcode for process in self.processes]

    def wait(self, timeout=600):
        """Every rank's exit code. As under the agent, a failed rank takes the others with it."""
        wait_for(lambda: None not in self.codes or _FAILURES & set(self.codes), timeout)
        self.kill()
        return self.codes

    def signal(self, number, rank=None):
        for process in self.processes if rank is None else [self.processes[rank]]:
            if process.is_alive():
                os.kill(process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        for process in self.processes:
            process.join()

    def report(self, rank=0):
        """The rank's latest `Reporter.state`."""
        path = self.folder / f"{rank}.json"
        return json.loads(path.read_text()) if path.exists() else {}

    @property
    def failure(self):
        """The first failure that any rank reported: its reason and message."""
        failures = (self.report(rank).get("failure") for rank in range(len(self.processes)))
        return min(filter(None, failures), key=lambda failure: failure["time"], default=None)

    @property
    def log(self):
        logs = sorted(self.folder.glob("*.log"))
        return "".join(itertools.chain(*((f"--- {p.name}\n", p.read_text()) for p in logs)))


def run_job(kind, spec, cwd, *, check=True, **options):
    """Run one attempt to its end. With `check`, it must succeed."""
    with Workers(kind, spec, cwd, **options) as workers:
        codes = workers.wait()
    assert not check or not any(codes), f"exit codes {codes}\n{workers.log}"
    return workers


def _with_tests_folder(search_path):
    tests = str(Path(__file__).parents[1])
    return os.pathsep.join(dict.fromkeys([tests, *filter(None, search_path.split(os.pathsep))]))


def _run_rank(rank, variables, cwd, setup):
    from stoker_worker.main import main

    os.environ.clear()
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    os.chdir(cwd)
    log = os.open(Path(variables[JOB_DIR_ENV], f"{rank}.log"), os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if setup:
        setup(rank)
    main()
