"""A sample's streams hold the same ids, shapes and moments, so that one can condition another."""

import math
from dataclasses import replace
from functools import partial

from stoker_worker.dataset.index import Media, Row
from stoker_worker.media import geometry
from stoker_worker.media.pool import DecoderPool
from stoker_worker.media.request import Pairing, Request, Timing
from stoker_worker.sources.sample import Excluded, SourcePath, ask_decoder


def common_requests(
    requests: dict[str, Request], files: dict[str, SourcePath], decoders: DecoderPool
) -> dict[str, Request]:
    """Requests that give every stream the first one's bucket, and every video one clock.

    The shortest video comes first, so that it is the one named if the sample is too short.
    """
    first = next(iter(requests.values()))
    framing, timing = first.framing, first.timing
    if len(requests) == 1 or (framing.size and not timing):
        return requests
    surveys = {s: ask_decoder(files[s], partial(decoders.survey, r)) for s, r in requests.items()}
    source = next(iter(surveys.values())).size
    size = framing.size or geometry.bucket(source, framing.resolution, framing.multiple_of)
    requests = {s: replace(r, framing=replace(framing, size=size)) for s, r in requests.items()}
    rates = {stream: survey.fps for stream, survey in surveys.items() if survey.fps}
    if not timing or len(rates) < 2:
        return requests

    # No stream is asked for frames that the slowest lacks, unless the job names a higher rate.
    fps = max(min(rates.values()), timing.fps or 0)
    longest = Pairing(fps, _seconds_needed(timing, fps))
    seconds = {
        s: ask_decoder(files[s], partial(decoders.measure, replace(requests[s], pairing=longest)))
        for s in rates
    }
    shared = min(seconds.values())
    for stream, own in seconds.items():
        pairing = Pairing(fps, shared, is_longer=round(own * fps) > round(shared * fps))
        requests[stream] = replace(requests[stream], pairing=pairing)
    return dict(sorted(requests.items(), key=lambda item: seconds.get(item[0], math.inf)))


def _seconds_needed(timing: Timing, fps: float) -> float:
    """How far a window can reach into a video, so that the rest of it need not be read."""
    clips = {"head": 1, "chunk": timing.max_chunks}.get(timing.window)
    slowest = min(fps, timing.fps or timing.max_fps or fps)
    return (clips * timing.lengths[-1] + 1) / slowest if clips else math.inf


def require_alike(streams: dict[str, Media]) -> None:
    """A still image may go with a video, as long as both give the same ids."""
    first, *others = streams.values()
    for other in others:
        ids = [[row.id("") for row in media.rows] for media in (first, other)]
        both_videos = first.rows[0].video and other.rows[0].video
        if ids[0] != ids[1] or (both_videos and _shapes(first.rows) != _shapes(other.rows)):
            reason = f"gives other rows than {first.file}: their kinds or lengths differ"
            raise Excluded("failed", other.file, reason)


def _shapes(rows: list[Row]) -> list[tuple[int, int, int]]:
    return [(row.frames, row.height, row.width) for row in rows]
