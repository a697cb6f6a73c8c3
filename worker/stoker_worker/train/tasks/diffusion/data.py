"""A job's datasets as one numbered list of samples, some of them held out."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any, NamedTuple

from stoker_api import diffusion as api
from stoker_api.protocol import BadInput
from stoker_worker.dataset import Example, Variant
from stoker_worker.diffusion.training_set import TrainingSet
from stoker_worker.storage import Store
from stoker_worker.train.batches import keyed_seed
from stoker_worker.train.tasks.diffusion.listing import list_samples
from stoker_worker.weights import Tensors

_KEPT_BYTES = 256 * 2**20  # datasets this small are read once; larger ones stream


class NumberedSample(NamedTuple):
    source: TrainingSet
    position: int  # among the source's examples
    repeat: int

    @property
    def example(self) -> Example:
        return self.source.examples[self.position]

    def variant(self, epoch: int) -> int:
        """An image's crops and flips take turns, from a start of its own."""
        return self._turn(epoch) % len(self.example.variants)

    def caption(self, epoch: int) -> int:
        """So do its captions."""
        return self._turn(epoch) % (1 + len(self.example.later_tokens))

    def read(self, variant: int) -> tuple[Variant, Tensors, Tensors | None]:
        """A row, its tensors, and those of its pair in the condition stream."""
        source, chosen = self.source, self.example.variants[variant]
        source.notice_change()
        pair = source.conditions and source.conditions[self.position].variants[variant]
        return chosen, source.read(chosen), source.read(pair) if pair else None

    def _turn(self, epoch: int) -> int:
        repeats = self.source.spec.repeats * self.example.repeats
        return keyed_seed(self.example.id) + epoch * repeats + self.repeat


class Data:
    """Samples below `size` are for training. The held-out ones follow them."""

    def __init__(self, spec: api.DiffusionSpec, seed: int, output: Store) -> None:
        self.sources = [TrainingSet(each) for each in spec.datasets]
        if sum(source.size_in_bytes for source in self.sources) <= _KEPT_BYTES:
            for source in self.sources:
                source.keep_in_memory()
        drawn = self._held_out_files(spec.validation_fraction, seed)
        self.inventory, held = list_samples(self.sources, spec.validation_fraction, drawn, output)

        def positions(source: TrainingSet, is_held: bool) -> list[int]:
            """Ascending. A sample that its source's layout repeats is there as often."""
            return [
                at
                for at, example in enumerate(source.examples)
                if (example.sample_id in held[source]) == is_held
                for _ in range(1 if is_held else example.repeats)
            ]

        self._runs = [(each, positions(each, False), each.spec.repeats) for each in self.sources]
        self._runs += [(each, positions(each, True), 1) for each in self.sources]
        self._starts = [0, *accumulate(len(run) * repeats for _, run, repeats in self._runs)]
        self.size = self._starts[len(self.sources)]
        self.held_out = range(self.size, self._starts[-1])

    def __getitem__(self, number: int) -> NumberedSample:
        run = bisect_right(self._starts, number) - 1
        source, positions, _ = self._runs[run]
        repeat, place = divmod(number - self._starts[run], len(positions))
        position = positions[place]
        repeat = (
            repeat * source.examples[position].repeats + place - bisect_left(positions, position)
        )
        return NumberedSample(source, position, repeat)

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
        files = {example.sample_id for source in self.sources for example in source.examples}
        count = max(1, round(fraction * len(files)))
        if count >= len(files):
            raise BadInput(
                "DatasetEmpty",
                f"diffusion.validationFraction holds out all {len(files)} samples. Lower it.",
            )
        return set(sorted(files, key=lambda file: keyed_seed(seed, "held out", file))[:count])
