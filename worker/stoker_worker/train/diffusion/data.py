"""A job's datasets as one numbered list of samples, some of them held out."""

import logging
import time
from bisect import bisect_right
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from stoker_api import diffusion as api
from stoker_api.protocol import BadInput
from stoker_worker.dataset import Dataset, Example, Variant
from stoker_worker.dataset.descriptor import DESCRIPTOR, read_descriptor
from stoker_worker.models.family import Tensors
from stoker_worker.train.batches import keyed_seed

log = logging.getLogger(__name__)

_KEPT_BYTES = 256 * 2**20  # datasets this small are read once; larger ones stream
_CHANGE_CHECK_SECONDS = 10


class Source:
    """One entry of `diffusion.datasets`."""

    def __init__(self, spec: api.Dataset) -> None:
        assert spec.path, "the operator puts a path in place of encodeJob"
        self.spec, self.name = spec, spec.path
        self.dataset = Dataset(spec.path)
        self.model = self.dataset.descriptor.model
        self.examples = self.dataset.examples(spec.stream)
        if not self.examples:
            message = f"The dataset {self.name} has no samples. Its report.jsonl says why."
            raise BadInput("DatasetEmpty", message)
        self.conditions = self.dataset.examples(spec.condition_stream) if self.is_paired else None
        self.empty_caption = self.dataset.empty_caption()
        self.read = self.dataset.read  # callers leave the tensors as they are: they may be cached
        self._entry = self.dataset.store.stat(DESCRIPTOR)
        self._next_check = time.monotonic() + _CHANGE_CHECK_SECONDS

    @property
    def is_paired(self) -> bool:
        return self.spec.condition_stream is not None

    @property
    def size_in_bytes(self) -> int:
        return sum(file.size for file in self.dataset.descriptor.files)

    def keep_in_memory(self) -> None:
        rows = cache(lambda key, at: self.dataset.read(variants[key, at]))
        examples = self.examples + (self.conditions or [])
        variants = {(v.key, v.row.at): v for example in examples for v in example.variants}
        self.read = lambda variant: rows(variant.key, variant.row.at)

    def notice_change(self) -> None:
        """Rows never change in place, so the run stays true for as long as its files are there."""
        if time.monotonic() < self._next_check:
            return
        self._next_check = time.monotonic() + _CHANGE_CHECK_SECONDS
        with suppress(OSError):  # reading a row will tell whether storage is really gone
            entry, self._entry = self._entry, self.dataset.store.stat(DESCRIPTOR)
            if entry == self._entry:
                return
            now = read_descriptor(self.dataset.store)
            if now is None or now.digest != self.dataset.descriptor.digest:
                log.warning(
                    "The dataset %s changed under this run. Training goes on with the samples "
                    "that it began with, but cannot resume after a restart",
                    self.name,
                )


class Sample(NamedTuple):
    source: Source
    position: int  # among the source's examples
    repeat: int

    @property
    def example(self) -> Example:
        return self.source.examples[self.position]

    def variant(self, epoch: int) -> int:
        """An image's crops and flips take turns, from a start of its own."""
        turn = keyed_seed(self.example.id) + epoch * self.source.spec.repeats + self.repeat
        return turn % len(self.example.variants)

    def read(self, variant: int) -> tuple[Variant, Tensors, Tensors | None]:
        """A row, its tensors, and those of its pair in the condition stream."""
        source, chosen = self.source, self.example.variants[variant]
        source.notice_change()
        pair = source.conditions and source.conditions[self.position].variants[variant]
        return chosen, source.read(chosen), source.read(pair) if pair else None


class Data:
    """Samples below `size` are for training. The held-out ones follow them."""

    def __init__(self, spec: api.DiffusionSpec, seed: int) -> None:
        self.sources = [Source(each) for each in spec.datasets]
        if sum(source.size_in_bytes for source in self.sources) <= _KEPT_BYTES:
            for source in self.sources:
                source.keep_in_memory()
        held = self._held_out_files(spec.validation_fraction, seed)

        def positions(source: Source, is_held: bool) -> list[int]:
            examples = enumerate(source.examples)
            return [at for at, example in examples if (_file_of(example) in held) == is_held]

        self._runs = [(each, positions(each, False), each.spec.repeats) for each in self.sources]
        self._runs += [(each, positions(each, True), 1) for each in self.sources]
        self._starts = [0, *accumulate(len(run) * repeats for _, run, repeats in self._runs)]
        self.size = self._starts[len(self.sources)]
        self.held_out = range(self.size, self._starts[-1])

    def __getitem__(self, number: int) -> Sample:
        run = bisect_right(self._starts, number) - 1
        source, positions, _ = self._runs[run]
        repeat, place = divmod(number - self._starts[run], len(positions))
        return Sample(source, positions[place], repeat)

    @property
    def identity(self) -> list[dict[str, Any]]:
        """By content, so that a dataset may move."""
        return [
            source.spec.model_copy(update={"path": None, "encode_job": None}).to_dict()
            | {"digest": source.dataset.descriptor.digest}
            for source in self.sources
        ]

    def _held_out_files(self, fraction: float, seed: int) -> set[str]:
        """By file: no other chunk, size or repeat of a held-out sample may be trained on."""
        if not fraction:
            return set()
        files = {_file_of(example) for source in self.sources for example in source.examples}
        count = max(1, round(fraction * len(files)))
        if count >= len(files):
            raise BadInput(
                "DatasetEmpty",
                f"diffusion.validationFraction holds out all {len(files)} samples. Lower it.",
            )
        return set(sorted(files, key=lambda file: keyed_seed(seed, "held out", file))[:count])


def _file_of(example: Example) -> str:
    is_chunk = example.variants[0].row.chunk is not None
    return example.id.rpartition("#")[0] if is_chunk else example.id
