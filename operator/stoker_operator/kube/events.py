"""An Event and a log line for each turn in a job's life."""

import asyncio
import logging
import time
from contextlib import suppress

from stoker_api.base import API_VERSION
from stoker_api.jobs import Job
from stoker_api.status import JobStatus
from stoker_operator.draft import status_of, timestamp
from stoker_operator.kube.api import Api, collection

log = logging.getLogger(__name__)

_GOOD_NEWS = {"Working", "Completed", "Suspended", "Queued", "WaitingForEncodeJob"}
_NO_NEWS = {"Starting", "Restarting", "Suspending", "BackOff", "ImagePullBackOff"}


class Events:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._turns = asyncio.Semaphore(2)  # a flood of Events must not delay pods
        self._posts: set[asyncio.Task[None]] = set()

    def announce(self, job: Job, new: JobStatus) -> None:
        old = status_of(job)
        if new.restarts > old.restarts and new.last_fault:
            kind, reason, message = "Warning", new.last_fault.reason, new.last_fault.message
        elif new.reason and new.reason != old.reason and new.reason not in _NO_NEWS:
            kind = "Normal" if new.reason in _GOOD_NEWS else "Warning"
            reason, message = new.reason, new.message or ""
        else:
            return
        line = " ".join(message.split())
        log.info("job=%s/%s %s: %s", job.metadata.namespace, job.metadata.name, reason, line)
        task = asyncio.create_task(self._post(job, kind, reason, line))
        self._posts.add(task)
        task.add_done_callback(self._posts.discard)

    async def _post(self, job: Job, kind: str, reason: str, message: str) -> None:
        about = job.metadata.model_dump(include={"name", "namespace", "uid"})
        event = {
            "metadata": {"generateName": f"{job.metadata.name}-"},
            "involvedObject": about | {"apiVersion": API_VERSION, "kind": job.kind},
            "type": kind,
            "reason": reason,
            "message": message[:1000],
            "source": {"component": "stoker"},
            "count": 1,
            **dict.fromkeys(["firstTimestamp", "lastTimestamp"], timestamp(time.time())),
        }
        path = collection("v1", "events", job.metadata.namespace)
        with suppress(OSError):  # the status says the same
            async with self._turns:
                await self._api.request("POST", path, event)
