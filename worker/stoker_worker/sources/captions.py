"""A sample's caption, from whichever place holds it."""

import json
from collections.abc import Callable
from typing import Any

from stoker_api.encode import Caption
from stoker_worker.media.location import open_location
from stoker_worker.media.request import Unusable
from stoker_worker.sources.sample import Excluded, Sample, SourcePath, printable
from stoker_worker.sources.tables import decode_text, lookup
from stoker_worker.storage import Store

_MAX_FILE_BYTES = 16 * 2**20
# Far more than any text encoder reads. A tokenizer takes 300 bytes of memory for each character.
_MAX_CHARACTERS = 100_000
_MAX_LINES = 64  # each one's tensors lie in the sample's row


def caption_of(
    sample: Sample,
    options: Caption,
    source: Store,
    generated: Callable[[], str | None] = lambda: None,
) -> str:
    """With its prefix, which several captions each have. Raises Excluded.

    For a sample that has none, `generated` gives the location of a file with one.
    """
    text = sample.caption
    if sample.caption_file:
        text, lacking = _read(_file_of(sample), options.key, source)
        if not text:
            without_caption(options, sample.files[0].path, lacking)
    if not text and options.generate and (file := generated()):
        text, lacking = _read(SourcePath(file, ""), None, source)
        if not text:
            without_caption(options.model_copy(update={"generate": None}), file, lacking)
    if len(text) > _MAX_CHARACTERS:
        reason = f"its caption has {len(text):,} characters, over the limit of {_MAX_CHARACTERS:,}"
        raise Excluded(
            "failed", sample.caption_file or sample.files[0].path, f"{reason}: shorten it"
        )
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if lines and (options.per_line or sample.per_line):
        if len(lines) > _MAX_LINES:
            reason = f"it has {len(lines):,} captions, over the limit of {_MAX_LINES}"
            raise Excluded("failed", sample.caption_file or sample.files[0].path, reason)
        prefix = options.prefix.replace("\n", " ")
        return printable("\n".join((prefix + line).strip() for line in lines))
    return printable((options.prefix + text).replace("\r\n", "\n").strip())


def variants_of(caption: str, sample: Sample, options: Caption) -> list[str]:
    """The captions that take turns, given what `caption_of` returned."""
    return caption.split("\n") if options.per_line or sample.per_line else [caption]


def caption_in(file: SourcePath, options: Caption, source: Store) -> str:
    """What a caption's file gives now. Raises Unusable."""
    try:
        sample = Sample(file.path, "", [file], caption_file=file.path, caption_version=file.version)
        return caption_of(sample, options, source)
    except Excluded as problem:
        raise Unusable(problem.reason) from None


def without_caption(options: Caption, file: str, why: str) -> None:
    """Raises Excluded, unless such a sample is to be encoded."""
    if options.missing != "empty" and not options.generate:
        outcome: Any = "skipped" if options.missing == "skip" else "failed"
        cure = "add one, or set source.caption.missing: empty"
        raise Excluded(outcome, file, f"missing caption ({why}): {cure}")


def _file_of(sample: Sample) -> SourcePath:
    return SourcePath(sample.caption_file, sample.caption_version)


def _read(file: SourcePath, key: str | None, source: Store) -> tuple[str, str]:
    """The caption, and what to say if it is blank."""
    path = file.path
    try:
        with open_location(file.location(source)) as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise Excluded("failed", path, f"the caption file is over {_MAX_FILE_BYTES:,} bytes")
        text = decode_text(data).strip()
        if key is None or not text:
            return text, "its file is blank"
        value = lookup(json.loads(text), key)
    except UnicodeError:
        raise Excluded("failed", path, "the caption is not UTF-8: save it again as UTF-8") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise Excluded("failed", path, f"the caption file is not valid JSON: {error}") from None
    except (FileNotFoundError, PermissionError) as error:
        raise Excluded("failed", path, f"the caption cannot be read: {error}") from None
    if isinstance(value, list | dict):
        inner = next(iter(value), "") if isinstance(value, dict) else 0
        raise Excluded("failed", path, f"{key} holds several values: name one, as in {key}.{inner}")
    return "" if value is None else str(value).strip(), f"its JSON has no text under {key}"
