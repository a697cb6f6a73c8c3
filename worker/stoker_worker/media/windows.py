"""Which frames of a video make its clips."""

import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, islice, pairwise
from typing import Any, BinaryIO, NamedTuple, Protocol

import xxhash

from stoker_worker.media.alterations import Alteration
from stoker_worker.media.pixels import new_pixel_file
from stoker_worker.media.request import MAX_CHUNKS, Cut, Skipped, Timing, Unusable

_MAX_FRAMES = 5_000_000  # two days at 30 a second: past this, the timestamps are broken
_RATE_FRAMES = 64
_SAME_RATE = 1.02  # rates that are closer than this factor are not told apart


class Frame(NamedTuple):
    time: float  # seconds after the first frame
    duration: float
    picture: Any = None


class Movie(Protocol):
    size: tuple[int, int]  # upright, in square pixels
    stated_fps: float | None  # by its header, which may be wrong
    alterations: set[Alteration]  # of the frames that have been read so far

    def frames(self) -> Iterator[Frame]:
        """Every frame, decoded."""

    def timeline(self) -> Iterator[Frame]:
        """The frames that the container promises, without decoding them."""

    def frames_from(self, times: list[float]) -> Iterator[Frame]:
        """Decoded frames that include those at `times`, jumping over others where it can."""

    def render(self, frame: Frame, cut: Cut) -> Any:
        """A buffer of RGB bytes."""

    def foresee(self, cut: Cut) -> None:
        """Add what rendering the first frame would to `alterations`."""


class TimelineWrong(Exception):
    """The container's timestamps are not those of the decoded frames."""


def rate_of(movie: Movie) -> float:
    """The usual rate of the first frames. A pause among them does not lower it."""
    try:
        frames = list(islice(movie.timeline(), _RATE_FRAMES))
    except TimelineWrong:
        frames = [frame._replace(picture=None) for frame in islice(movie.frames(), _RATE_FRAMES)]
    if not frames:
        raise Unusable("has no frames")
    gaps = [b.time - a.time for a, b in pairwise(frames) if b.time > a.time] or [frames[0].duration]
    usual = statistics.median_low(gaps)
    measured = 1 / statistics.fmean(gap for gap in gaps if usual / 1.5 < gap < usual * 1.5)
    # The header's rate is exact where it is right, while timestamps may be rounded.
    stated = movie.stated_fps or measured
    return stated if 1 / _SAME_RATE < stated / measured < _SAME_RATE else measured


class Clipper:
    def __init__(self, movie: Movie, cut: Cut, timing: Timing) -> None:
        self._movie, self._cut, self._timing = movie, cut, timing
        self._fps = timing.fps
        if timing.max_fps:
            speed = rate_of(movie) / timing.max_fps
            if speed > _SAME_RATE:
                self._fps = timing.max_fps
                movie.alterations.add(Alteration.RESAMPLED)
            elif speed < 1 / _SAME_RATE:
                movie.alterations.add(Alteration.BELOW_RATE)
        self._plays_through = timing.window in ("head", "chunk")

    def clips(self) -> Iterator[tuple[Cut, BinaryIO]]:
        movie = self._movie
        if self._plays_through:
            return self._fill(_resample(movie.frames(), self._fps))
        try:
            times = [frame.time for frame in self._pick(movie.timeline())]
            return iter(list(self._fill(frames_at(times, movie.frames_from(times)))))
        except TimelineWrong:
            times = [frame.time for frame in self._pick(movie.frames())]
            return self._fill(frames_at(times, movie.frames()))

    def expected_cuts(self) -> list[Cut]:
        """The cuts that `clips` will give, going by the container."""
        self._movie.foresee(self._cut)
        try:
            return self._cuts(self._movie.timeline())
        except TimelineWrong:
            return self._cuts(self._movie.frames())

    def _cuts(self, frames: Iterator[Frame]) -> list[Cut]:
        chosen = _resample(frames, self._fps) if self._plays_through else iter(self._pick(frames))
        cuts = []
        for chunk in self._chunks():
            taken = [each._replace(picture=None) for each in islice(chosen, self._longest)]
            if not (cut := self._describe(taken, chunk)):
                break
            cuts.append(cut)
        return cuts

    def _fill(self, frames: Iterator[Frame]) -> Iterator[tuple[Cut, BinaryIO]]:
        for chunk in self._chunks():
            pixels, taken = new_pixel_file(), []
            for frame in islice(frames, self._longest):
                pixels.write(last := self._movie.render(frame, self._cut))
                taken.append(frame._replace(picture=None))
            if not (cut := self._describe(taken, chunk)):
                return
            for _ in range(cut.frames - len(taken)):
                pixels.write(last)
            yield cut, pixels

    @property
    def _longest(self) -> int:
        return self._timing.lengths[-1]

    def _chunks(self) -> Iterable[int | None]:
        timing = self._timing
        return islice(count(), timing.max_chunks) if timing.window == "chunk" else [None]

    def _describe(self, taken: list[Frame], chunk: int | None) -> Cut | None:
        length = self._length(len(taken), chunk)
        if length is None:
            return None
        used, padded, altered = taken[:length], length > len(taken), self._movie.alterations
        # Cutting a video short moves no frame of a full clip that counts from its start.
        moved = Alteration.CUT_TO_PAIR in altered and (padded or not self._plays_through)
        picks = ""
        if moved or altered & {Alteration.RESAMPLED, Alteration.RESAMPLED_TO_PAIR}:
            times = [round(frame.time, 4) for frame in used]
            picks = xxhash.xxh3_64_hexdigest(f"{times} {used[0].duration:.4f}".encode())
        return replace(
            self._cut,
            video=True,
            chunk=chunk,
            frames=length,
            padded=padded,
            start=round(used[0].time, 6),
            fps=self._fps or _mean_rate(used),
            alterations=tuple(sorted(altered)),
            picks=picks,
        )

    def _length(self, available: int, chunk: int | None) -> int | None:
        """The longest clip that these frames fill. None for the leftovers after the last chunk."""
        timing = self._timing
        if filled := [length for length in timing.lengths if length <= available]:
            if chunk == MAX_CHUNKS:
                raise Unusable(f"has over {MAX_CHUNKS} chunks: split it, or set video.maxChunks")
            return filled[-1]
        if chunk:
            return None
        if not available:
            raise Unusable("has no frames")
        if not timing.repeat_last:
            raise Skipped(self._too_short(available))
        return timing.lengths[0]

    def _too_short(self, available: int) -> str:
        rate, cures = "", "video.short: repeatLast, or fewer video.frames"
        if self._fps:
            rate = f" at {self._fps:g} fps"
        if Alteration.RESAMPLED in self._movie.alterations:
            rate = f" at the model's {self._fps:g} fps"
            cures += "; video.fps: source keeps all its frames, in slow motion"
        return f"too short: {available} of {self._timing.lengths[0]} frames{rate}. Set {cures}"

    def _pick(self, frames: Iterator[Frame]) -> list[Frame]:
        """The middle frames, or ones spread from the first to the last, without their pictures."""
        resampled = islice(_resample(frames, self._fps), _MAX_FRAMES)
        every = [frame._replace(picture=None) for frame in resampled]
        if len(every) == _MAX_FRAMES:
            raise Unusable(f"has over {_MAX_FRAMES:,} frames: its timestamps may be broken")
        length = self._length(len(every), None) or 0
        if length >= len(every):
            return every
        if self._timing.window == "center" or length == 1:
            return every[(len(every) - length) // 2 :][:length]
        return [every[round(number * (len(every) - 1) / (length - 1))] for number in range(length)]


def frames_at(times: list[float], frames: Iterator[Frame]) -> Iterator[Frame]:
    frame = None
    for time in times:
        if frame is None or frame.time < time:
            frame = next((later for later in frames if later.time >= time), None)
        if frame is None or frame.time != time:
            raise TimelineWrong
        yield frame


def _mean_rate(frames: list[Frame]) -> float:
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
