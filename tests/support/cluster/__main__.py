"""Starts or removes a local cluster that is kept between test runs."""

import argparse

from support.cluster.local import LocalCluster

parser = argparse.ArgumentParser(prog="python -m support.cluster", description=__doc__)
parser.add_argument("action", choices=["up", "down"])
parser.add_argument("folder", help="holds the cluster's state, logs and volumes")
arguments = parser.parse_args()

cluster = LocalCluster(arguments.folder)
if arguments.action == "up":
    cluster.check_machine()
    cluster.start(outlive_caller=True)
    print(f"export STOKER_E2E_CLUSTER={cluster.folder} KUBECONFIG={cluster.kubeconfig}")
elif (cluster.folder / "pid").exists():
    cluster.stop()
else:
    parser.error(f"{cluster.folder} holds no cluster")
