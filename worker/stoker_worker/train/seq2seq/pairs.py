"""Reads pairs of texts, turns them into tokens, and says what was lost on the way."""

import logging
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import xxhash

from stoker_api.protocol import BadInput
from stoker_api.seq2seq import Seq2Seq
from stoker_worker.storage import open_file
from stoker_worker.tables import read_table
from stoker_worker.train.batches import shuffled
from stoker_worker.train.group import Group

log = logging.getLogger(__name__)

_CHUNK = 2048


class Pair(NamedTuple):
    line: int
    source: str
    target: str


def read_splits(spec: Seq2Seq, seed: int, group: Group) -> tuple[list[Pair], list[Pair]]:
    """The pairs to train on, and those to evaluate on."""
    train = _read(spec, spec.train, group)
    if spec.validation:
        return train, _read(spec, spec.validation, group)
    if not spec.validation_fraction:
        return train, []
    count = max(1, round(spec.validation_fraction * len(train)))
    if count >= len(train):
        message = f"seq2seq.validationFraction leaves none of the {len(train)} pairs to train on."
        raise BadInput("NoSamples", f"{message} Lower it, or add pairs.")
    held = set(shuffled(len(train), seed, "validation")[:count].tolist())
    kept = [pair for index, pair in enumerate(train) if index not in held]
    return kept, [train[index] for index in sorted(held)]


def digest(pairs: Sequence[Pair]) -> str:
    """Of the texts alone: the same pairs in another file, or another format, are the same."""
    hashed = xxhash.xxh3_128()
    for _, source, target in pairs:
        hashed.update(f"{len(source)} {len(target)} {source}{target}".encode())
    return hashed.hexdigest()


def _read(spec: Seq2Seq, location: str, group: Group) -> list[Pair]:
    pairs, empty = [], []
    for line, values in read_table(*open_file(location), [spec.source_column, spec.target_column]):
        pair = Pair(line, values[spec.source_column], values[spec.target_column])
        try:
            (pair.source + pair.target).encode()
        except UnicodeEncodeError as error:
            message = f"{location} has half of an escaped character in row {line}. Correct it."
            raise BadInput("TableInvalid", message) from error
        if pair.source.strip() and pair.target.strip():
            pairs.append(pair)
        else:
            empty.append(line)
        if line % 100_000 == 0:
            group.process.reporter.beat()
    if not pairs:
        raise BadInput(
            "NoSamples",
            f"{location} has no row with both a {spec.source_column!r} and a "
            f"{spec.target_column!r}. Check seq2seq.sourceColumn and seq2seq.targetColumn.",
        )
    if empty and group.process.is_leader:
        left_out = f"{len(empty)} of {len(empty) + len(pairs)} rows"
        log.warning("%s: %s have an empty text and are left out%s", location, left_out, _at(empty))
    return pairs


def _at(lines: Sequence[int]) -> str:
    return f" (line {', '.join(map(str, lines[:5]))}{', ...' if len(lines) > 5 else ''})"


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
    ) -> None:
        self.lines = np.array([pair.line for pair in pairs])
        self._name, self._tokenizer, self._group = name, tokenizer, group
        share = slice(*(len(pairs) * rank // group.size for rank in (group.rank, group.rank + 1)))
        self.sources = self._encode("source", [prefix + p.source for p in pairs[share]], limits[0])
        self.targets = self._encode("target", [p.target for p in pairs[share]], limits[1])

    def __len__(self) -> int:
        return len(self.lines)

    def _encode(self, side: str, texts: list[str], limit: int) -> Tokens:
        argument = "text" if side == "source" else "text_target"

        def encode(texts: list[str], **options: Any) -> list[list[int]]:
            options |= {argument: texts, "return_attention_mask": False, "verbose": False}
            return self._tokenizer(**options)["input_ids"]

        values = [np.empty(0, np.int32)]
        uncut_lengths: list[int] = []
        for start in range(0, len(texts), _CHUNK):
            chunk = texts[start : start + _CHUNK]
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
            self._report(side, tokens, uncut, limit)
        return tokens

    def _report(self, side: str, tokens: Tokens, uncut: np.ndarray, limit: int) -> None:
        texts = f"{len(self)} {self._name} {side}s"
        log.info("%s: %d tokens at the median, %d at most", texts, np.median(uncut), uncut.max())
        if cut := self.lines[uncut > limit].tolist():
            field = f"seq2seq.max{side.title()}Length"
            log.warning(
                "%d of %s are cut to %d tokens, by %s%s", len(cut), texts, limit, field, _at(cut)
            )
        if unknown := self.lines[tokens.holding(self._tokenizer.unk_token_id)].tolist():
            problem = "hold unknown tokens, which the model can neither read nor write"
            log.warning("%d of %s %s%s", len(unknown), texts, problem, _at(unknown))
