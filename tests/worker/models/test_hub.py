"""The real hub client against a small hub on loopback."""

import hashlib
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from filelock import FileLock
from huggingface_hub import constants

from stoker_api.protocol import BadInput, Interrupted
from stoker_worker.runtime.process import Process
from stoker_worker.storage import open_store
from stoker_worker.weights import hub as hub_module
from stoker_worker.weights import hub_cache
from stoker_worker.weights.hub import Hub

FIRST, SECOND = "1" * 40, "2" * 40
FILES = {
    "model_index.json": b"{}",
    "vae/config.json": b'{"width": 8}',
    "vae/diffusion_pytorch_model.safetensors": b"weights",
    "vae/diffusion_pytorch_model.fp16.safetensors": b"the same, in half",
    "vae/diffusion_pytorch_model.bin": b"the same, pickled",
    "transformer/diffusion_pytorch_model.safetensors": b"not needed for encoding",
}


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.refusals:
            return self.reply(self.server.refusals.pop(), b"")
        if "/owner/model" not in self.path:
            return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        if self.path.startswith("/api/"):
            return self.reply(200, self.listing())
        if self.server.gated and self.headers["Authorization"] != "Bearer test-token":
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        revision, name = re.search("/resolve/([^/]+)/(.*)", self.path).groups()
        if self.command == "GET":
            self.server.downloads.append((revision, name))
            self.server.during_download()
        etag = hashlib.sha256(FILES[name]).hexdigest()
        return self.reply(200, FILES[name], {"X-Repo-Commit": revision, "ETag": etag})

    do_HEAD = do_GET

    def listing(self):
        files = [
            {"rfilename": name} | ({} if name.endswith(".json") else {"lfs": self.large_file(data)})
            for name, data in FILES.items()
        ]
        commit = re.search("/revision/([0-9]{40})", self.path)
        sha = commit[1] if commit else self.server.main
        return json.dumps({"id": "owner/model", "sha": sha, "siblings": files}).encode()

    def large_file(self, data):
        return {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 1}

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.main, server.gated, server.downloads = FIRST, False, []
        server.refusals, server.during_download = [], lambda: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_CACHE": str(tmp_path / "cache/hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name in ("_WAITS_WHILE_BUSY", "_WAITS_WHILE_UNREACHABLE"):
            monkeypatch.setattr(hub_module, name, (0, 0), raising=False)
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


def hub_of(job):
    return Hub(open_store("output"), Process(job_uid=job, device=None))


def test_many_ranks_download_only_the_needed_files_once(server):
    def fetch(_):
        return hub_of("a").locate("owner/model").part("vae").fetch_weights()

    with ThreadPoolExecutor(4) as ranks:
        (folder,) = set(ranks.map(fetch, range(4)))
    assert (folder / "diffusion_pytorch_model.safetensors").read_bytes() == b"weights"
    assert sorted(server.downloads) == [
        (FIRST, "vae/config.json"),
        (FIRST, "vae/diffusion_pytorch_model.safetensors"),
    ]


def test_of_a_part_with_only_variants_one_is_downloaded(server, monkeypatch):
    shards = [f"model.fp16-0000{number}-of-00002.safetensors" for number in (1, 2)]
    index = json.dumps({"weight_map": dict(zip("ab", shards, strict=True))}).encode()
    needed = dict.fromkeys(shards, b"half")
    needed |= {"config.json": b"{}", "model.safetensors.index.fp16.json": index}
    for name, data in (needed | {"model.bf16.safetensors": b"again"}).items():
        monkeypatch.setitem(FILES, f"text/{name}", data)
    source = Hub().locate("owner/model/text")

    assert {file.name for file in source.fetch_weights().iterdir()} == set(needed)
    assert source.variant == "fp16"
    assert [file.name for file in source.fetch_weight_files()] == shards


def test_a_job_keeps_its_revision_when_main_moves(server):
    assert hub_of("a").locate("owner/model").revision == FIRST
    server.main = SECOND
    assert hub_of("a").locate("owner/model/vae").revision == FIRST
    assert hub_of("b").locate("owner/model").revision == SECOND


def test_a_copy_has_the_digest_of_its_original_which_needs_no_download(server, tmp_path):
    original = Hub().locate("owner/model/vae").weights_digest()
    assert server.downloads == []
    (tmp_path / "copy.safetensors").write_bytes(b"weights")
    assert Hub().locate("copy.safetensors").weights_digest() == original


def test_a_parts_location_names_it_again(server):
    part = Hub().locate(f"owner/model@{SECOND}").part("vae")
    assert Hub().locate(part.location).fetch_weights() == part.fetch_weights()


def test_a_remembered_digest_follows_its_file(server, tmp_path):
    for data in (b"a" * 2**21, b"b" * (2**21 + 1)):
        (tmp_path / "large").write_bytes(data)
        for _ in range(2):
            assert Hub().digest(tmp_path / "large") == hashlib.sha256(data).hexdigest()


def test_without_the_hub_the_cache_serves(server, monkeypatch):
    online = Hub().locate("owner/model/vae")
    folder = online.fetch_weights()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = Hub().locate("owner/model/vae")
    assert offline.fetch_weights() == folder
    assert offline.weights_digest() == online.weights_digest()
    with pytest.raises(BadInput, match="cannot be reached"):
        Hub().locate("owner/other")
    with pytest.raises(BadInput, match="Unset HF_HUB_OFFLINE"):
        hub_of("a").locate("owner/model/transformer")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert hub_of("a").locate("owner/model/transformer").fetch_weight_files()[0].exists()


def test_a_busy_hub_is_not_the_users_fault(server):
    server.refusals = [503] * 3
    with pytest.raises(OSError, match="503"):
        Hub().locate("owner/model")


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(server, status):
    Hub().locate("owner/model/vae").fetch_weights()
    server.refusals = [status]
    (file,) = hub_of("a").locate("owner/model").part("transformer").fetch_weight_files()
    assert file.read_bytes() == b"not needed for encoding"


def test_a_partial_cache_serves_through_an_outage_and_settles_only_the_revision(server):
    folder = Hub().locate("owner/model/vae").fetch_weights()
    server.refusals, process = [503] * 3, Process(job_uid="a", device=None)

    model = Hub(open_store("output"), process).locate("owner/model")

    assert model.part("vae").fetch_weights() == folder
    assert re.search("HTTP 503.*cache.*owner/model@1111111", process.reporter.state["notes"]["hub"])
    with pytest.raises(ConnectionError, match="only a part of owner/model"):
        model.part("transformer")
    server.main = SECOND
    hub_of("a").locate("owner/model").part("transformer").fetch_weight_files()
    assert server.downloads[-1] == (FIRST, "transformer/diffusion_pytorch_model.safetensors")


def test_abandoned_downloads_are_removed_and_running_ones_are_not(server, monkeypatch):
    blobs = Path(constants.HF_HUB_CACHE, "models--owner--model/blobs")
    blobs.mkdir(parents=True)
    files = {name: blobs / f"{name}.0a1b2c3d.incomplete" for name in ("dead", "locked", "growing")}
    for file in files.values():
        file.write_bytes(b"half")
    # Some network file systems grant a lock to all who ask.
    monkeypatch.setattr(hub_cache, "sleep", lambda _: files["growing"].write_bytes(b"and more"))

    with FileLock(Path(constants.HF_HUB_CACHE, ".locks/models--owner--model/locked.lock")):
        Hub().locate("owner/model/vae").fetch_weights()

    assert set(blobs.glob("*.incomplete")) == {files["locked"], files["growing"]}


def test_a_job_that_is_stopped_leaves_no_half_of_a_download(server):
    process, may_go_on = Process(job_uid="a", device=None), threading.Event()
    server.during_download = lambda: (process.stop.set(), may_go_on.wait())
    try:
        with pytest.raises(Interrupted):
            Hub(open_store("output"), process).locate("owner/model/vae").fetch_weight_files()
        assert not list(Path(constants.HF_HUB_CACHE).rglob("*.incomplete"))
    finally:
        may_go_on.set()


def test_a_gated_model_asks_for_a_token(server, monkeypatch):
    server.gated = True
    with pytest.raises(BadInput, match=r"gated.*HF_TOKEN"):
        hub_of("a").locate("owner/model/vae").fetch_weights()
    monkeypatch.setenv("HF_TOKEN", "test-token")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    assert (hub_of("a").locate("owner/model/vae").fetch_weights() / "config.json").exists()


@pytest.mark.parametrize(
    "name", ["models/Wan2.1_VAE.pth", "/absent", "not a name!", "owner/model/absent"]
)
def test_a_missing_model_is_named(server, name):
    with pytest.raises(BadInput, match=re.escape(name.rpartition("/")[2])) as refusal:
        Hub().locate(name)
    assert refusal.value.reason == "ModelNotFound"
