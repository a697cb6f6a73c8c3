"""The device's queue: clips of one shape, and captions, go through the models in batches."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker_api.protocol import BadInput, Phase
from stoker_worker.dataset.parquet import StoredTensor, StoredTensors
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.encode.recipe import Recipe
from stoker_worker.media.request import Unusable
from stoker_worker.runtime.device import is_out_of_memory
from stoker_worker.runtime.process import Process

log = logging.getLogger(__name__)

_BATCH_PIXELS = {"cuda": 4_500_000, "cpu": 2**17}  # larger batches are no faster
_MAX_BATCH = 32
_QUEUED_BYTES = 512 * 2**20
_QUEUED_CLIPS = 64
_CAPTION_WAIT_SECONDS = 0.5  # for others to share its batch, while there are clips to do
_POLL_SECONDS = 0.002
_HOPELESS_AFTER = 8

Guard = Callable[[], AbstractContextManager[None]]


@dataclass(eq=False)
class _Item:
    content: Any  # a caption, or uint8 pixels [T, H, W, 3]
    kind: tuple[int, ...]  # the pixels' shape; empty for a caption
    guard: Guard | None  # with one, it goes alone, and inside that
    references: Sequence[torch.Tensor] = ()  # that a caption's encoder sees; it then goes alone
    future: Future[StoredTensors] = field(default_factory=Future)
    since: float = field(default_factory=time.monotonic)

    @property
    def part(self) -> str:
        return "pixels" if self.kind else "text"

    @property
    def shares(self) -> bool:
        """Whether it may be in a batch with others."""
        return not self.guard and not self.references


class _Launched(NamedTuple):
    items: list[_Item]
    results: list[dict[str, torch.Tensor]]  # on the host, once `ready` has happened
    finite: torch.Tensor
    ready: Any
    fp32: bool


class DeviceQueue:
    """Any thread adds work, and one calls `step`. On a GPU each batch is launched before the one
    before it is collected, so the device never waits for Python."""

    def __init__(self, encoder: Encoder, process: Process, recipe: Recipe) -> None:
        self._encoder, self._process = encoder, process
        self._dtypes = {"pixels": recipe.pixel_dtype, "text": recipe.text_dtype}
        self._on_gpu = process.device.type == "cuda"
        self._clips: list[_Item] = []
        self._captions: list[_Item] = []
        self._changed = threading.Condition()
        self._limits: dict[tuple[int, ...], int] = {}  # lowered by running out of memory
        self._loaded: set[str] = set()
        self._launched: dict[str, _Launched] = {}  # for each part
        # Text encoders launch slowly and wait for their stream, which must not hold up the VAE.
        self._text_stream = torch.cuda.Stream(process.device, priority=-1) if self._on_gpu else None
        self._fitted = self._overflowed = 0
        self._closed = False
        self.load_seconds = self.busy_seconds = 0.0

    def add_clip(self, pixels: np.ndarray, guard: Guard | None = None) -> Future[StoredTensors]:
        """Waits while the queue is full. A future may hold Unusable."""
        with self._changed:
            self._changed.wait_for(self._has_room)
        alone = self._limit(pixels.shape) == 1
        content = self._stack([pixels])[0] if self._on_gpu and alone else torch.from_numpy(pixels)
        return self._add(self._clips, _Item(content, pixels.shape, guard))

    def add_caption(
        self, caption: str, guard: Guard | None = None, references: Sequence[np.ndarray] = ()
    ) -> Future[StoredTensors]:
        pictures = [torch.from_numpy(each) for each in references]
        return self._add(self._captions, _Item(caption, (), guard, pictures))

    def step(self, timeout: float, *, clips: bool = True) -> bool:
        """Encode one batch, waiting at most `timeout` for one. False if there was nothing to do."""
        items = self._take(0 if self._launched else timeout, clips)
        if items:
            self._load(items[0].part)
        elif not self._launched:
            return False
        start = time.monotonic()
        if items and (items[0].guard or not self._on_gpu):
            self._collect()
            with (items[0].guard or nullcontext)():
                self._launch(items)
                self._collect()
        elif items:
            self._launch(items)
            self._collect(wait=False)
        else:
            self._collect(wait=False)
            with self._changed:  # not for the device, so that new work is launched as it comes
                if self._launched and not self._clips:
                    self._changed.wait(_POLL_SECONDS)
        self.busy_seconds += (seconds := time.monotonic() - start)
        self._process.reporter.add_stage("encode", seconds)
        if items:
            self._process.reporter.beat()
        return True

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        """Nobody waits for room any longer."""
        self._closed = True
        self.wake()

    def _has_room(self) -> bool:
        queued = sum(item.content.nbytes for item in self._clips)
        return self._closed or (queued < _QUEUED_BYTES and len(self._clips) < _QUEUED_CLIPS)

    def _add(self, queue: list[_Item], item: _Item) -> Future[StoredTensors]:
        with self._changed:
            queue.append(item)
            self._changed.notify_all()
        return item.future

    def _limit(self, kind: tuple[int, ...]) -> int:
        pixels = kind[0] * kind[1] * kind[2] if kind else 1
        fitting = max(1, min(_MAX_BATCH, _BATCH_PIXELS[self._process.device.type] // pixels))
        return self._limits.get(kind, fitting)

    def _take(self, timeout: float, clips: bool) -> list[_Item]:
        with self._changed:
            if not self._captions and not self._clips and timeout:
                with self._process.reporter.stage("data"):
                    self._changed.wait(timeout)
            for queue in (self._captions, self._clips):
                queue[:] = [item for item in queue if not item.future.cancelled()]
            queue = (
                self._clips
                if clips and self._clips and not self._captions_due()
                else self._captions
            )
            items = queue[:1]
            if items and items[0].shares:
                alike = [item for item in queue if item.kind == items[0].kind and item.shares]
                count = min(len(alike), self._limit(items[0].kind))
                # Powers of two, since cuDNN tunes itself again for every new batch size.
                items = alike[: 2 ** (count.bit_length() - 1) if items[0].kind else count]
            queue[:] = [item for item in queue if item not in items]
            self._changed.notify_all()
        return [item for item in items if item.future.set_running_or_notify_cancel()]

    def _captions_due(self) -> bool:
        waited = time.monotonic() - self._captions[0].since if self._captions else 0
        return waited > _CAPTION_WAIT_SECONDS or len(self._captions) >= _MAX_BATCH

    def _load(self, part: str) -> None:
        if part not in self._loaded:
            start, reporter = time.monotonic(), self._process.reporter
            name = "the VAE" if part == "pixels" else "the text encoder"
            log.info("Loading %s", name)
            reporter.phase(Phase.LOAD, f"Loading {name}")
            (self._encoder.load_pixels if part == "pixels" else self._encoder.load_text)()
            if self._on_gpu:  # the weights were copied on another stream than may read them
                torch.cuda.synchronize(self._process.device)
            reporter.phase(Phase.STEP)
            self._loaded.add(part)
            self.load_seconds += time.monotonic() - start

    def _launch(self, items: list[_Item], fp32: bool = False) -> None:
        try:
            aside = self._on_gpu and items[0].part == "text"
            with torch.cuda.stream(self._text_stream) if aside else nullcontext():
                launched = self._encode(items, fp32)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        else:
            self._fitted += bool(items[0].kind)
            earlier = self._launched.get(items[0].part)
            self._launched[items[0].part] = launched
            if earlier:
                self._deliver(earlier)
            return
        # Outside the handler, whose traceback keeps the failed batch's tensors alive.
        self._shrink(items, fp32)

    def _shrink(self, items: list[_Item], fp32: bool) -> None:
        if self._on_gpu:
            torch.cuda.empty_cache()
        if half := len(items) // 2:
            log.info("Out of memory with a batch of %d: going on with %d", len(items), half)
            self._limits[items[0].kind] = half
            self._launch(items[:half], fp32)
            self._launch(items[half:], fp32)
            return
        self._overflowed += 1
        reason = "the device ran out of memory on it alone: lower size or video.frames"
        if self._overflowed >= _HOPELESS_AFTER and not self._fitted:
            raise BadInput("OutOfMemory", f"No sample fits: {reason}, or use a larger device.")
        items[0].future.set_exception(Unusable(reason))

    def _encode(self, items: list[_Item], fp32: bool) -> _Launched:
        contents = [item.content for item in items]
        if items[0].kind:
            batch = contents[0][None] if len(items) == 1 else self._stack(contents)
            tensors = self._encoder.encode_pixels(batch, fp32=fp32)
            results = [{name: t[at] for name, t in tensors.items()} for at in range(len(items))]
        else:
            captions = sorted(set(contents), key=lambda caption: (len(caption), caption))
            rows = self._encoder.encode_captions(captions, fp32, items[0].references)
            encoded = dict(zip(captions, rows, strict=True))
            results = [encoded[caption] for caption in contents]
        dtype = self._dtypes[items[0].part]
        results = [{name: _as_stored(t, dtype) for name, t in r.items()} for r in results]
        finite = torch.stack([t.isfinite().all() for result in results for t in result.values()])
        finite = finite.view(len(items), -1).all(1).to("cpu", non_blocking=True)
        results = [{name: t.to("cpu", non_blocking=True) for name, t in r.items()} for r in results]
        ready = None
        if self._on_gpu:
            ready = torch.cuda.Event(blocking=True)  # leaves its core to the decoders
            ready.record()
        return _Launched(items, results, finite, ready, fp32)

    def _stack(self, clips: list[Any]) -> torch.Tensor:
        """Into pinned memory, from which a GPU reads while Python goes on."""
        with torch.cuda.device(self._process.device) if self._on_gpu else nullcontext():
            shape = (len(clips), *clips[0].shape)
            batch = torch.empty(shape, dtype=torch.uint8, pin_memory=self._on_gpu)
        np.stack(clips, out=batch.numpy())  # torch's copy would start threads of its own
        return batch

    def _collect(self, *, wait: bool = True) -> None:
        for part in ("text", "pixels"):
            while (launched := self._launched.get(part)) and (wait or launched.ready.query()):
                self._deliver(self._launched.pop(part))

    def _deliver(self, launched: _Launched) -> None:
        if launched.ready:
            launched.ready.synchronize()
        outcomes = zip(launched.items, launched.results, launched.finite.tolist(), strict=True)
        for item, result, finite in outcomes:
            if finite:
                item.future.set_result({name: StoredTensor.of(t) for name, t in result.items()})
            elif not launched.fp32:
                self._launch([item], fp32=True)
            else:
                what = "latent" if item.kind else "text embedding"
                stored = self._dtypes[item.part].replace("auto", "float32")
                reason = f"its {what} is not finite as {stored}, even when encoded in fp32"
                item.future.set_exception(Unusable(reason))


def _as_stored(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    keeps = dtype == "auto" or not tensor.is_floating_point()
    return (tensor if keeps else tensor.to(getattr(torch, dtype))).contiguous()
