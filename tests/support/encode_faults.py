"""Faults for EncodeJobs: `Workers(setup=...)` functions, and a proxy before the S3 server."""

import errno
import http.client
import itertools
import os
import random
import signal
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.encode.execute import claims, device_queue
from stoker_worker.storage import LocalStore
from support.encoding import picture

_CHANGES = ("write", "create", "move", "delete", "delete_tree")


def before(owner, method, hook, patch=setattr):
    """Call `hook` with each call's arguments, and then the method."""
    real = getattr(owner, method)

    def hooked(self, *arguments, **options):
        hook(*arguments)
        return real(self, *arguments, **options)

    patch(owner, method, hooked)


def impatient(rank):
    claims.START_GRACE_SECONDS = 0


def die_at_change(victim, number, rank):
    """SIGKILL one rank just before its `number`th change to storage."""
    changes = itertools.count()

    def hook(*_):
        if rank == victim and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    for method in _CHANGES:
        before(LocalStore, method, hook)


def freeze_at(victim, method, text, flag, rank):
    """SIGSTOP one rank, once, just before it changes a key that holds `text`."""
    impatient(rank)

    lock = threading.Lock()

    def hook(key, *_):
        with lock:
            if text in key and not Path(flag).exists():
                Path(flag).touch()
                signal.raise_signal(signal.SIGSTOP)

    if rank == victim:
        before(LocalStore, method, hook)
    else:  # so that the victim gets its share
        before(Encoder, "load_pixels", lambda: _wait_for(Path(flag)))


def _wait_for(path):
    while not path.exists():
        time.sleep(0.05)


def die_on_photo(number, rank):
    poison = np.asarray(picture(number))

    def hook(pixels):
        if any(np.array_equal(clip[0], poison) for clip in pixels.numpy()):
            os.kill(os.getpid(), signal.SIGKILL)

    before(Encoder, "encode_pixels", hook)


def take_seconds(seconds, rank):
    """Each clip takes at least `seconds[rank]` on the device."""
    before(Encoder, "encode_pixels", lambda pixels: time.sleep(seconds[rank] * len(pixels)))


def simulate_devices(seconds, started, rank):
    """One clip at a time, in just `seconds[rank]`. The first clip anywhere creates `started`."""
    real = Encoder.encode_pixels

    def encode_pixels(self, pixels, fp32=False):
        until = time.monotonic() + seconds[rank]
        with suppress(FileExistsError):
            started.touch(exist_ok=False)
        tensors = real(self, pixels, fp32)
        time.sleep(max(0, until - time.monotonic()))
        return tensors

    Encoder.encode_pixels = encode_pixels
    device_queue._BATCH_PIXELS["cpu"] = 1


def fill_disk_after(writes, patch):
    """From then on, every write fails as it does on a full disk."""
    count = itertools.count()

    def hook(*_):
        if next(count) >= writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before(LocalStore, "write", hook, patch)
    before(LocalStore, "create", hook, patch)


@contextmanager
def s3_proxy(upstream, decide):
    """Yields an address on loopback. `decide(method, path)` says what becomes of each request:
    None, a status to answer with in its place, "lose" to drop its reply, or "hang"."""
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fate = decide(self.command, self.path)
            if fate == "hang":
                closing.wait()
                return None
            if isinstance(fate, int):
                return self.answer(fate, {"Content-Length": "0"}, b"")
            server = http.client.HTTPConnection(urlsplit(upstream).netloc)
            server.request(self.command, self.path, body, dict(self.headers))
            reply = server.getresponse()
            data, headers = reply.read(), dict(reply.getheaders())
            server.close()
            if fate == "lose":
                return self.answer(500, {"Content-Length": "0"}, b"")
            headers.pop("Transfer-Encoding", None)
            return self.answer(reply.status, {"Content-Length": str(len(data))} | headers, data)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

        def answer(self, status, headers, data):
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        def handle(self):
            with suppress(ConnectionError):
                super().handle()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            closing.set()
            server.shutdown()


def flaky(seed, share):
    draws = random.Random(seed)
    return lambda *_: draws.choice([500, 503, "lose"]) if draws.random() < share else None
