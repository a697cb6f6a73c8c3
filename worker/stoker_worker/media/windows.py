"""Which frames of a video make its clips."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any, BinaryIO, NamedTuple, Protocol

from stoker_worker.media.pixels import new_pixel_file
from stoker_worker.media.recipe import MAX_CHUNKS, Cut, Skipped, Timing, Unusable

_MAX_FRAMES = 5_000_000  # two days at 30 a second: past this, the timestamps are broken


class Frame(NamedTuple):
    time: float  # seconds after the first frame
    duration: float
    picture: Any = None


class Movie(Protocol):
    size: tuple[int, int]  # upright, in square pixels

    def frames(self) -> Iterator[Frame]:
        """Every frame, decoded."""

    def timeline(self) -> Iterator[Frame]:
        """The frames that the container promises, without decoding them."""

    def frames_from(self, times: list[float]) -> Iterator[Frame]:
        """Decoded frames that include those at `times`, jumping over others where it can."""

    def render(self, frame: Frame, cut: Cut) -> Any:
        """A buffer of RGB bytes."""


class TimelineWrong(Exception):
    """The container's timestamps are not those of the decoded frames."""


def clips(
    movie: Movie, cut: Cut, timing: Timing, max_frames: int | None = None
) -> Iterator[tuple[Cut, BinaryIO]]:
    if timing.window in ("head", "chunk"):
        return _fill(movie, islice(_resample(movie.frames(), timing.fps), max_frames), cut, timing)
    try:
        times = _pick(movie.timeline(), timing)
        return iter(list(_fill(movie, _at(times, movie.frames_from(times)), cut, timing)))
    except TimelineWrong:
        times = _pick(movie.frames(), timing)
        return _fill(movie, _at(times, movie.frames()), cut, timing)


def expected_cuts(movie: Movie, cut: Cut, timing: Timing) -> list[Cut]:
    """The shapes that `clips` will give, going by the container."""
    try:
        return _cuts(_resample(movie.timeline(), timing.fps), cut, timing)
    except TimelineWrong:
        return _cuts(_resample(movie.frames(), timing.fps), cut, timing)


def _cuts(frames: Iterator[Frame], cut: Cut, timing: Timing) -> list[Cut]:
    cuts = []
    for chunk in _chunks(timing):
        length = _length(sum(1 for _ in islice(frames, timing.lengths[-1])), chunk, timing)
        if length is None:
            break
        cuts.append(replace(cut, video=True, chunk=chunk, frames=length))
    return cuts


def _fill(
    movie: Movie, frames: Iterator[Frame], cut: Cut, timing: Timing
) -> Iterator[tuple[Cut, BinaryIO]]:
    for chunk in _chunks(timing):
        pixels, taken = new_pixel_file(), []
        for frame in islice(frames, timing.lengths[-1]):
            pixels.write(last := movie.render(frame, cut))
            taken.append(frame._replace(picture=None))
        length = _length(len(taken), chunk, timing)
        if length is None:
            return
        for _ in range(length - len(taken)):
            pixels.write(last)
        fps = timing.fps or _rate(taken[:length])
        start = round(taken[0].time, 6)
        clip = replace(cut, video=True, chunk=chunk, frames=length, padded=length > len(taken))
        yield replace(clip, start=start, fps=fps), pixels


def _chunks(timing: Timing) -> Iterable[int | None]:
    return islice(count(), timing.max_chunks) if timing.window == "chunk" else [None]


def _length(available: int, chunk: int | None, timing: Timing) -> int | None:
    """The longest clip that these frames fill. None for the leftovers after the last chunk."""
    if filled := [length for length in timing.lengths if length <= available]:
        if chunk == MAX_CHUNKS:
            raise Unusable(f"has over {MAX_CHUNKS} chunks: split it, or set video.maxChunks")
        return filled[-1]
    if chunk:
        return None
    if not available:
        raise Unusable("has no frames")
    if not timing.repeat_last:
        rate = f" at {timing.fps:g} fps" if timing.fps else ""
        raise Skipped(
            f"too short: {available} of {timing.lengths[0]} frames{rate}; "
            "video.short: repeatLast or video.frameBuckets would keep it"
        )
    return timing.lengths[0]


def _rate(frames: list[Frame]) -> float:
    span = frames[-1].time - frames[0].time
    return round((len(frames) - 1) / span if span else 1 / frames[0].duration, 3)


def _resample(frames: Iterator[Frame], fps: float | None) -> Iterator[Frame]:
    """As ffmpeg's fps filter: each tick shows the last frame that rounds to it or before it."""
    if fps is None:
        yield from frames
        return

    def nearest_tick(time: float) -> int:
        return math.floor(time * fps + 0.5 + 1e-6)

    shown, tick = next(frames, None), 0
    while shown is not None:
        following = next(frames, None)
        until = following.time if following else max(shown.time + shown.duration, 1 / fps)
        for _ in range(tick, nearest_tick(until)):
            yield shown
        shown, tick = following, max(tick, nearest_tick(until))


def _pick(frames: Iterator[Frame], timing: Timing) -> list[float]:
    times = [frame.time for frame in islice(_resample(frames, timing.fps), _MAX_FRAMES)]
    if len(times) == _MAX_FRAMES:
        raise Unusable(f"has over {_MAX_FRAMES:,} frames: its timestamps may be broken")
    length = _length(len(times), None, timing) or 0
    if length >= len(times):
        return times
    if timing.window == "center" or length == 1:
        return times[(len(times) - length) // 2 :][:length]
    return [times[round(number * (len(times) - 1) / (length - 1))] for number in range(length)]


def _at(times: list[float], frames: Iterator[Frame]) -> Iterator[Frame]:
    frame = None
    for time in times:
        if frame is None or frame.time < time:
            frame = next((later for later in frames if later.time >= time), None)
        if frame is None or frame.time != time:
            raise TimelineWrong
        yield frame
