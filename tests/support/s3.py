"""A real S3 server, SeaweedFS, on loopback."""

import json
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

from support.checks import wait_for

BUCKET = "stoker"
_KEYS = {"accessKey": "test-access-key", "secretKey": "test-secret-key"}


@contextmanager
def s3_server(folder):
    """Yields the variables that name the server and its keys."""
    identity = {
        "name": "test",
        "credentials": [_KEYS],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = ("master", "volume", "filer", "s3")
    flags = [f"{name}.port{kind}" for name in services for kind in ("", ".grpc")]
    reservations = ExitStack()
    ports = {flag: reservations.enter_context(_reserved_port()) for flag in flags}
    command = [
        *["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"],
        *["-s3", f"-s3.config={folder / 's3.json'}", "-s3.port.iceberg=0"],
        *["-master.volumeSizeLimitMB=1024", "-volume.max=32", "-volume.minFreeSpace=0"],
        *["-master.telemetry=false", "-master.peers=none"],
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    with (folder / "weed.log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        wait_for(lambda: server.poll() is not None or _listens(ports["s3.port"]))
        assert server.poll() is None, (folder / "weed.log").read_text()
        master = f"127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"
        subprocess.run(
            ["weed", "shell", f"-master={master}"],
            input=f"s3.bucket.create -name {BUCKET}\n".encode(),
            capture_output=True,
            check=True,
            timeout=120,
        )
        yield {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": _KEYS["accessKey"],
            "AWS_SECRET_ACCESS_KEY": _KEYS["secretKey"],
            "AWS_REGION": "us-east-1",
        }
    finally:
        server.kill()
        server.wait()
        reservations.close()


@contextmanager
def _reserved_port():
    """The server may listen on it, but no connection gets it as its own end meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False
