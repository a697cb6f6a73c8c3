"""An agent process that stands in for a pod."""

import asyncio
import json
import signal
import socket
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from stoker_agent import system
from stoker_api import protocol
from stoker_api.jobs import Job
from stoker_api.protocol import Assignment, Dismissal, Report
from stoker_operator import identity
from stoker_operator.local.environment import agent_environment
from stoker_operator.observation import Pod, Problem, State
from stoker_operator.scrape import parse_report

AGENT_COMMAND = (sys.executable, "-P", "-m", "stoker_agent")
_LONGEST_LINE = 1 << 22


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class LocalPod:
    def __init__(self, job: Job, name: str, slot: int, folder: Path) -> None:
        self.slot = slot
        self.seen = Pod(
            name=name,
            uid=str(uuid.uuid4()),
            template=identity.template_digest(job),
            state=State.STARTING,
            node=f"local-{slot}",
            ip="127.0.0.1",
            port=free_port(),
        )
        self._job = job
        self._folder = folder
        self._process: asyncio.subprocess.Process | None = None
        folder.mkdir()

    def write(self, file: str, text: str) -> None:
        partial = self._folder / f"{file}.partial"
        partial.write_text(text)
        partial.replace(self._folder / file)

    def give(self, order: Assignment | Dismissal) -> None:
        self.write(protocol.ASSIGNMENT_FILE, json.dumps(asdict(order)))
        self.seen = replace(self.seen, order=order)

    async def start(self, command: tuple[str, ...]) -> None:
        own = {
            protocol.JOB_DIR_ENV: str(self._folder),
            protocol.POD_ENV: self.seen.name,
            protocol.NODE_ENV: self.seen.node,
            protocol.PORT_ENV: str(self.seen.port),
            protocol.TERMINATION_LOG_ENV: str(self._folder / "termination-log"),
            protocol.LOCAL_ENV: "1",
        }
        self._process = await asyncio.create_subprocess_exec(
            *command,
            env=agent_environment(self._job, self.slot) | own,
            stdin=asyncio.subprocess.PIPE,  # closes however we die, and the agent then follows
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,  # so that Ctrl-C reaches us alone
            limit=_LONGEST_LINE,
        )
        self.seen = replace(self.seen, state=State.RUNNING)

    async def run_to_end(self, log: Callable[[str], None]) -> Report | None:
        """Pass on the agent's output until it exits. Return its termination message."""
        assert self._process and self._process.stdout
        relay = asyncio.create_task(_relay(self._process.stdout, log))
        # Process.wait would also wait for whatever else holds the agent's pipes.
        while self._process.returncode is None:
            await asyncio.wait([relay], timeout=0.2)
            await asyncio.sleep(0.01)
        await asyncio.wait([relay], timeout=0.5)  # its helpers clean up, and then end
        self.kill()
        await asyncio.wait([relay], timeout=2)
        code = self._process.returncode
        self.record_exit(Problem("Crashed", f"the agent exited with code {code}") if code else None)
        with suppress(OSError, ValueError):
            return parse_report((self._folder / "termination-log").read_bytes())
        return None

    def record_exit(self, problem: Problem | None) -> None:
        self.seen = replace(self.seen, state=State.EXITED, problem=problem, exit_time=time.time())

    def terminate(self) -> None:
        grace = self._job.spec.termination_grace_period_seconds
        self.seen = replace(self.seen, deletion_deadline=time.time() + grace)
        if self._process and self._process.returncode is None:
            system.send(self._process.pid, signal.SIGTERM)

    def kill(self) -> None:
        if self._process and self.seen.state is not State.EXITED:
            system.kill_local_pod(self._folder, self._process.pid)


async def _relay(stream: asyncio.StreamReader, log: Callable[[str], None]) -> None:
    async for line in stream:
        log(line.decode(errors="replace").removesuffix("\n"))
