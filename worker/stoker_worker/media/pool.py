"""Decoders in processes of their own, so that a file that hangs or crashes one costs only that."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.reduction import recv_handle
from typing import Any, Self

import numpy as np

from stoker_worker.media.pixels import map_pixels
from stoker_worker.media.request import Cut, Digest, Request, Survey, Unusable

# Codecs leak, so a decoder is replaced after this many files.
_FILES_PER_PROCESS = 2000
_START_SECONDS = 300
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKIO_WORKER_THREADS": "1"}
# Keeps freed pictures for the next file: fresh pages cost as much as decoding a JPEG.
_KEEP_MEMORY = {"PILLOW_BLOCKS_MAX": "8"}

OnClip = Callable[[Cut, np.ndarray], None]


class DecoderDied(Unusable):
    """By the file's fault, or because something else killed it."""


class DecoderPool:
    """Each call runs in an idle decoder or a new one, so the callers' threads set the size."""

    def __init__(
        self, timeout_seconds: int, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self._timeout, self._on_progress = timeout_seconds, on_progress
        self._idle: list[_Decoder] = []
        self._all: set[_Decoder] = set()
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            decoders = list(self._all)
        for decoder in decoders:
            decoder.kill()

    def decode(self, request: Request, on_clip: OnClip) -> Digest:
        """The decoder waits while `on_clip` runs. Clips may precede an Unusable."""
        return self._call("decode", request.location, request, on_clip)

    def probe(self, request: Request) -> list[Cut]:
        return self._call("probe", request.location, request)

    def survey(self, request: Request) -> Survey:
        return self._call("survey", request.location, request)

    def measure(self, request: Request) -> float:
        return self._call("measure", request.location, request)

    def hash(self, location: str, blocks: list[tuple[int, int]]) -> str:
        return self._call("hash", location, blocks).hash

    def _call(self, task: str, location: str, argument: Any, on_clip: OnClip | None = None) -> Any:
        decoder, reusable = self._take(), False
        try:
            decoder.send((task, location, argument))
            while True:
                kind, value = decoder.receive(self._timeout)
                self._on_progress()
                if kind == "clip" and on_clip:
                    on_clip(value, decoder.receive_pixels(value))
                    decoder.send(None)
                elif kind != "beat":
                    reusable = True
                    if kind == "error":
                        raise value
                    return value
        finally:
            self._give_back(decoder, reusable)

    def _take(self) -> "_Decoder":
        with self._lock:
            if self._closed:
                raise RuntimeError("the decoders are closed")
            while self._idle:
                if (decoder := self._idle.pop()).is_alive():
                    return decoder
                self._all.discard(decoder)
            decoder = _Decoder()
            self._all.add(decoder)
        try:
            decoder.receive(_START_SECONDS)
        except Unusable as error:  # no file is to blame
            raise RuntimeError(f"A decoder process did not start: {error}") from None
        return decoder

    def _give_back(self, decoder: "_Decoder", reusable: bool) -> None:
        decoder.files += 1
        with self._lock:
            if reusable and decoder.files < _FILES_PER_PROCESS:
                self._idle.append(decoder)
                return
            self._all.discard(decoder)
        decoder.kill()


class _Decoder:
    def __init__(self) -> None:
        self.files = 0
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                # -P: the current folder holds the user's data, not our modules.
                [sys.executable, "-P", "-m", "stoker_worker.media.server", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD | _KEEP_MEMORY,
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: Any) -> None:
        try:
            self._connection.send(message)
        except ConnectionError:
            raise self._died() from None

    def receive(self, timeout_seconds: int) -> tuple[str, Any]:
        # Counted in single seconds, so that time spent frozen is not held against the file.
        if not any(self._connection.poll(1) for _ in range(timeout_seconds + 1)):
            raise Unusable(f"timed out: decoding made no progress for {timeout_seconds} s")
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._died() from None

    def receive_pixels(self, cut: Cut) -> np.ndarray:
        try:
            descriptor = recv_handle(self._connection)
        except (EOFError, ConnectionError):
            raise self._died() from None
        try:
            return map_pixels(descriptor, cut)
        finally:
            os.close(descriptor)

    def kill(self) -> None:
        self._process.kill()
        # One that is stuck in a dead mount cannot be waited for.
        threading.Thread(target=self._process.communicate, daemon=True).start()

    def _died(self) -> DecoderDied:
        return DecoderDied(f"crashed its decoder (exit code {self._process.wait()})")
