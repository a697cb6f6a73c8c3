"""`stoker watch` against an API server that lists two finished jobs of one name."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from stoker_cli.main import app


class _Jobs(BaseHTTPRequestHandler):
    def do_GET(self):
        is_encode = "encodejobs" in self.path
        kind, phase = ("EncodeJob", "Succeeded") if is_encode else ("TrainJob", "Failed")
        job = {"kind": kind, "metadata": {"name": "demo", "uid": kind}, "status": {"phase": phase}}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        page = {"metadata": {"resourceVersion": "1"}, "items": [job]}
        self.wfile.write(json.dumps(page).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def kubeconfig(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Jobs) as server:
        threading.Thread(target=server.serve_forever).start()
        address = f"http://127.0.0.1:{server.server_port}"
        config = {
            "clusters": [{"name": "test", "cluster": {"server": address}}],
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "current-context": "test",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        yield str(tmp_path / "kubeconfig")
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "code", "lines"),
    [
        ("demo", 1, ["EncodeJob demo: Succeeded", "TrainJob demo: Failed"]),
        ("encjob/demo", 0, ["EncodeJob demo: Succeeded"]),
        ("trainjob.stoker.dev/demo", 1, ["TrainJob demo: Failed"]),
        ("pod/demo", 1, ["There is no job pod/demo in default"]),
    ],
)
def test_a_job_is_named_as_for_kubectl(kubeconfig, name, code, lines):
    result = CliRunner().invoke(app, ["watch", name, "--kubeconfig", kubeconfig])
    assert (result.exit_code, result.output.splitlines()) == (code, lines)
