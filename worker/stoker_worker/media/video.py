"""Video files, through PyAV."""

import bisect
import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from stoker_worker.media import geometry
from stoker_worker.media.recipe import Cut, Unusable
from stoker_worker.media.source_file import SourceFile
from stoker_worker.media.truncation import promised_size
from stoker_worker.media.video_picture import Orientation, to_rgb
from stoker_worker.media.windows import Frame, TimelineWrong

_REORDERED_FRAMES = 32  # packets come in decoding order, at most this far from their turn
_SHORTEST_JUMP_SECONDS = 2.0


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise Unusable(f"damaged, truncated or not a video: {error.strerror}") from error


class Video:
    """A `Movie`. No header's frame count is believed, and damage is never concealed."""

    def __init__(self, file: SourceFile, max_pixels: int, untagged_color: str) -> None:
        self._file, self._max_pixels, self._untagged_color = file, max_pixels, untagged_color
        self._keyframes: list[float] = []
        with self._open() as (container, stream):
            geometry.check_pixels(stream.width, stream.height, max_pixels)
            if (promised := promised_size(file, stream)) > file.size:
                raise Unusable(f"truncated: it has {file.size:,} of {promised:,} bytes")
            first = next(self._decode(container, stream), None)
            if first is None:
                raise Unusable("has no frames")
            self._origin = first.pts or 0
            self._tick = stream.time_base or Fraction(1, 90_000)
            self._period = float(1 / (stream.guessed_rate or stream.average_rate or 25))
            self._orientation = Orientation.of(first)
            width = max(1, round(first.width * (stream.sample_aspect_ratio or 1)))
        self.size = (first.height, width) if self._orientation.transposed else (width, first.height)

    def frames(self) -> Iterator[Frame]:
        time = -self._period
        with self._open() as (container, stream):
            for picture in self._decode(container, stream):
                stated = time if picture.pts is None else self._time(picture.pts)
                time = stated if stated > time else time + self._period
                yield Frame(time, self._duration(picture.duration), picture)

    def timeline(self) -> Iterator[Frame]:
        waiting: list[tuple[float, float]] = []
        with self._open() as (container, stream):
            if container.format.name == "avi":  # it stores only the order of decoding
                raise TimelineWrong
            for packet in container.demux(stream):
                if not packet.size or packet.is_discard:
                    continue
                if packet.pts is None:
                    raise TimelineWrong
                if (time := self._time(packet.pts)) < 0:
                    continue
                if packet.is_keyframe:
                    bisect.insort(self._keyframes, time)
                heapq.heappush(waiting, (time, self._duration(packet.duration)))
                if len(waiting) > _REORDERED_FRAMES:
                    yield Frame(*heapq.heappop(waiting))
        yield from (Frame(*entry) for entry in sorted(waiting))

    def frames_from(self, times: list[float]) -> Iterator[Frame]:
        with self._open() as (container, stream):
            pictures, now = self._decode(container, stream), -self._period
            for time in times:
                before = bisect.bisect_right(self._keyframes, time)
                keyframe = self._keyframes[before - 1] if before else 0.0
                try:
                    if keyframe > now + _SHORTEST_JUMP_SECONDS:
                        container.seek(self._origin + round(keyframe / self._tick), stream=stream)
                        pictures = self._decode(container, stream)
                    while now < time:
                        picture = next(pictures, None)
                        if picture is None or picture.pts is None:
                            raise TimelineWrong
                        now = self._time(picture.pts)
                        yield Frame(now, self._duration(picture.duration), picture)
                except (Unusable, av.FFmpegError) as error:  # a bad jump looks like damage
                    raise TimelineWrong from error

    def render(self, frame: Frame, cut: Cut) -> np.ndarray:
        return to_rgb(frame.picture, cut, self._orientation, self._untagged_color)

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        self._file.seek(0)
        # No protocols: a playlist that is named like a video must not fetch what it lists.
        options = {"max_pixels": str(self._max_pixels), "protocol_whitelist": "none"}
        with (
            _explaining(),
            av.open(self._file, "r", options=options, metadata_errors="ignore") as container,
        ):
            cover = av.stream.Disposition.attached_pic
            stream = next((s for s in container.streams.video if not s.disposition & cover), None)
            if stream is None or stream.codec_context is None:
                raise Unusable("has no video that FFmpeg can decode")
            stream.codec_context.thread_count = 1  # the other cores decode other files
            stream.codec_context.options = {"max_pixels": str(self._max_pixels)}
            yield container, stream

    def _decode(self, container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame]:
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise Unusable("damaged or truncated: a packet is incomplete")
            for picture in stream.decode(packet):
                if picture.is_corrupt:
                    raise Unusable(f"damaged: the frame at {picture.time or 0:.2f} s has errors")
                self._file.on_progress()
                yield picture

    def _time(self, pts: int) -> float:
        return float((pts - self._origin) * self._tick)

    def _duration(self, ticks: int | None) -> float:
        return float(ticks * self._tick) if ticks and ticks > 0 else self._period
