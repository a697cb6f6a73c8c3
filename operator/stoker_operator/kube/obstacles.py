"""Looks up what keeps pods from starting when their own status does not say."""

import math
import re
import time

from stoker_api.jobs import Job
from stoker_operator import identity
from stoker_operator.kube.api import Api, ApiError, Object, collection
from stoker_operator.kube.cache import PodEntry
from stoker_operator.observation import Problem, State

_SLOW_START_SECONDS = 4
_RECHECK_SECONDS = 4
_CLAIM_SECONDS = 60
_BARE_CODE = re.compile(r"Error: \w+")  # the kubelet's sequel to the event that names the cause


class Obstacles:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._answers: dict[str, tuple[float, Object | None]] = {}

    async def find(self, job: Job, pods: list[PodEntry]) -> tuple[list[Problem], float]:
        """The obstacles, and in how many seconds to look again."""
        if not pods:
            return [], math.inf
        problems = await self._claims(job)
        again = _RECHECK_SECONDS if any(p.reason == "ClaimNotFound" for p in problems) else math.inf
        starting = [one for one in pods if one.pod.state is State.STARTING and not one.pod.problem]
        if starting:
            age = time.time() - starting[0].created
            again = _RECHECK_SECONDS
            if age >= _SLOW_START_SECONDS:
                problems += await self._warning(job, starting[0])
            else:
                again = _SLOW_START_SECONDS - age
        if (queue := identity.kueue_queue(job)) and not all(one.is_kueues for one in pods):
            message = f"Kueue does not manage these pods, so they run outside queue {queue}"
            problems.append(Problem("NotQueued", message))
        return problems, again

    async def _claims(self, job: Job) -> list[Problem]:
        problems, workers = [], job.spec.workers
        path = collection("v1", "persistentvolumeclaims", job.metadata.namespace)
        for name in dict.fromkeys(filter(None, (one.claim_name for one in workers.volumes))):
            claim = await self._ask(f"{path}/{name}", {}, _CLAIM_SECONDS)
            if claim is None:
                message = f"There is no PersistentVolumeClaim {name}. Create it in this namespace"
                problems.append(Problem("ClaimNotFound", message))
            elif workers.nodes > 1 and _is_for_one_node(modes := claim["spec"]["accessModes"]):
                message = (
                    f"Claim {name} is {modes[0]}, so only one node can mount it, but the job has "
                    f"{workers.nodes}. Name a ReadWriteMany claim in workers.volumes, or set "
                    "workers.nodes to 1"
                )
                problems.append(Problem("SingleNodeClaim", message))
        return problems

    async def _warning(self, job: Job, entry: PodEntry) -> list[Problem]:
        """A volume that cannot be mounted shows only in the pod's events, and a bad image may show
        there for some seconds before it does in the pod's status."""
        path = collection("v1", "events", job.metadata.namespace)
        query = {"fieldSelector": f"involvedObject.uid={entry.uid},type=Warning"}
        events = (await self._ask(path, query, _RECHECK_SECONDS - 1) or {})["items"]
        return [
            Problem(event["reason"], f"Pod {entry.pod.name}: {event.get('message', '')}")
            for event in events
            if event.get("reason") != "FailedScheduling"
            and not _BARE_CODE.fullmatch(event.get("message", ""))
        ][-1:]

    async def _ask(self, path: str, query: Object, seconds: float) -> Object | None:
        key, now = f"{path}{query}", time.monotonic()
        if key in self._answers and now < self._answers[key][0]:
            return self._answers[key][1]
        try:
            answer = await self._api.request("GET", path, query=query, timeout=5)
        except ApiError as error:
            if error.code != 404:
                raise
            answer, seconds = None, _RECHECK_SECONDS - 1
        self._answers = {k: v for k, v in self._answers.items() if now < v[0]}
        self._answers[key] = now + seconds, answer
        return answer


def _is_for_one_node(modes: list[str]) -> bool:
    return not any(mode.endswith("Many") for mode in modes)
