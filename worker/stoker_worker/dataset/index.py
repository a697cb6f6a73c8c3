"""The index: what became of every sample, what it was made from, and where its rows are.

It is gzipped JSON Lines with one `Part` to a line, so it streams in little memory.
"""

import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import xxhash
from pydantic import TypeAdapter

from stoker_api.protocol import BadInput
from stoker_worker.storage import Buffer, Store

SampleOutcome = Literal["encoded", "skipped", "failed"]


@dataclass(slots=True, kw_only=True)
class Row:
    """One encoded picture or clip."""

    at: int = 0  # its row group in the part's file
    chunk: int | None = None
    resolution: int = 0  # only if the sample is there at several
    crop: int = 0
    flip: bool = False
    width: int
    height: int
    frames: int = 1
    padded: bool = False  # its last frame was repeated
    source: tuple[int, int]  # the upright source's width and height
    box: tuple[int, int, int, int]  # the source's left, top, right and bottom that were kept
    video: bool = False
    start: float = 0.0  # seconds from the video's first frame
    fps: float = 0.0
    alterations: tuple[str, ...] = ()  # what the decoder did beyond cropping and scaling
    picks: str = ""  # a hash of the frames' times, if the model's rate or a pairing chose them
    shape: tuple[int, ...] = ()  # of vae_latent

    def example_id(self, sample_id: str) -> str:
        """Each chunk and each resolution trains on its own, but an image's variants take turns."""
        chunk = "" if self.chunk is None else f"#chunk{self.chunk}"
        return sample_id + chunk + (f"#res{self.resolution}" if self.resolution else "")

    def id(self, sample_id: str) -> str:
        crop = f"#crop{self.crop}" if self.crop else ""
        return self.example_id(sample_id) + crop + ("#flip" if self.flip else "")


@dataclass(slots=True, kw_only=True)
class Media:
    """One stream of one sample, one of its references, or its mask."""

    file: str  # under the source
    version: str  # its size, and its mtime or ETag. While that holds, `hash` is trusted
    hash: str
    blocks: list[tuple[int, int]] = field(default_factory=list)  # what `hash` covers; or all
    key: str  # of the recipe and weights that made the pixel tensors
    rules: str = ""  # the key of the decoder's revision and of the model's frame rate
    rows: list[Row]


@dataclass(slots=True, kw_only=True)
class Record:
    id: str
    stamp: str  # of all that decides the outcome, as far as a listing shows it
    job: str  # the uid of the job that last worked on it
    outcome: SampleOutcome = "encoded"
    file: str = ""  # for a skipped or failed sample: the file at fault, and why
    reason: str = ""
    text: str = ""  # the key of the caption and the weights that made the text tensors
    tokens: int = 0
    later_tokens: list[int] = field(default_factory=list)  # of each caption after the first
    repeats: int = 1  # in each epoch
    caption_file: str = ""
    caption_is_generated: bool = False
    caption_has_lines: bool = False  # several, which were encoded as one caption
    caption_is_cut: bool = False  # it has more tokens than the text encoder takes
    streams: dict[str, Media] = field(default_factory=dict)
    references: list[Media] = field(default_factory=list)  # their latents lie in the sample's row
    mask: Media | None = None

    @property
    def row_count(self) -> int:
        """In each stream."""
        return next((len(media.rows) for media in self.streams.values()), 0)

    @property
    def cause(self) -> str:
        """The reason without its figures, to count like ones together."""
        return re.sub(r"(?<![\w.])\d[\d,.x]*", "N", self.reason)

    def encode(self) -> str:
        return _RECORD.dump_json(self, exclude_defaults=True).decode()

    @staticmethod
    def decode(text: str) -> "Record":
        return _RECORD.validate_json(text)


@dataclass(slots=True)
class File:
    rows: int
    size: int
    hash: str


@dataclass(slots=True)
class Part:
    """Samples that were committed together, in one Parquet file for each stream."""

    name: str
    files: dict[str, File]
    records: list[Record]

    def encode(self) -> bytes:
        return _PART.dump_json(self, exclude_defaults=True)

    @staticmethod
    def decode(line: bytes) -> "Part":
        return _PART.validate_json(line)


_RECORD = TypeAdapter(Record)
_PART = TypeAdapter(Part)


def key_of(*values: str) -> str:
    return xxhash.xxh3_128_hexdigest("\0".join(values).encode(errors="surrogatepass"))


def hash_of(chunks: Iterable[Buffer]) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def write_index(output: Store, key: str, lines: Iterable[bytes]) -> None:
    compressor = zlib.compressobj(level=1, wbits=zlib.MAX_WBITS | 16)  # with gzip's header
    chunks = [compressor.compress(line + b"\n") for line in lines]
    output.write(key, b"".join([*chunks, compressor.flush()]))


def read_index(output: Store, key: str) -> Iterator[Part]:
    try:
        with output.open(key) as stream, gzip.open(stream) as lines:
            yield from map(Part.decode, lines)
    except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error, ValueError) as error:
        raise BadInput(
            "DatasetDamaged",
            f"The index {output.locate(key)} is missing or damaged. Restore it, or delete it "
            "and run the EncodeJob again, which then encodes everything anew.",
        ) from error
