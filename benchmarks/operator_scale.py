"""The operator under load, on a real API server that it starts for the purpose. Needs root.

burst: 50 jobs of 12 pods, from `kubectl apply` until all pods exist, beside Indexed Jobs.
fleet: 1,000 jobs of 4 simulated pods: memory, idle writes, a new job's wait, the status's age.
"""

import argparse
import asyncio
import json
import os
import re
import resource
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web
from kubernetes.aio import config
from kubernetes.aio.client import Configuration

from common import print_comparison
from stoker_api.base import API_VERSION
from stoker_operator.kube.api import Api, collection, jobs_path
from support.cluster.commands import run
from support.cluster.local import LocalCluster

AGENT_PORT = 9480
NEVER_SCHEDULED = {"schedulerName": "nobody"}
WRITES = re.compile(
    r'^apiserver_request_total\{.*resource="(?:pods|trainjobs|events)".*'
    r'verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*\} (\S+)$',
    re.MULTILINE,
)


def train_job(name, nodes):
    workers = {"nodes": nodes, "podTemplate": {"spec": NEVER_SCHEDULED}}
    spec = {"workers": workers, "custom": {"command": ["python", "train.py"]}}
    return {"apiVersion": API_VERSION, "kind": "TrainJob", "metadata": {"name": name}, "spec": spec}


def indexed_job(name, nodes):
    pod = {"containers": [{"name": "worker", "image": "worker"}], "restartPolicy": "Never"}
    spec = {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes}
    spec["template"] = {"spec": pod | NEVER_SCHEDULED}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


async def kubectl(*arguments, stdin=""):
    return await asyncio.to_thread(run, "kubectl", *arguments, stdin=stdin)


async def new_namespace():
    name = f"load-{secrets.token_hex(3)}"
    await kubectl("create", "namespace", name)
    await kubectl("-n", name, "wait", "--for=create", "serviceaccount/default")
    return name


async def apply(namespace, jobs):
    items = json.dumps({"apiVersion": "v1", "kind": "List", "items": jobs})
    await kubectl("-n", namespace, "apply", "--filename=-", stdin=items)


async def until(condition):
    async with asyncio.timeout(900):
        while not condition():
            await asyncio.sleep(0.02)


@asynccontextmanager
async def following(api, path, take):
    version = (await api.request("GET", path, query={"limit": 1}))["metadata"]["resourceVersion"]

    async def follow():
        nonlocal version
        while True:  # the server ends a watch that falls behind
            async for event in api.watch(path, version, 3600):
                version = event["object"]["metadata"]["resourceVersion"]
                take(event["object"])

    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(follow())
        yield
        task.cancel()


async def burst(api, options):
    seconds = {"stoker": [], "Indexed Jobs": []}
    for _ in range(options.rounds):
        for times, make in zip(seconds.values(), [train_job, indexed_job], strict=True):
            times.append(await time_until_pods_exist(api, make))
    print_comparison("50 jobs of 12 pods, from apply until all pods exist", seconds)


async def time_until_pods_exist(api, make):
    namespace, names = await new_namespace(), set()
    pods = collection("v1", "pods", namespace)
    async with following(api, pods, lambda pod: names.add(pod["metadata"]["name"])):
        start = time.perf_counter()
        await apply(namespace, [make(f"job-{number}", 12) for number in range(50)])
        await until(lambda: len(names) == 600)
        return time.perf_counter() - start


class Fleet:
    """Plays the kubelet and the agent of every pod. A job's progress is the time of day."""

    def __init__(self, api, path):
        self.api, self.path = api, path
        self.attempts, self.changes, self.done = {}, {}, {}
        self.frozen_at = None
        self.oldest = 0
        self.starts = asyncio.Queue()

    def take_pod(self, pod):
        name = pod["metadata"]["name"]
        if name not in self.attempts:
            self.attempts[name], self.changes[name] = 0, asyncio.Event()
            self.starts.put_nowait(name)
        if order := pod["metadata"]["annotations"].get("stoker.dev/assignment"):
            self.attempts[name] = json.loads(order)["attempt"]
            self.changes[name].set()

    def take_job(self, job):
        if done := job.get("status", {}).get("progress", {}).get("done"):
            name = job["metadata"]["name"]
            self.oldest = max(self.oldest, time.time() - self.done.get(name, done) / 10)
            self.done[name] = done

    async def start_pods(self):
        state = {"running": {"startedAt": "2026-01-01T00:00:00Z"}}
        container = {"name": "worker", "state": state, "ready": True, "restartCount": 0}
        container |= {"image": "worker", "imageID": ""}
        status = {"phase": "Running", "podIP": "127.0.0.1", "containerStatuses": [container]}
        while name := await self.starts.get():
            await self.api.request("PATCH", f"{self.path}/{name}/status", {"status": status})

    async def report(self, request):
        name, wait = request.query["pod"], int(request.query["wait"])
        if request.query["since"] == f"{self.attempts[name]}-running":
            self.changes[name].clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.changes[name].wait(), wait)
        report = {"pod": name, "attempt": self.attempts[name], "activity": "Training"}
        return web.json_response(report)

    async def metrics(self, _):
        return web.Response(
            text=f"stoker_progress_done {int(10 * (self.frozen_at or time.time()))}\n"
        )


async def fleet(api, options, operator):
    namespace = await new_namespace()
    pods, jobs = collection("v1", "pods", namespace), jobs_path("TrainJob", namespace)
    world = Fleet(api, pods)
    application = web.Application()
    application.add_routes([web.get("/report", world.report), web.get("/metrics", world.metrics)])
    server = web.AppRunner(application, access_log=None, handler_cancellation=True)
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", AGENT_PORT, backlog=4096).start()
    kubelets = [asyncio.create_task(world.start_pods()) for _ in range(8)]

    async with following(api, pods, world.take_pod), following(api, jobs, world.take_job):
        world.frozen_at = start = time.time()
        await apply(namespace, [train_job(f"job-{number}", 4) for number in range(options.jobs)])
        await until(lambda: len(world.done) == options.jobs)
        print(f"{options.jobs} jobs of 4 pods were all running after {time.time() - start:.0f} s")
        await asyncio.sleep(10)
        before = await count_writes()
        await asyncio.sleep(30)
        print(
            f"  writes in 30 s while nothing changes  {await count_writes() - before}", flush=True
        )

        world.frozen_at = None
        await until(lambda: min(world.done.values()) > 10 * start + 1)
        world.oldest, waits = 0, []
        for number in range(10):
            await asyncio.sleep(4)
            wanted, began = len(world.attempts) + 4, time.perf_counter()
            await api.request("POST", jobs, train_job(f"new-{number}", 4))
            await until(lambda wanted=wanted: len(world.attempts) == wanted)
            waits.append(time.perf_counter() - began)
    oldest = max(world.oldest, time.time() - min(world.done.values()) / 10)
    peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{operator.pid}/status").read_text())
    print(f"  oldest status while all progress      {oldest:.1f} s")
    typical = statistics.median(waits)
    print(f"  a new job's pods, meanwhile           {typical:.2f} s (at most {max(waits):.2f})")
    print(f"  the operator's peak memory            {int(peak[1]) / 1024:.0f} MiB")
    operator.kill()
    for kubelet in kubelets:
        kubelet.cancel()
    await asyncio.sleep(2)  # for the waiting requests to see their connections close
    await server.cleanup()


async def count_writes():
    return int(sum(map(float, WRITES.findall(await kubectl("get", "--raw=/metrics")))))


async def measure(options):
    resource.setrlimit(resource.RLIMIT_NOFILE, 2 * resource.getrlimit(resource.RLIMIT_NOFILE)[1:])
    for definition in (Path(__file__).parents[1] / "crds").glob("*.yaml"):
        await kubectl("apply", "--server-side", "--filename", definition)
    await kubectl("wait", "--for=condition=Established", "crd", "--all")
    configuration = Configuration()
    await config.load_kube_config(os.environ["KUBECONFIG"], client_configuration=configuration)
    api = Api(configuration)
    settings = {"STOKER_WORKER_IMAGE": "worker", "STOKER_LOG_LEVEL": "warning"}
    operator = subprocess.Popen(
        [sys.executable, "-m", "stoker_operator"], env=os.environ | settings
    )
    try:
        # One job first, so that the operator's own start is not timed.
        await apply("default", [train_job("first", 1)])
        await kubectl("wait", "--for=jsonpath={.status.phase}", "trjob/first", "--timeout=120s")
        await asyncio.sleep(5)
        await (burst(api, options) if options.part == "burst" else fleet(api, options, operator))
    finally:
        operator.kill()
        await api.close()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["burst", "fleet"])
    parser.add_argument("--rounds", type=int, default=2, help="for burst")
    parser.add_argument("--jobs", type=int, default=1000, help="for fleet")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        return asyncio.run(measure(options))
    cluster = LocalCluster(Path(tempfile.gettempdir(), f"stoker-{secrets.token_hex(4)}"))
    cluster.check_machine()
    variables = {"PATH": os.environ["PATH"], "KUBECONFIG": cluster.folder / "inside.kubeconfig"}
    own = {"HOME": cluster.folder, "PYTHONUNBUFFERED": "1"}
    try:
        cluster.start()
        # In the cluster's own network, where the simulated agents' port is ours alone.
        command = cluster.inside(sys.executable, *sys.argv, "--inside")
        return subprocess.run(command, env=variables | own).returncode
    finally:
        cluster.stop()


if __name__ == "__main__":
    sys.exit(main())
