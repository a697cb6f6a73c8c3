"""A stand-in on loopback for the hub's datasets, with one repository: `owner/data`."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit

from support.s3 import cut_range, serving

DATASET = "hf://datasets/owner/data"
TOKEN = "test-hub-token"
_PAGE = 3
_ROUTE = re.compile(r"(?:/api)?/datasets/owner/data/(revision|tree|resolve)/([^/]+)/?(.*)")


def _is_large(name):
    """Git LFS keeps these, and the hub redirects their downloads to another host."""
    return name.endswith((".png", ".parquet", ".gz", ".bin"))


def _blob_id(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        if hub.refusals and (status := hub.refusals.pop(0)):
            return self._reply(status)
        if url.path.startswith("/large/"):
            return self._send(hub.large[url.path.removeprefix("/large/")])
        is_admitted = not hub.token or self.headers["Authorization"] == f"Bearer {hub.token}"
        if url.path == "/api/datasets/owner/data/auth-check":
            return self._reply(200) if is_admitted else self._refuse_gated()
        if not (match := _ROUTE.fullmatch(url.path)):
            return self._reply(401, headers={"X-Error-Code": "RepoNotFound"})
        action, revision, path = map(unquote, match.groups())
        commit = hub.branches.get(revision, revision)
        if (files := hub.commits.get(commit)) is None:
            return self._reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            info = {"id": "owner/data", "sha": commit, "gated": "auto" if hub.token else False}
            return self._reply(200, json.dumps(info).encode())
        if action == "tree":
            return self._list(files, path, url)
        if not is_admitted:
            return self._refuse_gated()
        if (data := files.get(path)) is None:
            return self._reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if not _is_large(path):
            return self._send(data, {"ETag": f'"{_blob_id(data)}"', "X-Repo-Commit": commit})
        hub.large[digest := hashlib.sha256(data).hexdigest()] = data
        linked = {"X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(data)}
        return self._reply(302, headers=linked | {"Location": f"{hub.files_url}/large/{digest}"})

    do_HEAD = do_GET

    def _refuse_gated(self):
        self._reply(401, headers={"X-Error-Code": "GatedRepo"})

    def _list(self, files, folder, url):
        names = [name for name in sorted(files) if not folder or name.startswith(f"{folder}/")]
        if not names:
            return self._reply(404, headers={"X-Error-Code": "EntryNotFound"})
        folders = sorted({name.rpartition("/")[0] for name in names} - {"", folder})
        items = [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders]
        for name in names:
            size, digest = len(files[name]), hashlib.sha256(files[name]).hexdigest()
            items.append({"type": "file", "path": name, "size": size, "oid": _blob_id(files[name])})
            if _is_large(name):
                items[-1]["lfs"] = {"oid": digest, "size": size, "pointerSize": 130}
        start = int(dict(parse_qsl(url.query)).get("cursor", 0))
        link = f'<{self.server.url}{url.path}?cursor={start + _PAGE}>; rel="next"'
        headers = {"Link": link} if start + _PAGE < len(items) else {}
        return self._reply(200, json.dumps(items[start : start + _PAGE]).encode(), headers)

    def _send(self, data, headers=None):
        status = 200
        if self.headers["Range"] and self.server.serves_ranges:
            status, data = 206, cut_range(data, self.headers["Range"])[0]
        self.server.sent += len(data) * (self.command == "GET")
        self._reply(status, data, headers)

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub():
    """`push(files)` makes a commit of just those files. `sent` counts the bytes downloaded."""
    with serving(_Handler) as hub:
        hub.commits, hub.branches, hub.large, hub.refusals = {}, {}, {}, []
        hub.token, hub.sent, hub.serves_ranges = None, 0, True
        hub.files_url = f"http://localhost:{hub.server_port}"

        def push(files, branch="main"):
            commit = hashlib.sha1(repr(files).encode()).hexdigest()
            hub.commits[commit], hub.branches[branch] = dict(files), commit
            return commit

        hub.push = push
        yield hub
