"""From `kubectl apply` until the status says why a job cannot start. Needs what `make e2e` does."""

import argparse
import time

from common import spread
from support.cluster.kube import open_cluster
from support.cluster.namespace import new_namespace
from support.cluster.obstacles import OBSTACLES, set_up_obstacles
from support.control_scripts import says, script_job


def seconds_until_said(namespace, manifest, reason, words):
    start = time.perf_counter()
    says(namespace.apply(manifest), reason, words)
    seconds = time.perf_counter() - start
    namespace.delete_jobs()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=OBSTACLES, default=list(OBSTACLES))
    options = parser.parse_args()
    rounds = range(options.rounds)
    with open_cluster() as cluster, new_namespace(cluster, "obstacles") as namespace:
        cluster.install(namespace.name, {"watchNamespaces": [namespace.name]})
        # One job first, so that the operator's election is not timed.
        namespace.apply(script_job("first", "")).wait_for_phase("Succeeded")
        manifests = set_up_obstacles(namespace)
        for name in options.only:
            manifest, (_, reason, words) = manifests[name], OBSTACLES[name]
            times = [seconds_until_said(namespace, manifest, reason, words) for _ in rounds]
            print(f"  {name:12} {reason:28} {spread(times)}", flush=True)


if __name__ == "__main__":
    main()
