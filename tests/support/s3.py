"""S3 on loopback: a real server, SeaweedFS, and a stand-in for Amazon's own ways."""

import hashlib
import json
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from support.checks import wait_for

BUCKET = "stoker"
STAND_IN_PAGE = 4  # keys in one page of a listing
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
    ports = {flag: reservations.enter_context(reserved_port()) for flag in flags}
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
        wait_for(lambda: server.poll() is not None or listens(ports["s3.port"]))
        assert server.poll() is None, (folder / "weed.log").read_text()
        master = f"127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"
        subprocess.run(
            ["weed", "shell", f"-master={master}"],
            input=f"s3.bucket.create -name {BUCKET}\n".encode(),
            capture_output=True,
            check=True,
            timeout=120,
        )
        yield _variables(ports["s3.port"])
    finally:
        server.kill()
        server.wait()
        reservations.close()


@contextmanager
def reserved_port():
    """The server may listen on it, but no connection gets it as its own end meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


class StandInHandler(BaseHTTPRequestHandler):
    def do_PUT(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.conflicts:
            self.server.conflicts -= 1
            return self._refuse(409, "ConditionalRequestConflict")
        if self.headers["If-None-Match"] and self._key() in self.server.objects:
            return self._refuse(412, "PreconditionFailed")
        self.server.objects[self._key()] = data
        return self._reply(200, b"", data)

    def do_GET(self):
        if not self._key():
            return self._reply(200, self._listing(dict(parse_qsl(urlsplit(self.path).query))))
        if (data := self.server.objects.get(self._key())) is None:
            return self._refuse(404, "NoSuchKey")
        if not self.headers["Range"]:
            return self._reply(200, data, data)
        part, content_range = cut_range(data, self.headers["Range"])
        return self._reply(206, part, data, content_range)

    def do_HEAD(self):
        self.server.heads += 1
        self.do_GET()

    def _key(self):
        return unquote(urlsplit(self.path).path).removeprefix(f"/{BUCKET}").removeprefix("/")

    def _listing(self, query):
        objects = self.server.objects
        after = unquote(query.get("continuation-token", "")) or query.get("start-after", "")
        keys = [k for k in sorted(objects) if k.startswith(query.get("prefix", "")) and k > after]
        page, more = keys[:STAND_IN_PAGE], len(keys) > STAND_IN_PAGE
        body = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(objects[key])}</Size>"
            f"<ETag>{_etag(objects[key])}</ETag>"
            "<LastModified>2025-01-01T00:00:00.000Z</LastModified></Contents>"
            for key in page
        )
        body += f"<IsTruncated>{str(more).lower()}</IsTruncated>"
        if more:
            body += f"<NextContinuationToken>{quote(page[-1])}</NextContinuationToken>"
        return f"<ListBucketResult>{body}</ListBucketResult>".encode()

    def _refuse(self, status, code):
        self._reply(status, f"<Error><Code>{code}</Code></Error>".encode())

    def _reply(self, status, body, stored=b"", content_range=None):
        self.send_response(status)
        if content_range:
            self.send_header("Content-Range", content_range)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", _etag(stored))
        self.send_header("Last-Modified", "Wed, 01 Jan 2025 00:00:00 GMT")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def cut_range(data, header):
    """What a Range header asks for, and the reply's Content-Range."""
    first, last = map(int, header.removeprefix("bytes=").split("-"))
    part = data[first : last + 1]
    return part, f"bytes {first}-{first + len(part) - 1}/{len(data)}"


def _etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


@contextmanager
def stand_in_s3():
    """For what Amazon's S3 does and SeaweedFS does not: it keeps any key as it is spelled, and
    answers the next `conflicts` writes with 409. `variables` name it."""
    with serving(StandInHandler) as server:
        server.objects, server.conflicts, server.heads = {}, 0, 0
        server.variables = _variables(server.server_port)
        yield server


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def _variables(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": _KEYS["accessKey"],
        "AWS_SECRET_ACCESS_KEY": _KEYS["secretKey"],
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
