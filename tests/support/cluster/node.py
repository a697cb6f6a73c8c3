"""One node of the local cluster: containerd, kube-proxy and a kubelet, in their own namespaces."""

import json
import os
import socket
import sys
from pathlib import Path

from support.checks import wait_for
from support.cluster import cgroups
from support.cluster.commands import run, succeeds
from support.cluster.images import PAUSE_IMAGE
from support.cluster.layout import CONTROL_PLANE, Node, module_command, spawn

SOCKET = "containerd.sock"
CNI_FOLDERS = ("/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin")
# A kubelet forces these values on the whole machine unless it finds them already set.
KUBELET_SYSCTLS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}


def make_private_mounts():
    cgroups.mount_as_root()
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    for name in ("lib", "log"):
        Path(name).mkdir()
        run("mount", "--bind", name, f"/var/{name}")
    run("mount", "--make-rshared", "/")
    for name, value in KUBELET_SYSCTLS.items():
        stand_in = Path("/run", name.replace("/", "."))
        stand_in.write_text(f"{value}\n")
        run("mount", "--bind", stand_in, f"/proc/sys/{name}")


def join_network(node):
    socket.sethostname(node.name)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    steps = (
        "link set lo up",
        "link set eth0 up",
        f"address add {node.address}/24 dev eth0",
        f"route add default via {CONTROL_PLANE}",
    )
    run("ip", "-batch", "-", stdin="\n".join(steps))


def start_containerd(node):
    ipam = {"type": "host-local", "subnet": node.pod_range, "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": ipam}
    Path("cni").mkdir()
    network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
    Path("cni/pods.conflist").write_text(json.dumps(network))
    Path("containerd.toml").write_text(f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        grpc.address = "{os.path.abspath(SOCKET)}"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE_IMAGE}"
        disable_apparmor = true
        disable_hugetlb_controller = true
        restrict_oom_score_adj = true
        cni.bin_dir = "{next(filter(os.path.isdir, CNI_FOLDERS))}"
        cni.conf_dir = "{os.path.abspath("cni")}"
    """)
    spawn("containerd", "containerd", "--config=containerd.toml")
    wait_for(lambda: succeeds("ctr", f"--address={SOCKET}", "version"), "containerd")


def start_kubelet(node):
    kubeconfig = "--kubeconfig=" + os.path.abspath("../inside.kubeconfig")
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "cgroupfs",
        "failCgroupV1": False,
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "containerRuntimeEndpoint": f"unix://{os.path.abspath(SOCKET)}",
        "clusterDNS": [CONTROL_PLANE],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "nodeLeaseDurationSeconds": 16,
        # Images cannot be pulled again, and how full the host's disk is says nothing about a test.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"imagefs.available": "0%", "nodefs.available": "0%"},
    }
    Path("kubelet.json").write_text(json.dumps(config))
    spawn("kubelet", "kubelet", kubeconfig, "--config=kubelet.json", f"--node-ip={node.address}")
    # Zeros keep kube-proxy from changing machine-wide settings.
    untouched = (
        "oom-score-adj",
        "conntrack-max-per-core",
        "conntrack-tcp-timeout-close-wait",
        "conntrack-tcp-timeout-established",
    )
    spawn("proxy", "kube-proxy", kubeconfig, *(f"--{flag}=0" for flag in untouched))


def main(node, inside_cgroups):
    if not inside_cgroups:
        cgroups.enter_new()
        os.execvp(
            "unshare", ["unshare", "--cgroup", *module_command("node", node.number, "inside")]
        )
    os.mkdir(node.name)
    os.chdir(node.name)
    make_private_mounts()
    join_network(node)
    start_containerd(node)
    start_kubelet(node)
    while True:  # As the node's first process, this one inherits every orphan.
        os.wait()


if __name__ == "__main__":
    main(Node(int(sys.argv[1])), inside_cgroups=len(sys.argv) > 2)
