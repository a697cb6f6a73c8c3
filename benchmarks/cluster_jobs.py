"""What a cluster adds: the same manifests from `kubectl apply` to Succeeded, and by `stoker run`.

The models are tiny, so starting and ending are most of a small job. Needs what `make e2e` does.
"""

import argparse
import itertools
import json
from functools import partial

from common import interleaved, print_comparison
from programs import stoker
from support.cluster import workloads
from support.cluster.kube import open_cluster
from support.cluster.namespace import new_namespace

JOBS = {
    "EncodeJob of {} photos": partial(workloads.encode_job, side=128),
    "TrainJob of {} steps": workloads.seq2seq_job,
}


def apply(namespace, make):
    namespace.apply(make()).wait_for_phase("Succeeded")


def run_locally(namespace, make):
    (namespace.data / "job.json").write_text(json.dumps(make()))
    stoker("run", "job.json", folder=namespace.data)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[30, 300])
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    names = (f"job-{number}" for number in itertools.count())
    with open_cluster() as cluster, new_namespace(cluster, "jobs") as namespace:
        cluster.install(namespace.name, {"watchNamespaces": [namespace.name]})
        for (title, job), size in itertools.product(JOBS.items(), options.sizes):

            def make(job=job, size=size):
                return job(namespace, next(names), size)

            make()  # It writes the inputs, which is not what is timed.
            ways = {"kubectl apply": apply, "stoker run": run_locally}
            contenders = {name: partial(way, namespace, make) for name, way in ways.items()}
            seconds = interleaved(contenders, options.rounds)
            print_comparison(title.format(size), seconds, ours="kubectl apply")


if __name__ == "__main__":
    main()
