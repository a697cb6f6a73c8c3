"""Serves the metrics, and beside them the report, whose text no metric could carry."""

import json
import socket
import threading
from contextlib import suppress
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from prometheus_client import generate_latest

from stoker_agent.metrics import registry
from stoker_agent.supervisor import Supervisor
from stoker_api.protocol import HEALTH_PATH, METRICS_PATH, REPORT_PATH, Report

_LONGEST_WAIT_SECONDS = 60


def encode(report: Report) -> bytes:
    return json.dumps(asdict(report), ensure_ascii=False).encode(errors="replace")


def serve(supervisor: Supervisor, port: int, *, loopback_only: bool) -> None:
    """Start answering, in the background."""
    metrics = registry(supervisor)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True
        timeout = 2 * _LONGEST_WAIT_SECONDS

        def handle(self) -> None:
            with suppress(ConnectionError):
                super().handle()

        def do_GET(self) -> None:
            url = urlsplit(self.path)
            query = parse_qs(url.query)
            wait = query.get("wait", ["0"])[0]
            if url.path == METRICS_PATH:
                names = query.get("name[]")
                text = generate_latest(metrics.restricted_registry(names) if names else metrics)
                self._answer("text/plain; version=0.0.4; charset=utf-8", text)
            elif url.path == REPORT_PATH and wait.isdecimal():
                seconds = min(int(wait), _LONGEST_WAIT_SECONDS)
                report = supervisor.next_report(query.get("since", [""])[0], seconds)
                self._answer("application/json", encode(report))
            elif url.path == HEALTH_PATH:
                self._answer("text/plain", b"ok\n")
            else:
                self.send_error(404)

        def log_message(self, *_: object) -> None:
            pass

        def _answer(self, content_type: str, body: bytes) -> None:
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    if loopback_only:
        listener = socket.create_server(("127.0.0.1", port))
    elif socket.has_dualstack_ipv6():
        listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        listener = socket.create_server(("", port))
    server = ThreadingHTTPServer(("", port), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, daemon=True).start()
