"""An encoded dataset, as a job's `diffusion.datasets` names it."""

import logging
import time
from contextlib import suppress
from functools import cache
from typing import Any

from stoker_api import diffusion as api
from stoker_api.protocol import BadInput
from stoker_worker.dataset import Dataset
from stoker_worker.dataset.descriptor import DESCRIPTOR, read_descriptor
from stoker_worker.weights.network import Network

log = logging.getLogger(__name__)

_CHANGE_CHECK_SECONDS = 10


class Encoding:
    """What an entry of `diffusion.datasets` was encoded with, or will be."""

    def __init__(
        self,
        spec: api.DatasetEntry,
        name: str,
        model: dict[str, Any],
        networks: dict[str, Network] | None = None,
    ) -> None:
        """One that is yet to be encoded gives its `networks`, since `model` has no sketches."""
        self.spec, self.name = spec, name
        self.model = model  # `Encoder.describe()`
        self._networks = networks or {}

    def is_encoded_by(self, field: str, network: Network) -> bool:
        """Whether the part that a manifest's field names has these weights."""
        if own := self._networks.get(field):
            return own.digest == network.digest or network.matches(own.describe())
        return network.matches(self.model["parts"][field])

    @property
    def is_paired(self) -> bool:
        return self.spec.condition_stream is not None


class TrainingSet(Encoding):
    """One entry of `diffusion.datasets`, with its rows."""

    def __init__(self, spec: api.DatasetEntry) -> None:
        assert spec.path, "the operator puts a path in place of encodeJob"
        self.dataset = Dataset(spec.path)
        super().__init__(spec, spec.path, self.dataset.descriptor.model)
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
                    "that it began with, but needs training.allowDataChange to resume",
                    self.name,
                )
