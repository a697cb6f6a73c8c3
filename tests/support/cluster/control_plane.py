"""The first process of the local cluster's namespaces. Everything else ends when it does.

Run in the cluster's folder, with the descriptor of a socket that listens on the host's loopback.
"""

import asyncio
import contextlib
import json
import os
import secrets
import socket
import sys
from pathlib import Path

from support.cluster.commands import run, succeeds
from support.cluster.layout import (
    API_PORT,
    API_SERVICE,
    CONTROL_PLANE,
    NODES,
    SERVICE_RANGE,
    module_command,
    spawn,
)

# While this file exists, the API server is kept down.
OUTAGE_FILE = "api-server.down"
ETCD = "http://127.0.0.1:2379"
API_SERVER = (
    "kube-apiserver",
    f"--etcd-servers={ETCD}",
    f"--advertise-address={CONTROL_PLANE}",
    f"--service-cluster-ip-range={SERVICE_RANGE}",
    "--authorization-mode=RBAC",
    # Strict clusters run this plugin, which asks more of whoever sets owner references.
    "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
    "--token-auth-file=tokens.csv",
    "--tls-cert-file=server.crt",
    "--tls-private-key-file=server.key",
    "--service-account-issuer=https://kubernetes.default.svc",
    "--service-account-key-file=accounts.key",
    "--service-account-signing-key-file=accounts.key",
    "--kubelet-preferred-address-types=InternalIP",
)


def connect_nodes():
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    steps = [
        "link set lo up",
        "link add switch up type bridge",
        f"address add {CONTROL_PLANE}/24 dev switch",
    ]
    for node in NODES:
        steps += [
            f"netns add {node.name}",
            f"link add {node.name} up master switch type veth peer name eth0 netns {node.name}",
            f"route add {node.pod_range} via {node.address}",
        ]
    run("ip", "-batch", "-", stdin="\n".join(steps))


def write_credentials(host_port):
    names = ",".join(f"IP:{address}" for address in (CONTROL_PLANE, API_SERVICE, "127.0.0.1"))
    run("openssl", "genrsa", "-out", "accounts.key", "2048")
    run(
        *("openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-days", "30"),
        *("-subj", "/CN=stoker-e2e", "-addext", f"subjectAltName={names}"),
        *("-keyout", "server.key", "-out", "server.crt"),
    )
    token = secrets.token_hex()
    Path("tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    write_kubeconfig("inside.kubeconfig", f"{CONTROL_PLANE}:{API_PORT}", token)
    write_kubeconfig("kubeconfig", f"127.0.0.1:{host_port}", token)


def write_kubeconfig(path, server, token):
    cluster = {
        "server": f"https://{server}",
        "certificate-authority": os.path.abspath("server.crt"),
    }
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "local", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
        "current-context": "local",
    }
    Path(path).touch(mode=0o600)
    Path(path).write_text(json.dumps(config))


def start_api_clients():
    shared = ("--kubeconfig=inside.kubeconfig", "--leader-elect=false", "--secure-port=0")
    spawn("scheduler", "kube-scheduler", *shared)
    spawn(
        *("controllers", "kube-controller-manager", *shared),
        "--service-account-private-key-file=accounts.key",
        "--root-ca-file=server.crt",
        "--node-monitor-grace-period=25s",  # Half the usual wait for a node that is cut off.
    )
    Path("Corefile").write_text(
        "cluster.local {\n kubernetes cluster.local {\n kubeconfig inside.kubeconfig local\n }\n}\n"
        # Any other name fails at once, as nothing outside can be reached.
        ". {\n template ANY ANY {\n rcode NXDOMAIN\n }\n}\n"
    )
    spawn("dns", "coredns", "-conf", "Corefile")
    for node in NODES:
        spawn(
            *(node.name, "nsenter", f"--net=/run/netns/{node.name}"),
            *("unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc"),
            *module_command("node", node.number),
        )


async def relay(client_reader, client_writer):
    """Joins one connection from the host's loopback to the API server."""

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
                await writer.drain()

    with contextlib.closing(client_writer), contextlib.suppress(OSError):
        reader, writer = await asyncio.open_connection(CONTROL_PLANE, API_PORT)
        await asyncio.gather(copy(client_reader, writer), copy(reader, client_writer))


async def keep_api_server():
    server = None
    while True:
        running = server is not None and server.poll() is None
        if running and os.path.exists(OUTAGE_FILE):
            server.kill()
        elif not running and not os.path.exists(OUTAGE_FILE):
            server = spawn("api-server", *API_SERVER)
        await asyncio.sleep(0.2)


async def main(listener):
    connect_nodes()
    write_credentials(listener.getsockname()[1])
    spawn(
        *("etcd", "etcd", "--data-dir=/run/etcd"),
        *(f"--listen-client-urls={ETCD}", f"--advertise-client-urls={ETCD}"),
    )
    async with await asyncio.start_server(relay, sock=listener), asyncio.TaskGroup() as tasks:
        tasks.create_task(keep_api_server())
        while not succeeds("kubectl", "--kubeconfig=inside.kubeconfig", "get", "--raw=/readyz"):
            await asyncio.sleep(0.5)
        start_api_clients()


if __name__ == "__main__":
    asyncio.run(main(socket.socket(fileno=int(sys.argv[1]))))
