"""Reading a complete dataset, as training does."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

from stoker_api.protocol import BadInput
from stoker_worker.dataset.descriptor import DESCRIPTOR, UNNAMED, data_key, read_descriptor
from stoker_worker.dataset.index import Part, Row, read_index
from stoker_worker.dataset.parquet import DamagedFile, RowReader, StoredRow
from stoker_worker.media.request import Framing, Request, Timing
from stoker_worker.storage import open_store

if TYPE_CHECKING:
    import torch

_CACHED_FOOTERS = 256


class Variant(NamedTuple):
    """One row: a clip, or one crop and flip of an image."""

    id: str
    key: str  # its file, under the output
    row: Row  # its width, height, frames, latent shape, source size and crop box

    @property
    def original_size(self) -> tuple[int, int]:
        """Height and width, as SDXL is conditioned on them."""
        return self.row.source[1], self.row.source[0]

    @property
    def crop_top_left(self) -> tuple[int, int]:
        """As SDXL is conditioned on it: in encoded pixels, and after any flip."""
        left, top, right, bottom = self.row.box
        margin = self.row.source[0] - right if self.row.flip else left
        return (
            round(top * self.row.height / (bottom - top)),
            round(margin * self.row.width / (right - left)),
        )


class Example(NamedTuple):
    """What trains once an epoch: an image, a clip, or one chunk of a video."""

    id: str
    tokens: int  # the length of its text_embedding
    variants: list[Variant]  # all of one shape
    references: tuple[tuple[int, ...], ...] = ()  # the shapes of their latents
    later_tokens: tuple[int, ...] = ()  # of each caption after the first
    repeats: int = 1  # in each epoch, as its source's layout asks
    sample_id: str = ""  # which its other chunks and resolutions share


class Dataset:
    """An EncodeJob's output, on a volume or S3. Safe to read from several threads."""

    def __init__(self, location: str, *, must_be_complete: bool = True) -> None:
        self.store = open_store(location)
        descriptor = read_descriptor(self.store)
        if descriptor is None:
            raise BadInput(
                "DatasetNotFound",
                f"{self.store.url} has no {DESCRIPTOR}. Name the output.path of a finished "
                "EncodeJob.",
            )
        if must_be_complete and not descriptor.complete:
            raise BadInput(
                "DatasetIncomplete",
                f"{self.store.url} is incomplete: it is being updated, or its EncodeJob failed. "
                "Let that job finish, or run it again.",
            )
        self.descriptor = descriptor
        self._reader = lru_cache(_CACHED_FOOTERS)(partial(RowReader, self.store))

    def parts(self) -> Iterator[Part]:
        if not self.store.exists(self.descriptor.index):
            latest = read_descriptor(self.store)
            if latest and latest.index != self.descriptor.index:
                raise self._changed(self.descriptor.index)
        return read_index(self.store, self.descriptor.index)

    def examples(self, stream: str | None = None) -> list[Example]:
        """Sorted by id, without reading any row. Every stream has the same ones, in one order."""
        stream = self._stream(stream)
        examples: dict[str, Example] = {}
        for part in self.parts():
            key = data_key(stream, part.name)
            for record in part.records:
                references = tuple(each.rows[0].shape for each in record.references)
                shared = (references, tuple(record.later_tokens), record.repeats, record.id)
                for row in record.streams[stream].rows if record.streams else ():
                    name = row.example_id(record.id)
                    example = examples.setdefault(name, Example(name, record.tokens, [], *shared))
                    example.variants.append(Variant(row.id(record.id), key, row))
        return [examples[name] for name in sorted(examples)]

    def read(self, variant: Variant) -> dict[str, "torch.Tensor"]:
        """A row's tensors by name, in their stored type."""
        tensors = self.read_stored(variant).tensors
        return {name: tensor.to_torch() for name, tensor in tensors.items()}

    def read_stored(self, variant: Variant) -> StoredRow:
        try:
            return self._reader(variant.key).read(variant.row.at)
        except FileNotFoundError as error:  # files never change, but a rerun may remove them
            raise self._changed(variant.key) from error
        except DamagedFile as error:
            raise BadInput(
                "DatasetDamaged",
                f"{error}. Delete that file and run the EncodeJob again, which remakes its rows.",
            ) from error

    def empty_caption(self) -> dict[str, "torch.Tensor"]:
        """The text tensors of "", for caption dropout."""
        from safetensors.torch import load

        return load(self.store.read(str(self.descriptor.empty_caption)))

    def colour_warning(self) -> str | None:
        """For a dataset from before the decoder's second revision, whose faults left no trace."""
        if self.descriptor.recipe.get("decoder_revision", 1) > 1:
            return None
        return (
            f"The dataset {self.store.url} was encoded by Stoker 0.1, and may hold false colours "
            "(from cropped video of over 8 bits, or photos that are not sRGB), clips in slow "
            "motion, or pairs out of step. Run its EncodeJob again, which redoes only such rows."
        )

    def request_like(self, location: str, row: Row) -> Request:
        """Asks a decoder for a file's first row again."""
        recipe = self.descriptor.recipe
        framing = Framing(size=(row.width, row.height), stretch=recipe["size"]["stretch"])
        timing = None
        if recipe["video"]:
            timing = replace(Timing(**recipe["video"]), lengths=(row.frames,), max_chunks=1)
        max_pixels = 2 * row.source[0] * row.source[1] + 2**24
        return Request(location, framing, timing, max_pixels)

    def _changed(self, key: str) -> BadInput:
        return BadInput(
            "DatasetChanged",
            f"{self.store.locate(key)} is gone: the dataset changed while it was being read. "
            "Encode to another output.path while a job trains on this one.",
        )

    def _stream(self, name: str | None) -> str:
        streams = self.descriptor.streams
        if name in streams or (name is None and len(streams) == 1):
            return name or streams[0]
        held = "no named streams" if streams == [UNNAMED] else f"the streams {', '.join(streams)}"
        wrong = f"not {name}" if name else "so name one with `stream`"
        raise BadInput("UnknownStream", f"The dataset at {self.store.url} has {held}, {wrong}.")
