"""The cluster under test: one that the user names, one that is kept, or a new local one."""

import json
import os
import secrets
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import kubernetes

from support.cluster import images
from support.cluster.commands import run
from support.cluster.local import LocalCluster
from support.deploy import CHART

NAMED_CLUSTER_SETTINGS = ("KUBECONFIG", "CONTEXT", "SHARED", "REGISTRY", "TAG")


@dataclass
class Cluster:
    kubeconfig: Path
    context: str
    shared: Path  # a folder that this machine and every node see at the same path
    registry: str
    tag: str
    local: LocalCluster | None = None  # set when the cluster is ours to break

    def image(self, target):
        return f"{self.registry}/stoker-{target}:{self.tag}"

    def kubectl(self, *arguments, stdin=""):
        named = (f"--kubeconfig={self.kubeconfig}", f"--context={self.context}")
        return run("kubectl", *named, *arguments, stdin=stdin)

    def helm(self, *arguments, stdin=""):
        named = (f"--kubeconfig={self.kubeconfig}", f"--kube-context={self.context}")
        return run("helm", *named, *arguments, stdin=stdin)

    def install(self, namespace, values=None, chart=CHART):
        """Installs or upgrades the release `stoker`, and waits until its operator is ready."""
        self.helm(
            *("upgrade", "--install", "stoker", chart, f"--namespace={namespace}", "--values=-"),
            *("--set-string", f"image.registry={self.registry},image.tag={self.tag}"),
            # The CRDs outlive the releases of earlier tests.
            *("--take-ownership", "--force-conflicts"),
            stdin=json.dumps(values or {}),
        )
        self.kubectl("-n", namespace, "rollout", "status", "deployment/stoker", "--timeout=300s")

    @cached_property
    def api(self):
        """A client for polling, which costs far less than starting kubectl."""
        return kubernetes.config.new_client_from_config(str(self.kubeconfig), self.context)


@contextmanager
def open_cluster():
    """A cluster with the images on its nodes. It is never the default kubeconfig's."""
    named = {key: os.environ.get(f"STOKER_E2E_{key}") for key in NAMED_CLUSTER_SETTINGS}
    if any(named.values()):
        if missing := [f"STOKER_E2E_{key}" for key, value in named.items() if not value]:
            raise RuntimeError(f"a named cluster also needs {', '.join(missing)}")
        kubeconfig, context, shared, registry, tag = named.values()
        yield Cluster(Path(kubeconfig).absolute(), context, Path(shared).absolute(), registry, tag)
        return

    with ExitStack() as cleanup:
        if kept := os.environ.get("STOKER_E2E_CLUSTER"):
            local = LocalCluster(kept)
            local.wait_until_ready()
        else:
            local = LocalCluster(Path(tempfile.gettempdir(), f"stoker-{secrets.token_hex(4)}"))
            local.check_machine()
            cleanup.callback(local.stop)
            local.start()
        tag = local.load_images()
        yield Cluster(local.kubeconfig, local.context, local.shared, images.REGISTRY, tag, local)
