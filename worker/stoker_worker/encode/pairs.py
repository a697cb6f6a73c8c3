"""A sample's streams hold the same ids and shapes, so that one can condition another."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from stoker_worker.dataset.index import Media, Row
from stoker_worker.encode.sample import Excluded
from stoker_worker.media.recipe import Cut, Request


def common_requests(
    requests: dict[str, Request], unchanged: dict[str, Media], probe: Callable[[str], list[Cut]]
) -> tuple[dict[str, Request], dict[str, Media]]:
    """Requests that give every stream the first one's bucket and the shortest one's length, and
    the unchanged streams whose rows already have those."""
    first = next(iter(requests.values()))
    timing = first.timing
    if first.framing.size and (
        not timing or (len(timing.lengths) == 1 and timing.window != "chunk")
    ):
        return requests, unchanged  # only one shape is possible
    probed = {stream: probe(stream) for stream in requests}
    common = common_cuts(probed)
    settled = {}
    for stream, request in requests.items():
        cuts = common[stream]
        framing = replace(request.framing, size=(cuts[0].width, cuts[0].height))
        if request.timing and cuts[0].video:
            lengths = tuple(sorted({cut.frames for cut in cuts}))
            total = sum(cut.frames for cut in cuts)
            request = replace(
                request, timing=replace(request.timing, lengths=lengths), max_frames=total
            )
        settled[stream] = replace(request, framing=framing)
    fitting = {
        s: media for s, media in unchanged.items() if _shapes(media.rows) == _shapes(common[s])
    }
    return settled, fitting


def common_cuts(probed: dict[str, list[Cut]]) -> dict[str, list[Cut]]:
    first = next(iter(probed.values()))[0]
    videos = [cuts for cuts in probed.values() if cuts[0].video]
    shortest = min(videos, key=lambda cuts: sum(cut.frames for cut in cuts), default=[])
    return {
        stream: [
            replace(cut, width=first.width, height=first.height)
            for cut in (shortest if cuts[0].video else cuts)
        ]
        for stream, cuts in probed.items()
    }


def require_alike(streams: dict[str, Media]) -> None:
    """A still image may go with a video, as long as both give the same ids."""
    first, *others = streams.values()
    for other in others:
        ids = [[row.id("") for row in media.rows] for media in (first, other)]
        both_videos = first.rows[0].video and other.rows[0].video
        if ids[0] != ids[1] or (both_videos and _shapes(first.rows) != _shapes(other.rows)):
            reason = f"gives other rows than {first.file}: their kinds or lengths differ"
            raise Excluded("failed", other.file, reason)


def _shapes(rows: Sequence[Row | Cut]) -> list[tuple[int, int, int]]:
    return [(row.frames, row.height, row.width) for row in rows]
