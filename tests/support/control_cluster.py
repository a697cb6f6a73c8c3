"""The Kubernetes runtime and `stoker rerun` over an API server in memory. No pod ever starts."""

import asyncio
import copy
import itertools
import json
import time
from unittest import mock

from typer.testing import CliRunner

from stoker_api import manifests
from stoker_api.base import API_VERSION
from stoker_api.jobs import KINDS
from stoker_cli.main import app
from stoker_operator.decide import decide
from stoker_operator.draft import timestamp
from stoker_operator.kube.api import ApiError
from stoker_operator.kube.runtime import KubeRuntime
from stoker_operator.kube.settings import Settings
from stoker_operator.metrics import Metrics
from support.control_world import TASKS

VOLUME = {"claimName": "data", "mountPath": "/data"}


def manifest(task="seq2seq", name="job", labels=None, **spec):
    kind, base = TASKS[task]
    return {
        "apiVersion": API_VERSION,
        "kind": kind,
        "metadata": {"name": name, "namespace": "team", "labels": labels or {}},
        "spec": copy.deepcopy(base | {"workers": {"volumes": [VOLUME]}} | spec),
    }


def trains_on(encode_job, **spec):
    diffusion = {"model": "m", "datasets": [{"encodeJob": encode_job}]}
    job = manifest(diffusion=diffusion, **spec)
    del job["spec"]["seq2seq"]
    return job


class Cluster:
    """Jobs are known by name alone. Each `settle` is the work of a newly started operator."""

    def __init__(self, *jobs, defaults=None):
        self.jobs, self.pods = {}, {}
        self.claims = {"data": "ReadWriteMany"}
        self.settings = Settings(
            worker_image="worker:1", worker_defaults=json.dumps(defaults or {})
        )
        self._versions = itertools.count(1)
        for job in jobs:
            self.jobs[job["metadata"]["name"]] = self._created(job)

    def status(self, name="job"):
        asyncio.run(self._settle())
        return self.jobs[name]["status"]

    def apply(self, job):
        self.jobs[job["metadata"]["name"]] = self._created(job)

    def edit(self, name="job", **spec):
        self.jobs[name] = self._stamped(_patched(self.jobs[name], {"spec": spec}))

    def end(self, name, phase):
        ending = {"phase": phase, "message": "It ended", "completionTime": timestamp(time.time())}
        self.jobs[name] = self._stamped(_patched(self.jobs[name], {"status": ending}))

    def delete(self, name):
        del self.jobs[name]
        self.pods = {key: pod for key, pod in self.pods.items() if not key.startswith(f"{name}-")}

    def pods_of(self, name="job"):
        asyncio.run(self._settle())
        return [pod for key, pod in self.pods.items() if key.startswith(f"{name}-")]

    def stoker(self, *arguments):
        def on_cluster(work, namespace, *_):
            asyncio.run(work(self, namespace))

        with mock.patch("stoker_cli.rerun.on_cluster", on_cluster):
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output

    async def request(self, method, path, body=None, query=None, timeout=None):
        plural, _, rest = path.partition("/namespaces/team/")[2].partition("/")
        name = rest.removesuffix("/status")
        store = self.pods if plural == "pods" else self.jobs
        if plural == "persistentvolumeclaims":
            if name not in self.claims:
                raise ApiError(404, b"")
            return {"spec": {"accessModes": [self.claims[name]]}}
        if method == "GET":
            job = store.get(query["fieldSelector"].partition("=")[2])
            return {"items": [copy.deepcopy(job)] if job and _plural(job) == plural else []}
        if method == "DELETE":
            self.pods.pop(name) if plural == "pods" else self.delete(name)
            return {}
        if method == "PATCH":
            store[name] = self._stamped(store[name] | {"status": body[-1]["value"]})
            return store[name]
        name, created = body["metadata"]["name"], self._created(body)
        if name in store:
            raise ApiError(409, b'{"reason": "AlreadyExists", "message": ""}')
        store[name] = created
        return created

    def _created(self, body):
        if body["kind"] in KINDS:
            body = manifests.parse(body).to_dict()
        new = {"uid": f"uid-{next(self._versions)}", "creationTimestamp": timestamp(time.time())}
        return self._stamped(body | {"metadata": body["metadata"] | new})

    def _stamped(self, body):
        version = {"resourceVersion": str(next(self._versions))}
        return body | {"metadata": body["metadata"] | version}

    async def _settle(self):
        runtime = KubeRuntime(self, self.settings, Metrics())
        with mock.patch("stoker_operator.kube.events.Events.announce"):
            for _ in range(4):
                self._fill(runtime.cache)
                for key in list(runtime.cache.jobs):
                    seen = await runtime.observe(key)
                    decision = decide(seen, time.time())
                    await runtime.write_status(seen.job, decision.status)
                    for action in decision.actions:
                        await runtime.apply(seen.job, decision.status, action)
                    if key.name not in self.jobs:
                        self._fill(runtime.cache)
        await runtime.close()

    def _fill(self, cache):
        bodies = [*self.jobs.values(), *self.pods.values()]
        for body in bodies:
            cache.put(body["kind"], body)
        uids = {body["metadata"]["uid"] for body in bodies}
        for kind in [*KINDS, "Pod"]:
            cache.drop_ghosts(kind, None, uids, next(self._versions))


def _patched(old, patch):
    if not isinstance(patch, dict) or not isinstance(old, dict):
        return patch
    new = old | {key: _patched(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in new.items() if value is not None}


def _plural(job):
    return KINDS[job["kind"]].plural
