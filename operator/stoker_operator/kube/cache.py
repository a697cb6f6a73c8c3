"""Our view of the cluster's jobs and pods, from watches, listings and our own writes.

It only moves forward: of two versions of an object the newer stays, and the deleted stay deleted.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import ValidationError

from stoker_api.base import API_VERSION, DATASETS_ANNOTATION
from stoker_api.jobs import KINDS, Job
from stoker_api.protocol import Report
from stoker_operator import datasets
from stoker_operator.draft import status_of, unix_time
from stoker_operator.kube import labels, pod_status
from stoker_operator.kube.api import Object
from stoker_operator.observation import Key, Pod

POD = "Pod"
_TOMBSTONES = 20_000


@dataclass(slots=True)
class JobEntry:
    uid: str
    version: int
    job: Job | None  # None if it is malformed, or on its way out
    complaint: str | None = None  # what its status should say, and does not yet


@dataclass(slots=True)
class PodEntry:
    uid: str
    version: int
    owner: Key
    owner_uid: str
    pod: Pod
    created: float
    default_image: str | None
    finalizers: list[str]
    is_kueues: bool


class Cache:
    def __init__(
        self, changed: Callable[[Key], None], last_words: Callable[[Key, str, Report], None]
    ) -> None:
        self.jobs: dict[Key, JobEntry] = {}
        self.vanished: defaultdict[Key, set[str]] = defaultdict(set)
        self._pods: dict[Key, PodEntry] = {}
        self._owned: defaultdict[Key, set[Key]] = defaultdict(set)
        self._waiting: dict[Key, list[str]] = {}
        self._tombstones: OrderedDict[str, None] = OrderedDict()
        self._changed = changed
        self._last_words = last_words

    def job(self, key: Key) -> Job | None:
        entry = self.jobs.get(key)
        return entry.job if entry else None

    def pods_of(self, key: Key) -> list[PodEntry]:
        entries = (self._pods[pod] for pod in self._owned.get(key, ()))
        own = [entry for entry in entries if entry.owner_uid == self.jobs[key].uid]
        return sorted(own, key=lambda entry: entry.pod.serial)

    def is_awaited(self, key: Key) -> bool:
        jobs = filter(None, map(self.job, self._waiters(key)))
        return any(key.name in datasets.missing(job, status_of(job).run) for job in jobs)

    def put(self, kind: str, body: Object) -> bool:
        """Whether it was news."""
        metadata = body["metadata"]
        key, version = _key(kind, body), int(metadata["resourceVersion"])
        old = self._pods.get(key) if kind == POD else self.jobs.get(key)
        if metadata["uid"] in self._tombstones or (old and old.version >= version):
            return False
        if old and old.uid != metadata["uid"]:
            self._remove(key, old.uid)
        return (
            self._put_pod(key, version, body) if kind == POD else self._put_job(key, version, body)
        )

    def delete(self, kind: str, body: Object) -> None:
        self.put(kind, body)  # a pod's last state holds its termination message
        self._remove(_key(kind, body), body["metadata"]["uid"])

    def drop_ghosts(self, kind: str, namespace: str | None, uids: set[str], version: int) -> bool:
        """Forget what a listing at `version` lacked. A watch that was renewed misses deletions."""
        entries = self._pods.items() if kind == POD else self.jobs.items()
        ghosts = [
            (key, entry.uid)
            for key, entry in entries
            if key.kind == kind and namespace in (None, key.namespace)
            if entry.uid not in uids and entry.version <= version
        ]
        for key, uid in ghosts:
            self._remove(key, uid)
        return bool(ghosts)

    def _put_job(self, key: Key, version: int, body: Object) -> bool:
        metadata = {
            name: value
            for name, value in body["metadata"].items()
            if name not in ("managedFields", "annotations")  # large, and mostly of no use to us
        }
        if inherited := (body["metadata"].get("annotations") or {}).get(DATASETS_ANNOTATION):
            metadata["annotations"] = {DATASETS_ANNOTATION: inherited}
        entry = self.jobs[key] = JobEntry(metadata["uid"], version, None)
        try:
            if "deletionTimestamp" not in metadata:
                entry.job = KINDS[key.kind].model_validate(body | {"metadata": metadata})
        except ValidationError as error:
            entry.complaint = _complaint(error, body.get("status", {}))
        self._stop_waiting(key)
        if entry.job and (names := datasets.awaited(entry.job)):
            self._waiting[key] = names
        self._job_changed(key)
        return True

    def _put_pod(self, key: Key, version: int, body: Object) -> bool:
        metadata = body["metadata"]
        owner = next(filter(_is_job, metadata.get("ownerReferences", [])), None)
        if owner is None or not key.name.rpartition("-")[2].isdecimal():
            self._forget_pod(key)
            return False
        entry = PodEntry(
            uid=metadata["uid"],
            version=version,
            owner=Key(owner["kind"], key.namespace, owner["name"]),
            owner_uid=owner["uid"],
            pod=pod_status.summarise(body),
            created=unix_time(metadata["creationTimestamp"]),
            default_image=metadata.get("annotations", {}).get(labels.DEFAULT_IMAGE_ANNOTATION),
            finalizers=metadata.get("finalizers", []),
            is_kueues=f"{labels.KUEUE}/managed" in metadata.get("labels", {}),
        )
        if (old := self._pods.get(key)) and old.owner != entry.owner:
            self._forget_pod(key)
        self._pods[key] = entry
        self._owned[entry.owner].add(key)
        if report := pod_status.last_words(body):
            self._last_words(entry.owner, entry.uid, report)
        if old is None or old.pod != entry.pod or report:
            self._changed(entry.owner)
        return True

    def _remove(self, key: Key, uid: str) -> None:
        self._tombstones[uid] = None
        if len(self._tombstones) > _TOMBSTONES:
            self._tombstones.popitem(last=False)
        if key in self._pods and self._pods[key].uid == uid:
            self._forget_pod(key)
        elif key in self.jobs and self.jobs[key].uid == uid:
            del self.jobs[key]
            self._stop_waiting(key)
            self.vanished.pop(key, None)
            self._job_changed(key)

    def _forget_pod(self, key: Key) -> None:
        if (entry := self._pods.pop(key, None)) is None:
            return
        self._owned[entry.owner].discard(key)
        if not self._owned[entry.owner]:
            del self._owned[entry.owner]
        if entry.owner in self.jobs:
            self.vanished[entry.owner].add(key.name)
            self._changed(entry.owner)

    def _job_changed(self, key: Key) -> None:
        self._changed(key)
        for waiter in self._waiters(key):
            self._changed(waiter)

    def _waiters(self, key: Key) -> list[Key]:
        waiting = self._waiting.items() if key.kind == "EncodeJob" else ()
        return [
            one for one, names in waiting if one.namespace == key.namespace and key.name in names
        ]

    def _stop_waiting(self, key: Key) -> None:
        for name in self._waiting.pop(key, []):
            self._changed(Key("EncodeJob", key.namespace, name))  # it may now expire


def _key(kind: str, body: Object) -> Key:
    return Key(kind, body["metadata"]["namespace"], body["metadata"]["name"])


def _is_job(owner: Object) -> bool:
    return bool(owner.get("controller")) and owner["apiVersion"] == API_VERSION


def _complaint(error: ValidationError, status: Object) -> str | None:
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    message = f"This operator cannot read the job: {place}: {problem['msg']}"
    is_finished = status.get("phase") in ("Succeeded", "Failed")
    return None if is_finished or status.get("message") == message else message
