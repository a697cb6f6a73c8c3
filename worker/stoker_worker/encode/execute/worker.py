"""One process's share of the plan.

The calling thread drives the device. A feeder claims shards ahead of it, a thread for each decoder
prepares samples, and writers commit shards, so neither decoding nor storage holds the device up.
"""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from stoker_api.protocol import Interrupted, Phase
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.encode.captioner import Captioner
from stoker_worker.encode.execute.claims import Claims
from stoker_worker.encode.execute.device_queue import DeviceQueue
from stoker_worker.encode.execute.prepare import Preparer
from stoker_worker.encode.execute.prepared import Prepared
from stoker_worker.encode.execute.staging import discard_part, stage_part
from stoker_worker.encode.ledger import Ledger, Tally
from stoker_worker.encode.recipe import Recipe
from stoker_worker.media.pool import DecoderPool
from stoker_worker.runtime.process import Process

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.05
_NOTE_SECONDS = 0.5
_WRITERS = 2
_MAX_DECODERS = 32
_QUEUED_SAMPLES = 16  # decoded and waiting, so that batches can form


@dataclass(eq=False)
class _Shard:
    number: int
    samples: list[Prepared]
    finished: list[Prepared] = field(default_factory=list)
    tally: Tally = field(default_factory=Counter)
    noted: int = 0
    dropped: bool = False  # another worker committed it first


class Worker:
    def __init__(
        self,
        recipe: Recipe,
        encoder: Encoder,
        device: DeviceQueue,
        captioner: Captioner | None,
        ledger: Ledger,
        process: Process,
    ) -> None:
        self._device, self._ledger, self._process = device, ledger, process
        self._captioner = captioner
        decoding = recipe.spec.decoding
        # On a CPU the model needs the cores, and is far slower than any decoder.
        spare = process.cores - 1 if process.device.type == "cuda" else process.cores // 4
        self._width = decoding.processes or min(max(2, spare), _MAX_DECODERS)
        self._decoders = DecoderPool(decoding.timeout_seconds, process.reporter.beat)
        self._preparer = Preparer(
            recipe, process, ledger.output, self._decoders, device, captioner, encoder.caption_names
        )
        self._preparers = ThreadPoolExecutor(self._width, "prepare")
        self._writers = ThreadPoolExecutor(_WRITERS, "write")
        self._claims = Claims(ledger, process)
        self._lock = threading.Lock()
        self._nudge = threading.Event()
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._shards: list[_Shard] = []
        self._ahead = self._unwritten = self._encoded = 0
        self._decode_seconds = 0.0
        self._noted_at = 0.0

    def run(self) -> None:
        """Returns when every shard is committed, by whomever, or the run is over."""
        self._process.reporter.phase(Phase.STEP)
        with self._decoders:
            threading.Thread(target=self._guarded, args=(self._feed,), daemon=True).start()
            try:
                while not self._ended.is_set() and not self._process.stop.is_set():
                    is_busy = self._captioner and self._captioner.step()
                    self._device.step(timeout=0 if is_busy else 0.2)
                if not self._ended.is_set():
                    self._save_finished_samples()
                    raise Interrupted
                if self._error:
                    raise self._error
            except OSError:
                if not self._ledger.is_over():  # else the leader was clearing the run away
                    raise
            finally:
                self._ended.set()
                self._device.close()
                if self._captioner:
                    self._captioner.close()
                self._preparers.shutdown(wait=False, cancel_futures=True)
                self._writers.shutdown(wait=False)

    def _guarded(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            work(*arguments)
        except BaseException as error:
            if not self._ended.is_set() and not self._process.stop.is_set():
                self._error = error
                self._end()

    def _end(self) -> None:
        self._ended.set()
        self._device.wake()

    def _feed(self) -> None:
        claims = self._claims
        while not self._ended.is_set() and not self._process.stop.is_set():
            self._nudge.clear()
            shard = None
            if not claims.exhausted:
                shard = claims.fresh() if self._wants_more() else None
            elif not self._shards:
                self._process.reporter.beat()
                shard = claims.overdue(self._sample_seconds(), self._device.load_seconds)
                if claims.all_committed or self._ledger.is_over():
                    return self._end()
            self._keep_in_touch()
            if shard is None:
                self._nudge.wait(_LOOK_SECONDS)
            else:
                self._start(shard)
        return None

    def _wants_more(self) -> bool:
        """Enough to hide decoding; among several workers no more, lest a slow one hoard."""
        wanted = self._width + _QUEUED_SAMPLES
        if self._process.world_size > 1:
            busy = self._device.busy_seconds
            hiding = math.ceil(1.5 * self._decode_seconds / busy) if self._encoded and busy else 1
            latest = len(self._shards[-1].samples) if self._shards else 1
            wanted = min(wanted, max(1 + hiding, latest))
        return self._ahead < wanted and self._unwritten <= _WRITERS

    def _sample_seconds(self) -> float:
        return (self._device.busy_seconds + self._decode_seconds) / max(1, self._encoded)

    def _keep_in_touch(self) -> None:
        """Tell the leader how far each shard is, and drop those that another worker finished."""
        if time.monotonic() - self._noted_at < _NOTE_SECONDS:
            return None
        self._noted_at = time.monotonic()
        if self._shards and self._ledger.is_over():
            return self._end()
        for shard in list(self._shards):
            with self._lock:
                tally = shard.tally.copy()
            if tally.total() == len(shard.samples):
                continue
            if self._claims.exhausted and self._ledger.is_committed(shard.number):
                shard.dropped = True
                self._forget(shard)
                for prepared in shard.samples:
                    prepared.cancel()
            elif tally.total() > shard.noted:
                shard.noted = tally.total()
                self._ledger.note_progress(shard.number, tally)
        return None

    def _start(self, number: int) -> None:
        if samples := self._ledger.samples(number):
            shard = _Shard(number, [Prepared(sample) for sample in samples])
            with self._lock:
                self._shards.append(shard)
                self._ahead += len(samples)
            for prepared in shard.samples:
                self._preparers.submit(self._guarded, self._prepare, shard, prepared)

    def _prepare(self, shard: _Shard, prepared: Prepared) -> None:
        if not shard.dropped:
            self._preparer.prepare(prepared)
        pixels = prepared.pixel_futures
        _after(pixels, partial(self._guarded, self._left_device, prepared))
        everything = [*pixels, *prepared.texts]
        _after(everything, partial(self._guarded, self._finish, shard, prepared))

    def _left_device(self, prepared: Prepared) -> None:
        with self._lock:
            self._ahead -= 1
            self._encoded += prepared.decode_seconds > 0
            self._decode_seconds += prepared.decode_seconds
        self._nudge.set()

    def _finish(self, shard: _Shard, prepared: Prepared) -> None:
        if shard.dropped:
            return
        prepared.conclude()
        outcome = "written" if prepared.job == self._process.job_uid else "reused"
        if problem := prepared.problem:
            outcome = problem.outcome
            log.info("%s %r: %s", outcome.capitalize(), problem.file, problem.reason)
        self._process.reporter.worked(1)
        with self._lock:
            shard.finished.append(prepared)
            shard.tally[outcome] += 1
            if len(shard.finished) == len(shard.samples):
                self._unwritten += 1
                self._writers.submit(self._guarded, self._commit, shard)

    def _commit(self, shard: _Shard) -> None:
        with self._process.reporter.stage("write"):
            part = stage_part(self._ledger, shard.samples, self._process.job_uid)
            if self._ledger.is_over() or not self._ledger.commit(shard.number, part):
                discard_part(self._ledger, part)
        with self._lock:
            self._unwritten -= 1
        self._forget(shard)
        self._process.reporter.beat()

    def _forget(self, shard: _Shard) -> None:
        with self._lock:
            self._shards = [other for other in self._shards if other is not shard]
        self._nudge.set()

    def _save_finished_samples(self) -> None:
        self._process.reporter.phase(Phase.SAVE)
        self._preparers.shutdown(wait=False, cancel_futures=True)
        while self._device.step(timeout=0, clips=False):
            pass
        self._writers.shutdown()
        for shard in self._shards:
            if finished := list(shard.finished):
                part = stage_part(self._ledger, finished, self._process.job_uid)
                self._ledger.save_unfinished(shard.number, part)


def _after(futures: list[Future[Any]], callback: Callable[[], None]) -> None:
    waiting, lock = len(futures), threading.Lock()

    def one_done(_: object) -> None:
        nonlocal waiting
        with lock:
            waiting -= 1
            last = not waiting
        if last:
            callback()

    for future in futures:
        future.add_done_callback(one_done)
    if not futures:
        callback()
