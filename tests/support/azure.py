"""Azure Blob Storage on loopback: Azurite, Microsoft's own emulator."""

import base64
import hmac
import os
import subprocess
from contextlib import contextmanager
from email.utils import formatdate
from http.client import HTTPConnection

from support.checks import wait_for
from support.s3 import BUCKET, listens, reserved_port

_ACCOUNT = "testaccount"
_KEY = b"test-azure-key"


def azure_variables(url):
    return {
        "AZURE_STORAGE_ENDPOINT": f"{url}/{_ACCOUNT}",
        "AZURE_STORAGE_ACCOUNT_NAME": _ACCOUNT,
        "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(_KEY).decode(),
    }


@contextmanager
def azurite(folder):
    """Yields the variables that name the server and its key."""
    accounts = {"AZURITE_ACCOUNTS": f"{_ACCOUNT}:{base64.b64encode(_KEY).decode()}"}
    with reserved_port() as port, (folder / "azurite.log").open("w") as log:
        command = [
            *["azurite-blob", "--blobHost=127.0.0.1", f"--blobPort={port}", "--silent"],
            *["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"],
        ]
        server = subprocess.Popen(
            command, cwd=folder, env=os.environ | accounts, stdout=log, stderr=log
        )
        try:
            wait_for(lambda: server.poll() is not None or listens(port))
            assert server.poll() is None, (folder / "azurite.log").read_text()
            _create_container(port)
            yield azure_variables(f"http://127.0.0.1:{port}")
        finally:
            server.kill()
            server.wait()


def _create_container(port):
    """obstore cannot, so this signs the one request by Azure's Shared Key scheme."""
    path = f"/{_ACCOUNT}/{BUCKET}"
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
    signed = "\n".join([*lines, f"/{_ACCOUNT}{path}", "restype:container"])
    signature = base64.b64encode(hmac.digest(_KEY, signed.encode(), "sha256")).decode()
    headers["Authorization"] = f"SharedKey {_ACCOUNT}:{signature}"
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("PUT", f"{path}?restype=container", headers=headers)
    reply = connection.getresponse()
    assert reply.status == 201, reply.read()
    connection.close()
