"""Replays a micro-batch's passes as one CUDA graph. A small model's kernels take less time to run
than Python takes to launch them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stoker_worker.train.tasks.seq2seq.packing import Packed, PackedLayout

_MOST_GRAPHS = 96
_MOST_TOKENS = 2**14  # with more, the GPU is the slower side anyway


class Graphs:
    def __init__(self, passes: Callable[[Packed], Tensor], device: torch.device) -> None:
        """`passes` adds to gradients that stay in place, returns the loss, and never syncs."""
        self._passes, self._device = passes, device
        self._graphs: dict[PackedLayout, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self._seen: set[PackedLayout] = set()
        self._pool: Any = None  # one for all graphs, as they never run at once
        self._enabled = True

    def run(self, batch: Packed) -> Tensor:
        layout = batch.layout
        if layout not in self._graphs:
            small = layout.source.tokens + layout.target.tokens <= _MOST_TOKENS
            worthwhile = self._enabled and small and len(self._graphs) < _MOST_GRAPHS
            # The first time runs plainly: it warms the libraries up, and a shape may never recur.
            if not (worthwhile and layout in self._seen):
                self._seen.add(layout)
                return self._passes(batch)
            self._capture(batch)
        graph, values, loss = self._graphs[layout]
        values.copy_(batch.values)
        graph.replay()
        return loss.clone()

    def release(self) -> bool:
        """Give the graphs' memory up for good. False if they held none."""
        held = self._pool is not None
        self._graphs.clear()
        self._pool, self._enabled = None, self._enabled and not held
        return held

    def _capture(self, batch: Packed) -> None:
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph, values = torch.cuda.CUDAGraph(), batch.values.to(self._device)
        # Other threads go on using CUDA meanwhile: NCCL's watchdog, and the checkpoint writer.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            loss = self._passes(Packed(batch.layout, values))
        self._graphs[batch.layout] = graph, values, loss
