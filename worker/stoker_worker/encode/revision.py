"""Whether a stored row is still what its unchanged file gives.

A new revision of the decoder, the model's frame rate and a change to a paired stream each alter
only some files. A decoder marks the cuts that they alter, so the others keep their tensors.
"""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from stoker_worker.dataset.index import Media, Record, Row
from stoker_worker.encode.recipe import Recipe
from stoker_worker.media.alterations import NEW_IN_REVISION_2
from stoker_worker.media.pool import DecoderPool
from stoker_worker.media.request import Cut, Request
from stoker_worker.sources.sample import SourcePath, ask_decoder, printable

_placement = attrgetter("chunk", "crop", "flip", "width", "height", "frames", "padded", "box")


def unchanged_streams(
    recipe: Recipe,
    earlier: Record | None,
    files: dict[str, SourcePath],
    requests: dict[str, Request],
    decoders: DecoderPool,
) -> dict[str, Media]:
    """Those whose file and `Recipe.pixel_key` are the same as before."""

    def is_unchanged(stream: str, media: Media) -> bool:
        file, rehash = (
            files[stream],
            partial(decoders.hash, requests[stream].location, media.blocks),
        )
        is_trusted = (media.file, media.version) == (printable(file.path), file.version)
        return is_trusted or ask_decoder(file, rehash) == media.hash

    return {
        stream: media
        for stream, media in (earlier.streams if earlier else {}).items()
        if stream in files and recipe.would_make(media) and is_unchanged(stream, media)
    }


def same_pixels(row: Row, cut: Cut) -> bool:
    """For a row of an unchanged stream."""
    return _placement(row) == _placement(cut) and revised([row]) == revised([cut])


def revised(rows: Sequence[Row | Cut]) -> str:
    """The rows' marks, for the dataset's digest. Without any it is empty, so a dataset that the
    first revision decoded rightly keeps its digest, and the runs that pin it can resume."""
    marks = [[row.picks, *sorted(NEW_IN_REVISION_2.intersection(row.alterations))] for row in rows]
    return "".join(f" {mark}" for each in marks for mark in each if mark)
