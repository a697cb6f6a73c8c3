"""A two-node cluster on this machine, and the faults that only its owner can cause.

It lives in network, mount and PID namespaces of its own, with no route out. Its API server alone
is reachable from the host, on a loopback port.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from support.checks import wait_for
from support.cluster import cgroups, images, node
from support.cluster.commands import CommandError, run, succeeds
from support.cluster.control_plane import OUTAGE_FILE
from support.cluster.layout import MODULE_PATH, NODES, module_command

TOOLS = (
    *("buildah", "catatonit", "conntrack", "containerd", "coredns", "ctr", "etcd", "helm", "ip"),
    *("iptables", "kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler"),
    *("kubectl", "kubelet", "mmdebstrap", "nsenter", "openssl", "runc", "setpriv", "unshare"),
)


class LocalCluster:
    context = "local"

    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.kubeconfig = self.folder / "kubeconfig"
        self.shared = self.folder / "shared"
        self._kubectl = ("kubectl", f"--kubeconfig={self.kubeconfig}", "--request-timeout=10s")

    @staticmethod
    def check_machine():
        if os.geteuid() != 0:
            raise RuntimeError("the local cluster needs root; or name a cluster (CONTRIBUTING.md)")
        if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
            raise RuntimeError(f"missing {', '.join(missing)}: run `tools/install-tools.sh e2e`")

    def start(self, outlive_caller=False):
        self.folder.mkdir(mode=0o700, parents=True)  # It holds the cluster's keys.
        self.shared.mkdir()
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            open(self.folder / "cluster.log", "w") as log,
        ):
            self._process = subprocess.Popen(
                [
                    *([] if outlive_caller else ["setpriv", "--pdeathsig=KILL"]),
                    *("unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"),
                    *module_command("control_plane", listener.fileno()),
                ],
                cwd=self.folder,
                env={"PATH": os.environ["PATH"], "PYTHONPATH": MODULE_PATH, "HOME": self.folder},
                pass_fds=[listener.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        (self.folder / "pid").write_text(str(self._process.pid))
        self.wait_until_ready()
        # The scheduler counts this stand-in as it would a real GPU, but it is no device.
        gpu = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "1"}}})
        for each in NODES:
            run(*self._kubectl, "patch", "node", each.name, "--subresource=status", "-p", gpu)

    def stop(self):
        """Ends every process of the cluster, and deletes its folder."""
        if pid := self._pid():
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: cgroups.remove(self.folder / cgroups.RECORD), "the nodes to end")
        shutil.rmtree(self.folder)

    def wait_until_ready(self):
        def ready():
            if not self._pid():
                raise RuntimeError("the cluster is not running")
            try:
                nodes = json.loads(run(*self._kubectl, "get", "nodes", "-o", "json"))["items"]
            except CommandError:
                return False
            # A node is tainted from its registration until it is ready, and again while it is lost.
            return sum(not each["spec"].get("taints") for each in nodes) == len(NODES)

        try:
            wait_for(ready, "both nodes to be ready", interval=1)
        except (RuntimeError, TimeoutError) as error:
            for log in sorted([*self.folder.glob("*.log"), *self.folder.glob("node-*/*.log")]):
                error.add_note(f"--- {log}\n{log.read_text(errors='replace')[-1500:]}")
            raise

    def load_images(self):
        """Builds the images from the working tree and gives them to the nodes. Returns the tag."""
        layout = self.folder / "images"
        entries, tag = images.build(layout)
        sockets = [self.folder / each.name / node.SOCKET for each in NODES]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda address: images.load(layout, entries, address), sockets))
        return tag

    def inside(self, *command):
        """`command`, changed to run in the cluster's network, where it reaches pods and nodes."""
        return ["nsenter", f"--net=/proc/{self._pid()}/ns/net", *map(str, command)]

    @contextmanager
    def node_cut_off(self, name):
        """The node and its pods keep running, and keep their volumes, but reach nobody."""
        run(*self.inside("ip", "link", "set", name, "nomaster"))
        try:
            yield
        finally:
            run(*self.inside("ip", "link", "set", name, "master", "switch"))
            self.wait_until_ready()

    @contextmanager
    def api_server_down(self):
        """The API server is killed, and a new one serves once the block has ended."""
        probe = (*self._kubectl, "get", "--raw=/readyz")
        (self.folder / OUTAGE_FILE).touch()
        try:
            wait_for(lambda: not succeeds(*probe), "the API server to end")
            yield
        finally:
            (self.folder / OUTAGE_FILE).unlink()
            wait_for(lambda: succeeds(*probe), "the API server to return", interval=0.5)

    def _pid(self):
        """The process that holds the namespaces, unless it ended and its id may be another's."""
        try:
            pid = int((self.folder / "pid").read_text())
            return pid if Path(f"/proc/{pid}/cwd").samefile(self.folder) else None
        except (FileNotFoundError, ProcessLookupError):
            return None
