"""The local runtime: the same loop and the same `decide` as on a cluster."""

import asyncio
import itertools
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from stoker_api.jobs import Job
from stoker_api.protocol import JOB_FILE, Assignment
from stoker_api.status import JobStatus
from stoker_operator import datasets
from stoker_operator.actions import Action, CreatePods, DeletePod, Order
from stoker_operator.draft import status_of, timestamp
from stoker_operator.local.pod import AGENT_COMMAND, LocalPod, free_port
from stoker_operator.metrics import Metrics
from stoker_operator.observation import Key, Observation, Problem, State, key_of
from stoker_operator.reconcile import Reconciler, Stale
from stoker_operator.scrape import Scraper


class LocalRuntime:
    """Runs jobs one after another, since they would all want the same cores and GPUs."""

    def __init__(
        self,
        jobs: list[Job],
        on_status: Callable[[Job], None],
        on_log: Callable[[str], None],
        agent_command: tuple[str, ...] = AGENT_COMMAND,
    ) -> None:
        self.jobs = {key_of(job): job for job in map(_as_created, jobs)}
        self.interrupted = False
        self._on_status = on_status
        self._on_log = on_log
        self._agent_command = agent_command
        self._pods: dict[str, LocalPod] = {}  # the present job's
        self._tasks: set[asyncio.Task[None]] = set()
        self._ports: dict[int, int] = {}  # by attempt
        self._present: Key | None = None
        self._over = asyncio.Event()
        self._reconciler = Reconciler(Metrics())
        self._reconciler.runtime = self

    async def run(self) -> list[Job]:
        """The jobs as they ended, in the order given."""
        self._scraper = Scraper(self._reconciler.wake, shortest_interval=1)
        with tempfile.TemporaryDirectory(prefix="stoker-", ignore_cleanup_errors=True) as folder:
            self._folder = Path(folder)
            try:
                for key in self._in_running_order():
                    self._present, self._pods, self._ports = key, {}, {}
                    self._over.clear()
                    self._reconciler.wake(key)
                    await self._over.wait()
                    self._scraper.forget(key)
            finally:
                await self._reconciler.close()
                self.kill()
                await asyncio.gather(*self._tasks, return_exceptions=True)
                await self._scraper.close()
        return list(self.jobs.values())

    def interrupt(self) -> None:
        """Suspend every job, so that it saves. A second call does not wait for that."""
        if self.interrupted:
            self.kill()
        self.interrupted = True
        for key, job in self.jobs.items():
            if not status_of(job).finished:
                spec = job.spec.model_copy(update={"suspend": True})
                self.jobs[key] = job.model_copy(update={"spec": spec})
                self._reconciler.wake(key)

    def kill(self) -> None:
        for pod in self._pods.values():
            pod.kill()

    async def observe(self, key: Key) -> Observation | None:
        if key != self._present:
            return None
        job, pods = self.jobs[key], [pod.seen for pod in self._pods.values()]
        status = status_of(job)
        settled = status.finished or status.phase == "Suspended"
        if settled and all(pod.state is State.EXITED for pod in pods):
            self._over.set()
            return None
        return Observation(
            job=job,
            pods=pods,
            sightings=self._scraper.follow(key, pods, (one.uid for one in status.run.members)),
            encode_jobs={k.name: v for k, v in self.jobs.items() if k.kind == "EncodeJob"},
            is_local=True,
        )

    async def write_status(self, job: Job, status: JobStatus) -> None:
        if self.jobs[key_of(job)] is not job:
            raise Stale
        self.jobs[key_of(job)] = job.model_copy(update={"status": status})
        self._on_status(self.jobs[key_of(job)])

    async def apply(self, job: Job, status: JobStatus, action: Action) -> None:
        match action:
            case CreatePods(names):
                for name in names:
                    await self._create(job, status, name)
            case Order(pod, Assignment() as order):
                # A cluster's pods each have their own ports. Here any may be taken.
                port = self._ports.setdefault(order.attempt, free_port())
                self._pods[pod.name].give(replace(order, leader_port=port))
            case Order(pod, order):
                self._pods[pod.name].give(order)
            case DeletePod(pod, force):
                self._pods[pod.name].terminate()
                if force or pod.state is State.EXITED:
                    self._pods.pop(pod.name).kill()
        self._reconciler.wake(key_of(job))

    async def _create(self, job: Job, status: JobStatus, name: str) -> None:
        taken = {pod.slot for pod in self._pods.values() if pod.seen.name in status.run.pods}
        slot = next(slot for slot in itertools.count() if slot not in taken)
        pod = LocalPod(job, name, slot, self._folder / uuid.uuid4().hex)
        pod.write(JOB_FILE, datasets.job_file(job, status.run))
        try:
            await pod.start(self._agent_command)
        except (OSError, ValueError) as error:
            pod.record_exit(Problem("Crashed", f"the agent cannot start: {error}"))
        else:
            self._tasks.add(asyncio.create_task(self._watch(key_of(job), pod)))
        self._pods[name] = pod

    async def _watch(self, key: Key, pod: LocalPod) -> None:
        if report := await pod.run_to_end(self._on_log):
            self._scraper.take_last_words(key, pod.seen.uid, report)
        self._reconciler.wake(key)

    def _in_running_order(self) -> list[Key]:
        """As given, but each EncodeJob before the jobs that train on its output."""
        order: list[Key] = []
        for key, job in self.jobs.items():
            names = datasets.awaited(job)
            order += [one for one in self.jobs if one.kind == "EncodeJob" and one.name in names]
            order.append(key)
        return list(dict.fromkeys(order))


def _as_created(job: Job) -> Job:
    """A new job, even from a manifest that was saved with its uid and its status."""
    new = {"uid": str(uuid.uuid4()), "creationTimestamp": timestamp(time.time())}
    labels = {k: v for k, v in (job.metadata.labels or {}).items() if "/queue-name" not in k}
    return job.model_copy(
        update={
            "metadata": job.metadata.model_copy(update=new | {"labels": labels or None}),
            "spec": job.spec.model_copy(update={"suspend": False}),
            "status": None,
        }
    )
