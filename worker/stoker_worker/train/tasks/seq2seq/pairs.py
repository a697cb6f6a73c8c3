"""Reads pairs of texts, turns them into tokens, and says what was lost on the way."""

import logging
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
import xxhash

from stoker_api.protocol import BadInput
from stoker_api.seq2seq import Seq2Seq
from stoker_worker.distributed.group import Group
from stoker_worker.runtime.process import Process
from stoker_worker.sources.tables import HeaderNotFound, TableRow, read_table
from stoker_worker.sources.tables.patterns import canonical, matching_files
from stoker_worker.storage import Store, open_file
from stoker_worker.storage.pins import pinned
from stoker_worker.train.batches import shuffled
from stoker_worker.train.sample_inventory import SampleInventory

log = logging.getLogger(__name__)

_CHUNK_TEXTS = 2048
_CHUNK_CHARACTERS = 2**20
# A tokenizer takes hundreds of bytes for each character, so it is given only the start of a huge
# text. That is many times what the token limit needs, and its tokens are the same.
_CHARACTERS_PER_TOKEN = 32
_LEAST_CHARACTERS = 2**16
_LINES_NAMED = 3


class Cause(Enum):
    EMPTY = "Left out for an empty text"
    LONG_SOURCE = "Cut by seq2seq.maxSourceLength"
    LONG_TARGET = "Cut by seq2seq.maxTargetLength"
    UNKNOWN = "Characters that the tokenizer does not know become its unknown token, in"
    LAYOUT = "The tokenizer drops line breaks or tabs (ByT5's keeps them), in"


class Findings:
    """Tells the user which pairs were left out or altered: one note for each cause."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._found: dict[Cause, list[str]] = defaultdict(list)

    def add(self, cause: Cause, lines: Sequence[str], among: str) -> None:
        """`among` says what the lines were counted in: "20 training sources"."""
        if not lines:
            return
        named = ", ".join(lines[:_LINES_NAMED]) + ", ..." * (len(lines) > _LINES_NAMED)
        self._found[cause].append(f"{len(lines)} of {among} (line {named})")
        topic = f"pairs {cause.name.lower()}"
        self._process.note(topic, f"{cause.value}: {', '.join(self._found[cause])}.")


class Pair(NamedTuple):
    line: int
    source: str
    target: str
    file: str = ""  # only if there are several

    @property
    def place(self) -> str:
        """What follows the word "line" in a message."""
        return f"{self.line} of {self.file}" if self.file else str(self.line)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value}


def read_splits(
    spec: Seq2Seq, seed: int, group: Group, output: Store, findings: Findings
) -> tuple[list[Pair], list[Pair], SampleInventory]:
    """The pairs to train on, those to evaluate on, and a list of both."""

    def files_of(location: str) -> list[str]:
        return matching_files(pinned(location, output, group.process.job_uid), outside=output.url)

    train_files = files_of(spec.train)
    validation_files = files_of(spec.validation) if spec.validation else []
    _require_apart(train_files, validation_files)
    train = _read(spec, train_files, "training", group, findings)
    if validation_files:
        held_out = _read(spec, validation_files, "validation", group, findings)
        both = SampleInventory.of(
            chain(_entries(train, "line"), _entries(held_out, "validation line"))
        )
        return train, held_out, both.holding([False] * len(train) + [True] * len(held_out))
    inventory = SampleInventory.of(_entries(train, "line"))
    if not spec.validation_fraction:
        return train, [], inventory
    count = max(1, round(spec.validation_fraction * len(train)))
    if count >= len(train):
        message = f"seq2seq.validationFraction leaves none of the {len(train)} pairs to train on."
        raise BadInput("NoSamples", f"{message} Lower it, or add pairs.")
    held = set(shuffled(len(train), seed, "validation")[:count].tolist())
    drawn = [index in held for index in range(len(train))]
    inventory = inventory.holding_share(spec.validation_fraction, drawn, output)
    return list(compress(train, ~inventory.held)), list(compress(train, inventory.held)), inventory


def _entries(pairs: Sequence[Pair], place: str) -> Iterator[tuple[str, str, str]]:
    for pair in pairs:
        yield f"{place} {pair.line}", pair.source, f"{place} {pair.source}\0{pair.target}"


def digest(pairs: Sequence[Pair]) -> str:
    """Of the texts alone: the same pairs in another file, or another format, are the same."""
    hashed = xxhash.xxh3_128()
    for _, source, target, _ in pairs:
        hashed.update(f"{len(source)} {len(target)} {source}{target}".encode())
    return hashed.hexdigest()


def _require_apart(train: list[str], validation: list[str]) -> None:
    """Naming the same files twice is a choice. A pattern that also takes the other's is a slip."""
    first, second = set(map(canonical, train)), set(map(canonical, validation))
    if first != second and (shared := first & second):
        raise BadInput(
            "TableInvalid",
            f"seq2seq.train and seq2seq.validation both match {min(shared)}, so the model would "
            "be scored on pairs that it trained on. Narrow the pattern.",
        )


def _read(
    spec: Seq2Seq, files: list[str], name: str, group: Group, findings: Findings
) -> list[Pair]:
    pairs, empty = [], []
    folder = posixpath.commonprefix(files).rpartition("/")[0]
    if len(files) > 1:
        log.info("Reading the %s pairs from %d files in %s", name, len(files), folder)
    for location in files:
        file = location.removeprefix(f"{folder}/") if len(files) > 1 else ""
        group.process.reporter.beat()
        for line, values in _rows(spec, location):
            pair = Pair(line, values[spec.source_column], values[spec.target_column], file)
            try:
                (pair.source + pair.target).encode()
            except UnicodeEncodeError as error:
                message = f"{location} has half of an escaped character in row {line}. Correct it."
                raise BadInput("TableInvalid", message) from error
            if pair.source.strip() and pair.target.strip():
                pairs.append(pair)
            else:
                empty.append(pair.place)
            if line % 100_000 == 0:
                group.process.reporter.beat()
    if not pairs:
        where = files[0] if len(files) == 1 else f"Each of the {len(files)} files in {folder}"
        raise BadInput(
            "NoSamples",
            f"{where} has no row with both a {spec.source_column!r} and a "
            f"{spec.target_column!r}. Check seq2seq.sourceColumn and seq2seq.targetColumn.",
        )
    findings.add(Cause.EMPTY, empty, f"{len(empty) + len(pairs)} {name} rows")
    return pairs


def _rows(spec: Seq2Seq, location: str) -> Iterator[TableRow]:
    columns = [spec.source_column, spec.target_column]
    try:
        yield from read_table(*open_file(location), columns, spec.column_names)
    except HeaderNotFound as error:
        raise BadInput(
            error.reason,
            f"{error.message} Choose two with seq2seq.sourceColumn and targetColumn. If the file "
            f"has no header row, set seq2seq.columnNames: [{', '.join(columns)}].",
        ) from error


class Tokens:
    """Many token sequences in one array."""

    def __init__(self, values: np.ndarray, lengths: np.ndarray) -> None:
        self.values, self.lengths = values, lengths
        self._starts = np.concatenate([[0], lengths.cumsum()])

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self._starts[index] : self._starts[index + 1]]

    def holding(self, token: int | None) -> np.ndarray:
        """The sequences that hold a token."""
        places = np.flatnonzero(self.values == token)
        return np.unique(np.searchsorted(self._starts, places, side="right") - 1)


class Examples:
    """Pairs as tokens. The ranks share the work of making them."""

    def __init__(
        self,
        name: str,
        pairs: Sequence[Pair],
        tokenizer: Any,
        prefix: str,
        limits: tuple[int, int],
        group: Group,
        findings: Findings,
    ) -> None:
        self._name, self._tokenizer, self._group = name, tokenizer, group
        self._findings = findings
        # For scoring, which also takes memory by the character.
        self.pairs = [
            Pair(line, self._clipped(source, limits[0]), self._clipped(target, limits[1]), file)
            for line, source, target, file in pairs
        ]
        self.sources = self._encode("source", [pair.source for pair in pairs], prefix, limits[0])
        self.targets = self._encode("target", [pair.target for pair in pairs], "", limits[1])

    def __len__(self) -> int:
        return len(self.pairs)

    def _places(self, indexes: Iterable[int]) -> list[str]:
        return [self.pairs[index].place for index in indexes]

    def _clipped(self, text: str, limit: int) -> str:
        most = max(_LEAST_CHARACTERS, _CHARACTERS_PER_TOKEN * limit)
        return text[-most:] if self._tokenizer.truncation_side == "left" else text[:most]

    def _encode(self, side: str, texts: list[str], prefix: str, limit: int) -> Tokens:
        group = self._group
        share = slice(*(len(texts) * rank // group.size for rank in (group.rank, group.rank + 1)))
        argument = "text" if side == "source" else "text_target"

        def encode(texts: list[str], **options: Any) -> list[list[int]]:
            options |= {argument: texts, "return_attention_mask": False, "verbose": False}
            return self._tokenizer(**options)["input_ids"]

        values = [np.empty(0, np.int32)]
        uncut_lengths: list[int] = []
        for chunk in _chunks(prefix + self._clipped(text, limit) for text in texts[share]):
            rows = encode(chunk)
            uncut_lengths += map(len, rows)
            # Cut by the tokenizer, which knows the special tokens to keep at either end.
            if long := [index for index, row in enumerate(rows) if len(row) > limit]:
                cut = encode([chunk[index] for index in long], truncation=True, max_length=limit)
                for index, row in zip(long, cut, strict=True):
                    rows[index] = row
            values.append(np.fromiter(chain.from_iterable(rows), np.int32))
            self._group.process.reporter.beat()
        mine = np.concatenate(values), np.array(uncut_lengths, np.int64)
        shares = self._group.meet(mine, "the other ranks to load")
        every_value, uncut = (np.concatenate(parts) for parts in zip(*shares, strict=True))
        tokens = Tokens(every_value, uncut.clip(max=limit))
        if self._group.process.is_leader and len(self):
            self._report(side, texts, tokens, uncut, limit)
        return tokens

    def _report(
        self, side: str, texts: list[str], tokens: Tokens, uncut: np.ndarray, limit: int
    ) -> None:
        among = f"{len(self)} {self._name} {side}s"
        is_clipped = np.array([len(self._clipped(text, limit)) < len(text) for text in texts])
        most = f"over {uncut.max()}" if is_clipped.any() else f"{uncut.max()} at most"
        log.info("%s: %d tokens at the median, %s", among, np.median(uncut), most)
        cause = Cause.LONG_SOURCE if side == "source" else Cause.LONG_TARGET
        cut = self._places(np.flatnonzero((uncut > limit) | is_clipped))
        self._findings.add(cause, cut, f"{among}, to {limit} tokens")
        unknown = self._places(tokens.holding(self._tokenizer.unk_token_id))
        self._findings.add(Cause.UNKNOWN, unknown, among)
        dropped = [mark for mark in "\n\t" if not self._keeps(mark)]
        loses = [any(mark in text.strip() for mark in dropped) for text in texts]
        self._findings.add(Cause.LAYOUT, self._places(np.flatnonzero(loses)), among)

    def _keeps(self, character: str) -> bool:
        tokens = self._tokenizer(f"a{character}b")["input_ids"]
        return character in self._tokenizer.decode(tokens, skip_special_tokens=True)


def _chunks(texts: Iterable[str]) -> Iterator[list[str]]:
    chunk: list[str] = []
    characters = 0
    for text in texts:
        chunk.append(text)
        characters += len(text)
        if len(chunk) == _CHUNK_TEXTS or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
