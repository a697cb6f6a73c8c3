"""The Kubernetes runtime: it observes through the cache, and acts through the API server."""

import asyncio
import json
import logging
import math
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass

from stoker_api.jobs import Job
from stoker_api.protocol import Assignment
from stoker_api.status import JobStatus
from stoker_operator import datasets
from stoker_operator.actions import Action, CreatePods, DeleteJob, DeletePod, HaltPod, Order
from stoker_operator.draft import status_of
from stoker_operator.kube import labels
from stoker_operator.kube.api import Api, ApiError, Object, collection, jobs_path
from stoker_operator.kube.cache import POD, Cache
from stoker_operator.kube.companions import companions
from stoker_operator.kube.events import Events
from stoker_operator.kube.lasting_output import lost_output
from stoker_operator.kube.obstacles import Obstacles
from stoker_operator.kube.pods import build_pod
from stoker_operator.kube.settings import Settings
from stoker_operator.metrics import Metrics
from stoker_operator.observation import Key, Observation, Pod, Problem, State, key_of
from stoker_operator.reconcile import Reconciler, Stale
from stoker_operator.scrape import Scraper

log = logging.getLogger(__name__)

_REFUSAL_SECONDS = 5
_CREATES_AT_ONCE = 32
_PROGRESS_WRITES_AT_ONCE = 8
_GONE_OR_CHANGED = (404, 409)
_TRY_AGAIN = (401, 409, 429, 502, 503, 504)


@dataclass(frozen=True)
class _Refusal:
    problem: Problem
    until: float


class KubeRuntime:
    def __init__(self, api: Api, settings: Settings, metrics: Metrics) -> None:
        self._api = api
        self._settings = settings
        self._reconciler = Reconciler(metrics)
        self._reconciler.runtime = self
        self._scraper = Scraper(self._wake, shortest_interval=2)
        self._obstacles = Obstacles(api)
        self._refusals: dict[Key, _Refusal] = {}
        self._events = Events(api)
        self._progress_writes = asyncio.Semaphore(_PROGRESS_WRITES_AT_ONCE)
        self._started = False
        self.cache = Cache(self._wake, self._scraper.take_last_words)

    def start(self) -> None:
        """Call once the cache is whole: before that, a pod not yet listed would seem lost."""
        self._started = True
        for key in self.cache.jobs:
            self._wake(key)

    async def close(self) -> None:
        await self._reconciler.close()
        await self._scraper.close()

    async def observe(self, key: Key) -> Observation | None:
        obstacles = await self._find_obstacles(key)
        # Nothing is awaited from here on, so the job and its pods are seen at one moment.
        if (job := self.cache.job(key)) is None:
            self._scraper.forget(key)
            self._refusals.pop(key, None)
            await self._complain(key)
            return None
        run, pods = status_of(job).run, [entry.pod for entry in self.cache.pods_of(key)]
        self.cache.vanished[key] &= set(run.pods)
        awaited = {
            name: self.cache.job(Key("EncodeJob", key.namespace, name))
            for name in datasets.awaited(job)
        }
        refusal = self._refusals.get(key)
        return Observation(
            job=job,
            pods=pods,
            sightings=self._scraper.follow(key, pods, (member.uid for member in run.members)),
            vanished=frozenset(self.cache.vanished[key]),
            encode_jobs={name: found for name, found in awaited.items() if found},
            is_awaited=self.cache.is_awaited(key),
            refusal=refusal.problem if refusal else None,
            obstacles=tuple(obstacles),
            lost_output=None if status_of(job).finished else lost_output(job, self._settings),
        )

    async def write_status(self, job: Job, status: JobStatus) -> None:
        version = (job.metadata.model_extra or {})["resourceVersion"]
        patch = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": "/status", "value": status.to_dict()},
        ]
        # Where the API server is slow, mere progress must not hold up new jobs and recoveries.
        can_wait = status.run.active and status.run.attempt == status_of(job).run.attempt
        try:
            async with self._progress_writes if can_wait else nullcontext():
                written = await self._api.request("PATCH", f"{_path(key_of(job))}/status", patch)
        except ApiError as error:
            raise Stale if error.code in _GONE_OR_CHANGED else error from None
        self.cache.put(job.kind, written)
        self._events.announce(job, status)

    async def apply(self, job: Job, status: JobStatus, action: Action) -> None:
        match action:
            case CreatePods(names):
                await self._create_pods(job, status, names)
            case Order(pod, order):
                annotations = {
                    labels.ORDER_ANNOTATION: json.dumps(asdict(order)),
                    labels.ORDER_TIME_ANNOTATION: f"{time.time():.1f}",
                }
                if isinstance(order, Assignment):
                    annotations[labels.JOB_ANNOTATION] = datasets.job_file(job, status.run)
                await self._patch_pod(job, pod, {"annotations": annotations})
            case HaltPod(pod):
                await self._patch_pod(job, pod, {}, {"activeDeadlineSeconds": 1})
            case DeletePod(pod, force):
                await self._delete_pod(job, pod, force)
            case DeleteJob():
                options = {"preconditions": {"uid": job.metadata.uid}}
                await self._unless_gone("DELETE", _path(key_of(job)), options)

    def _wake(self, key: Key) -> None:
        if self._started:
            self._reconciler.wake(key)

    async def _find_obstacles(self, key: Key) -> list[Problem]:
        job = self.cache.job(key)
        if job is None or status_of(job).finished:
            return []
        wanted = set(status_of(job).run.pods)
        pods = [entry for entry in self.cache.pods_of(key) if entry.pod.name in wanted]
        try:
            obstacles, again = await self._obstacles.find(job, pods)
        except OSError as error:  # only the message suffers
            log.debug("job=%s/%s %r", key.namespace, key.name, error)
            return []
        if again < math.inf:
            self._reconciler.wake(key, after=again)
        return obstacles

    async def _complain(self, key: Key) -> None:
        if (entry := self.cache.jobs.get(key)) and entry.complaint:
            status = {"phase": "Pending", "reason": "InvalidSpec", "message": entry.complaint}
            body = {"metadata": {"resourceVersion": str(entry.version)}, "status": status}
            if written := await self._unless_gone("PATCH", f"{_path(key)}/status", body):
                self.cache.put(key.kind, written)

    async def _create_pods(self, job: Job, status: JobStatus, names: tuple[str, ...]) -> None:
        key, refusal = key_of(job), self._refusals.get(key_of(job))
        if refusal and time.monotonic() < refusal.until:
            self._reconciler.wake(key, after=refusal.until - time.monotonic())
            return
        try:
            pod = build_pod(job, status.run, self._settings_for(key))
            for plural, companion in companions(job, pod, self._settings).items():
                await self._create_or_update(plural, companion)
            # After a refusal, one pod is enough to learn whether it still stands.
            names, size = names[:1] if refusal else names, _CREATES_AT_ONCE
            for batch in (names[start : start + size] for start in range(0, len(names), size)):
                creates = (self._create_pod(pod, name) for name in batch)
                for error in filter(None, await asyncio.gather(*creates, return_exceptions=True)):
                    raise error
        except ValueError as error:
            self._refuse(key, "InvalidSpec", f"Correct workers.podTemplate: {error}")
        except ApiError as error:
            if error.code in _TRY_AGAIN:
                raise
            reason = "QuotaExceeded" if "exceeded quota" in error.message else "PodRefused"
            self._refuse(key, reason, f"The API server refused: {error.message}")
        else:
            self._refusals.pop(key, None)

    def _refuse(self, key: Key, reason: str, message: str) -> None:
        self._refusals[key] = _Refusal(
            Problem(reason, message), time.monotonic() + _REFUSAL_SECONDS
        )
        self._wake(key)

    def _settings_for(self, key: Key) -> Settings:
        """After an upgrade, a replacement must still run what its peers run."""
        for entry in self.cache.pods_of(key) if key in self.cache.jobs else []:
            if entry.pod.state is State.RUNNING and entry.default_image:
                return self._settings.model_copy(update={"worker_image": entry.default_image})
        return self._settings

    async def _create_pod(self, pod: Object, name: str) -> None:
        path = collection("v1", "pods", pod["metadata"]["namespace"])
        body = pod | {"metadata": pod["metadata"] | {"name": name}}
        try:
            # Strict, or a mistyped field of the template would be dropped in silence.
            created = await self._api.request("POST", path, body, {"fieldValidation": "Strict"})
            self.cache.put(POD, created)
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise

    async def _create_or_update(self, plural: str, body: Object) -> None:
        metadata = body["metadata"]
        path = collection(body["apiVersion"], plural, metadata["namespace"])
        try:
            await self._api.request("POST", path, body)
        except ApiError as error:
            if error.code == 404:
                error.message = f"{body['apiVersion']} {body['kind']} is not installed"
            if error.reason != "AlreadyExists":
                raise
            await self._api.request("PATCH", f"{path}/{metadata['name']}", {"spec": body["spec"]})

    async def _patch_pod(
        self, job: Job, pod: Pod, metadata: Object, spec: Object | None = None
    ) -> None:
        patch = {"metadata": metadata | {"uid": pod.uid}, "spec": spec or {}}
        if patched := await self._unless_gone("PATCH", _pod_path(job, pod), patch):
            self.cache.put(POD, patched)

    async def _delete_pod(self, job: Job, pod: Pod, force: bool) -> None:
        options: Object = {"preconditions": {"uid": pod.uid}}
        if force:
            options["gracePeriodSeconds"] = 0
        deleted = await self._unless_gone("DELETE", _pod_path(job, pod), options)
        if deleted is None or deleted.get("kind") != POD:
            return
        self.cache.put(POD, deleted)
        # A pod on a dead node never ends, and Kueue would hold its place until it did.
        kueues, finalizers = f"{labels.KUEUE}/managed", deleted["metadata"].get("finalizers", [])
        if force and kueues in finalizers:
            await self._patch_pod(job, pod, {"finalizers": [f for f in finalizers if f != kueues]})

    async def _unless_gone(self, method: str, path: str, body: Object) -> Object | None:
        try:
            return await self._api.request(method, path, body)
        except ApiError as error:
            if error.code not in _GONE_OR_CHANGED:
                raise
            return None


def _path(key: Key) -> str:
    return f"{jobs_path(key.kind, key.namespace)}/{key.name}"


def _pod_path(job: Job, pod: Pod) -> str:
    return f"{collection('v1', 'pods', job.metadata.namespace)}/{pod.name}"
