"""From a process's exit to the next training step, beside an Indexed Job that runs torchrun.

Both train the same small T5 on two nodes of the project's own cluster, which needs root. Each
fault strikes rank 1, after a new checkpoint. The Indexed Job's back-off makes this take a while.
"""

import argparse
import os
import re
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import common  # noqa: F401
from support.checks import wait_for
from support.cluster import faults, workloads
from support.cluster.commands import CommandError
from support.cluster.kube import open_cluster
from support.cluster.namespace import CLAIM, MOUNT_PATH, new_namespace

FAULTS = {"kill": faults.kill_process, "evict": faults.evict_pod}


class IndexedJob:
    """Restarted by the kubelet, as Kubeflow's jobs are, which is the quickest that a Job offers."""

    def __init__(self, namespace, name, inputs):
        self.namespace, self.name = namespace, name
        script = namespace.put(Path(__file__).with_name("recovery_peer.py"), "peer.py")
        container = {
            "name": "worker",
            "image": namespace.cluster.image("worker"),
            "workingDir": MOUNT_PATH,
            "command": [
                *("torchrun", "--nnodes=2", "--node-rank=$(JOB_COMPLETION_INDEX)"),
                *(f"--master-addr={name}-0.{name}", script),
                *(inputs["model"], inputs["train"], f"{name}.pt"),
            ],
            "env": [{"name": "OMP_NUM_THREADS", "value": "1"}],
            "volumeMounts": [{"name": "data", "mountPath": MOUNT_PATH}],
        }
        pod = {
            "restartPolicy": "OnFailure",
            "subdomain": name,
            "containers": [container],
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": CLAIM}}],
        }
        job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 999}
        service = {"clusterIP": "None", "publishNotReadyAddresses": True}
        named = {"metadata": {"name": name}}
        namespace.create(
            named
            | {
                "apiVersion": "v1",
                "kind": "Service",
                "spec": service | {"selector": {"job-name": name}},
            },
            named
            | {"apiVersion": "batch/v1", "kind": "Job", "spec": job | {"template": {"spec": pod}}},
        )

    def ranked_pods(self):
        pods = self.namespace.pods(f"job-name={self.name}")
        live = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        return sorted(live, key=lambda pod: pod["metadata"]["name"])

    def logs(self, pod):
        return self.namespace.kubectl("logs", pod["metadata"]["name"])

    def delete(self):
        self.namespace.kubectl("delete", "job", self.name)


def stoker_job(namespace, name):
    spec = {"workers": {"nodes": 2}, "checkpoint": {"everySteps": 50}}
    return namespace.apply(workloads.seq2seq_job(namespace, name, 10**6, **spec))


def first_logged(job, pattern, after):
    """When rank 0 first logged this, by the container runtime's clock."""

    def find():
        with suppress(CommandError, IndexError):
            name = job.ranked_pods()[0]["metadata"]["name"]
            lines = job.namespace.kubectl("logs", name, "--timestamps").splitlines()
            times = (line.split()[0] for line in lines if re.search(pattern, line))
            times = (datetime.fromisoformat(text).timestamp() for text in times)
            return next((when for when in times if when > after), None)
        return None

    return wait_for(find, f"{pattern!r} in the log of {job.name}", timeout=900, interval=2)


def open_rank(job, pod):
    """A descriptor that turns readable when the pod's rank exits."""
    inner = re.findall(r"Rank \d+ is process (\d+)", job.logs(pod))[-1]
    host_name = f"HOSTNAME={pod['spec'].get('hostname', pod['metadata']['name'])}".encode()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            pids = re.search(r"NSpid:(.*)", (process / "status").read_text())[1].split()
            if pids[-1] == inner and host_name in (process / "environ").read_bytes().split(b"\0"):
                return os.pidfd_open(int(process.name))
    raise LookupError(f"process {inner} of {pod['metadata']['name']} is gone")


def exit_time(descriptor):
    select.select([descriptor], [], [], 600)
    os.close(descriptor)
    return time.time()


def recoveries(job, fault, count):
    seconds, stepped = [], 0
    for _ in range(count):
        first_logged(job, "Saved step", after=stepped)
        victim = job.ranked_pods()[1]
        with ThreadPoolExecutor() as pool:
            exited = pool.submit(exit_time, open_rank(job, victim))
            with FAULTS[fault]([(job, victim)]):
                resumed = first_logged(job, "Resumed from", after=exited.result())
        stepped = first_logged(job, r"Step \d+ of", after=resumed)
        seconds.append(stepped - exited.result())
    job.delete()
    wait_for(
        lambda: not job.namespace.pods("app.kubernetes.io/component!=operator"), "its pods to go"
    )
    return seconds


def show(name, seconds):
    each = " ".join(f"{value:6.1f}" for value in seconds)
    print(f"  {name:12} {each}   in all {sum(seconds):6.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", choices=FAULTS, action="append", help="by default both")
    parser.add_argument("--count", type=int, default=5, help="faults of each kind")
    parser.add_argument("--no-peer", action="store_true", help="time Stoker alone")
    options = parser.parse_args()
    with open_cluster() as cluster, new_namespace(cluster, "recovery", "baseline") as namespace:
        cluster.install(namespace.name, {"watchNamespaces": [namespace.name]})
        inputs = workloads.seq2seq_job(namespace, "inputs", 1)["spec"]["seq2seq"]
        for fault in options.fault or FAULTS:
            print(f"{fault}: seconds from the old process's exit to the next step", flush=True)
            ours = recoveries(stoker_job(namespace, f"stoker-{fault}"), fault, options.count)
            show("stoker", ours)
            if not options.no_peer:
                peer = IndexedJob(namespace, f"indexed-{fault}", inputs)
                theirs = recoveries(peer, fault, options.count)
                show("Indexed Job", theirs)
                print(f"  stoker is {sum(theirs) / sum(ours):.1f} x")
        cluster.helm("uninstall", "stoker", f"--namespace={namespace.name}")


if __name__ == "__main__":
    main()
