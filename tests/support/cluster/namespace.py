"""A namespace with a shared volume, and the jobs in it."""

import json
import secrets
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

from kubernetes import client
from prometheus_client.parser import text_string_to_metric_families
from urllib3.exceptions import HTTPError

from stoker_api.base import API_VERSION, GROUP, VERSION
from stoker_api.jobs import KINDS
from support.checks import wait_for
from support.cluster.commands import CommandError, run

CLAIM = "datasets"
MOUNT_PATH = "/data"
# Pod specs under `podTemplate` that put a job's pods on different nodes.
SPREAD = {
    "topologySpreadConstraints": [
        {
            "topologyKey": "kubernetes.io/hostname",
            "maxSkew": 1,
            "whenUnsatisfiable": "DoNotSchedule",
            "nodeTaintsPolicy": "Honor",
            "labelSelector": {},
            "matchLabelKeys": ["stoker.dev/job-uid"],
        }
    ]
}


def manifest(kind, name, workers=None, **spec):
    """A job with the namespace's volume, whose pods spread over the nodes and use a thread each."""
    defaults = {
        "volumes": [{"claimName": CLAIM, "mountPath": MOUNT_PATH}],
        "env": [{"name": "OMP_NUM_THREADS", "value": "1"}],
        "podTemplate": {"spec": SPREAD},
    }
    return {
        "apiVersion": API_VERSION,
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"workers": defaults | (workers or {}), **spec},
    }


@contextmanager
def new_namespace(cluster, prefix="e2e", level="restricted"):
    """A namespace that enforces this Pod Security level. Its claim shows the folder `data`."""
    namespace = Namespace(cluster, f"{prefix}-{secrets.token_hex(3)}")
    name = namespace.name
    namespace.data.mkdir()
    namespace.data.chmod(0o777)
    size = {"storage": "10Gi"}
    access = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    host_path = {"path": str(namespace.data), "type": "Directory"}
    claim = {"volumeName": name, "resources": {"requests": size}}
    try:
        namespace.create(
            core("Namespace", name, labels={"pod-security.kubernetes.io/enforce": level}),
            core("PersistentVolume", name, spec=access | {"capacity": size, "hostPath": host_path}),
            core("PersistentVolumeClaim", CLAIM, spec=access | claim),
        )
        yield namespace
    finally:
        # A release has cluster-wide parts, which would outlive its namespace.
        cluster.helm("uninstall", "stoker", f"--namespace={name}", "--ignore-not-found")
        cluster.kubectl("delete", "namespace,pv", name, "--wait=false", "--ignore-not-found")
        shutil.rmtree(namespace.data, ignore_errors=True)


def core(kind, name, labels=None, **fields):
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}


class Namespace:
    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name
        self.data = cluster.shared / name

    def kubectl(self, *arguments, stdin=""):
        return self.cluster.kubectl(f"--namespace={self.name}", *arguments, stdin=stdin)

    def create(self, *objects):
        """`kubectl apply`s objects of any kind."""
        self.kubectl("apply", "--filename=-", stdin="\n".join(map(json.dumps, objects)))

    def apply(self, *jobs):
        """`kubectl apply`s job manifests at once. Returns a `Job`, or a list for several."""
        self.create(*jobs)
        handles = [Job(self, job["kind"], job["metadata"]["name"]) for job in jobs]
        return handles[0] if len(handles) == 1 else handles

    def put(self, source, name):
        """Copies a file or folder onto the volume for any user, unless it is already there."""
        target = self.data / name
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if Path(source).is_dir() else shutil.copy)(source, target)
            run("chmod", "-R", "a+rwX", self.data / Path(name).parts[0])
        return name

    def pods(self, selector=""):
        reply = client.CoreV1Api(self.cluster.api).list_namespaced_pod(
            self.name, label_selector=selector, _preload_content=False, _request_timeout=30
        )
        return json.loads(reply.data)["items"]

    def metrics(self, pod):
        """What a pod serves at /metrics, through the API server. Empty if it does not answer."""
        ports = [port for each in pod["spec"]["containers"] for port in each.get("ports", [])]
        port = next(port["containerPort"] for port in ports if port["name"] == "metrics")
        target = (f"{pod['metadata']['name']}:{port}", self.name, "metrics")
        try:
            reply = client.CoreV1Api(self.cluster.api).connect_get_namespaced_pod_proxy_with_path(
                *target, _preload_content=False, _request_timeout=3
            )
            return reply.data.decode()
        except (client.ApiException, HTTPError):
            return ""

    def operator_pods(self):
        return self.pods("app.kubernetes.io/component=operator")

    def delete_jobs(self):
        """Deletes every job, and their pods without waiting for them to save."""
        workers = "app.kubernetes.io/managed-by=stoker"
        self.kubectl("delete", "stoker", "--all")
        self.kubectl("delete", "pods", "--selector", workers, "--grace-period=1", "--wait=false")

    def describe(self):
        """What a person would look at after a failure."""
        commands = [
            ("get", "stoker,pods", "--output=wide"),
            ("get", "events", "--sort-by=.lastTimestamp"),
            ("logs", "--selector=app.kubernetes.io/component", "--prefix", "--tail=60"),
        ]
        parts = []
        for command in commands:
            try:
                parts.append(self.kubectl(*command)[-24_000:])
            except CommandError as error:
                parts.append(str(error))
        return "\n".join(parts)


class Job:
    def __init__(self, namespace, kind, name):
        self.namespace = namespace
        self.kind = kind
        self.name = name
        self.reference = f"{KINDS[kind].short_name}/{name}"

    def get(self):
        return client.CustomObjectsApi(self.namespace.cluster.api).get_namespaced_custom_object(
            *(GROUP, VERSION, self.namespace.name, KINDS[self.kind].plural, self.name),
            _request_timeout=30,
        )

    def status(self):
        return self.get().get("status", {})

    def pods(self):
        return self.namespace.pods(
            f"stoker.dev/job-name={self.name},stoker.dev/job-kind={self.kind}"
        )

    def ranked_pods(self):
        """The running pods of the newest attempt, by node rank."""
        running = [
            (assignment(pod), pod)
            for pod in self.pods()
            if pod["status"].get("phase") == "Running"
            and assignment(pod)
            and "deletionTimestamp" not in pod["metadata"]
        ]
        newest = max((assigned["attempt"] for assigned, _ in running), default=None)
        running.sort(key=lambda pair: pair[0]["node_rank"])
        return [pod for assigned, pod in running if assigned["attempt"] == newest]

    def live(self, pod, metric):
        """The sum of a metric's series on a pod, now. The status follows some seconds later."""
        families = text_string_to_metric_families(self.namespace.metrics(pod))
        return sum(s.value for family in families for s in family.samples if s.name == metric)

    def wait_until_working(self, after_attempt=0, timeout=300):
        """A later attempt's pods, by rank, once each has done work. None if the job is over."""

        def working(status):
            run = status.get("run", {})
            if status.get("phase") == "Succeeded":
                return True
            if not run.get("active") or run["attempt"] <= after_attempt:
                return False
            pods[:] = self.ranked_pods()
            return len(pods) == len(run["members"]) and all(
                self.live(pod, "stoker_attempt") == run["attempt"]
                and self.live(pod, "stoker_work_items_total")
                for pod in pods
            )

        pods = []
        status = self.wait(working, f"work in an attempt after {after_attempt}", timeout)
        return None if status["phase"] == "Succeeded" else pods

    def logs(self, pod):
        return self.namespace.kubectl("logs", pod["metadata"]["name"], "--container=worker")

    def patch(self, **spec):
        patch = json.dumps({"spec": spec})
        self.namespace.kubectl("patch", self.reference, "--type=merge", "--patch", patch)

    def delete(self):
        self.namespace.kubectl("delete", self.reference)

    def wait(self, condition, what, timeout=300):
        """The first status that meets the condition. A job that ends without it fails at once."""

        def met():
            status = self.status()
            if condition(status):
                return [status]
            ended = status.get("phase") in ("Succeeded", "Failed")
            assert not ended, f"{self.reference} ended before {what}: {status}"
            return None

        try:
            return wait_for(met, f"{self.reference}: {what}", timeout, interval=0.25)[0]
        except TimeoutError as error:
            with suppress(Exception):
                error.add_note(f"its status: {self.status()}")
            raise

    def wait_for_phase(self, phase, timeout=300):
        return self.wait(lambda status: status.get("phase") == phase, f"phase {phase}", timeout)

    def wait_for_progress(self, done, timeout=300):
        return self.wait(lambda status: progress(status) >= done, f"progress {done}", timeout)


def progress(status):
    return status.get("progress", {}).get("done", 0)


def assignment(pod):
    """The pod's attempt and node rank. None before its first attempt and after its job's end."""
    order = json.loads(pod["metadata"].get("annotations", {}).get("stoker.dev/assignment", "{}"))
    return order if "node_rank" in order else None
