"""A stand-in on loopback for the XML API of Google Cloud Storage.

Like Google's server, it creates a file conditionally by `x-goog-if-generation-match: 0`, pays no
heed to If-None-Match on a write, and answers 404 to the deletion of a missing file.
"""

import re
import threading
import uuid
from contextlib import contextmanager
from urllib.parse import parse_qsl, unquote, urlsplit

from support.s3 import BUCKET, StandInHandler, serving

_TOKEN = "test-google-token"


def google_variables(url):
    return {"GOOGLE_BASE_URL": url, "GOOGLE_BEARER_TOKEN": _TOKEN}


class _Handler(StandInHandler):
    def parse_request(self):
        if not super().parse_request():
            return False
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.query = dict(parse_qsl(urlsplit(self.path).query))
        if self.headers["Authorization"] != f"Bearer {_TOKEN}":
            self._refuse(401, "AuthenticationRequired")
            return False
        return True

    def do_GET(self):
        with self.server.lock:
            super().do_GET()

    def do_PUT(self):
        objects, data = self.server.objects, self.body
        with self.server.lock:
            if upload := self.query.get("uploadId"):
                self.server.uploads[upload][self.query["partNumber"]] = data
                return self._reply(200, b"", data)
            source = self.headers["x-goog-copy-source"]
            if source and (data := objects.get(unquote(source).removeprefix(f"{BUCKET}/"))) is None:
                return self._refuse(404, "NoSuchKey")
            if self.headers["x-goog-if-generation-match"] == "0" and self._key() in objects:
                return self._refuse(412, "PreconditionFailed")
            objects[self._key()] = data
            return self._reply(200, b"", data)

    def do_POST(self):
        with self.server.lock:
            if upload := self.query.get("uploadId"):
                parts = self.server.uploads.pop(upload)
                numbers = re.findall(r"<PartNumber>(\d+)", self.body.decode())
                self.server.objects[self._key()] = b"".join(parts[number] for number in numbers)
                return self._reply(200, b"<Result><ETag>joined</ETag></Result>")
            self.server.uploads[upload := uuid.uuid4().hex] = {}
            return self._reply(200, f"<Result><UploadId>{upload}</UploadId></Result>".encode())

    def do_DELETE(self):
        with self.server.lock:
            if upload := self.query.get("uploadId"):
                del self.server.uploads[upload]
            elif self.server.objects.pop(self._key(), None) is None:
                return self._refuse(404, "NoSuchKey")
            return self._reply(204, b"")


@contextmanager
def stand_in_gcs():
    with serving(_Handler) as server:
        server.objects, server.uploads, server.heads, server.lock = {}, {}, 0, threading.Lock()
        server.variables = google_variables(server.url)
        yield server
