"""Puts the videos of one sample on one clock, so that their clips show the same moments."""

import math
from collections.abc import Iterator
from typing import Any

from stoker_worker.media.alterations import Alteration
from stoker_worker.media.request import Cut, Pairing, Unusable
from stoker_worker.media.windows import Frame, Movie, TimelineWrong, frames_at


def seconds_of(movie: Movie, at_most: float) -> float:
    def until_the_end(frames: Iterator[Frame]) -> float:
        end = 0.0
        for frame in frames:
            if (end := frame.time + frame.duration) >= at_most:
                return at_most
        return end

    try:
        return until_the_end(movie.timeline())
    except TimelineWrong:
        return until_the_end(movie.frames())


class PairedMovie:
    """A `Movie` with one frame for each tick of the pairing: the video's nearest.

    All of a sample's videos then have the same timeline, so any window picks alike from them.
    """

    def __init__(self, movie: Movie, pairing: Pairing) -> None:
        self._movie, self._pairing = movie, pairing
        self._shown: dict[float, float] = {}  # the time of the video's frame, by its tick's
        self.size, self.alterations = movie.size, movie.alterations
        self.stated_fps: float | None = pairing.fps
        if pairing.is_longer:
            self.alterations.add(Alteration.CUT_TO_PAIR)

    def frames(self) -> Iterator[Frame]:
        for time, frame in self._nearest(self._movie.frames()):
            yield self._at_tick(time, frame)

    def timeline(self) -> Iterator[Frame]:
        for time, frame in self._nearest(self._movie.timeline()):
            self._shown[time] = frame.time
            yield self._at_tick(time, frame)

    def frames_from(self, times: list[float]) -> Iterator[Frame]:
        own = [self._shown[time] for time in times]
        return map(self._at_tick, times, frames_at(own, self._movie.frames_from(own)))

    def render(self, frame: Frame, cut: Cut) -> Any:
        return self._movie.render(frame, cut)

    def foresee(self, cut: Cut) -> None:
        self._movie.foresee(cut)

    def _at_tick(self, time: float, frame: Frame) -> Frame:
        return Frame(time, 1 / self._pairing.fps, frame.picture)

    def _nearest(self, frames: Iterator[Frame]) -> Iterator[tuple[float, Frame]]:
        fps = self._pairing.fps
        shown, following, number = next(frames, None), next(frames, None), 0
        for tick in range(max(1, math.floor(self._pairing.seconds * fps + 0.5))):
            time = tick / fps
            # Timestamps are often rounded to milliseconds, which must not decide a tie.
            while shown and following and following.time - time < time - shown.time - 0.002:
                shown, following, number = following, next(frames, None), number + 1
            if shown is None or (following is None and time > shown.time + 2 * shown.duration):
                raise Unusable("damaged: it ends before its timestamps say")
            if number != tick:
                self.alterations.add(Alteration.RESAMPLED_TO_PAIR)
            yield time, shown
