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
from stoker_worker.media.alterations import Alteration
from stoker_worker.media.request import Cut, Request, Unusable
from stoker_worker.media.source_file import SourceFile
from stoker_worker.media.truncation import promised_size
from stoker_worker.media.video_picture import Picture, Renderer, deinterlace
from stoker_worker.media.video_stream import can_be_joined, pictures_of
from stoker_worker.media.windows import Frame, TimelineWrong

_REORDERED_FRAMES = 32  # packets come in decoding order, at most this far from their turn
_SHORTEST_JUMP_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 10.0  # the ffmpeg command also takes a longer one for a join


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise Unusable(f"damaged, truncated or not a video: {error.strerror}") from error


class VideoFile:
    """A `Movie`. No header's frame count is believed, and damage is never concealed."""

    def __init__(self, file: SourceFile, request: Request) -> None:
        assert request.timing
        self._file, self._max_pixels = file, request.max_pixels
        self._keyframes: list[float] = []
        with self._open() as (container, stream):
            geometry.check_pixels(stream.width, stream.height, request.max_pixels)
            if (promised := promised_size(file, stream)) > file.size:
                raise Unusable(f"truncated: it has {file.size:,} of {promised:,} bytes")
            if (first := next(self._decode(container, stream), None)) is None:
                raise Unusable("has no frames")
            self._first, self._origin = first, first.pts or 0
            self._tick = stream.time_base or Fraction(1, 90_000)
            self._period = float(1 / (stream.guessed_rate or stream.average_rate or 25))
        self._renderer = Renderer(first, request.framing.stretch, request.timing.untagged_color)
        self.size, self.alterations = self._renderer.upright_size(first), self._renderer.alterations
        self.stated_fps: float | None = 1 / self._period

    def frames(self) -> Iterator[Frame]:
        time, shift = -self._period, 0.0
        with self._open() as (container, stream):
            # AVI stores only the order of decoding, which for these is not that of the frames.
            is_shuffled = container.format.name == "avi" and stream.name in ("h264", "hevc")
            for picture in self._decode(container, stream):
                counted = time + self._period
                stated = counted if picture.pts is None else self._time(picture.pts) + shift
                is_join = can_be_joined(container) and _is_join(stated - time)
                if is_join or (is_shuffled and abs(stated - counted) > self._period / 2):
                    self.alterations.add(Alteration.RETIMED)
                    stated, shift = counted, shift + counted - stated
                time = stated if stated > time else counted
                yield Frame(time, self._duration(picture.duration), picture)

    def timeline(self) -> Iterator[Frame]:
        waiting: list[tuple[float, float]] = []
        with self._open() as (container, stream):
            if container.format.name == "avi":  # it stores only the order of decoding
                raise TimelineWrong
            last_dts = None
            for packet in container.demux(stream):
                if not packet.size or packet.is_discard:
                    continue
                if packet.pts is None:
                    raise TimelineWrong
                if packet.dts is not None and can_be_joined(container):
                    if last_dts is not None and _is_join((packet.dts - last_dts) * self._tick):
                        raise TimelineWrong
                    last_dts = packet.dts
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
        return self._renderer.render(frame.picture, cut)

    def foresee(self, cut: Cut) -> None:
        self._renderer.prepare(self._first, cut)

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

    def _decode(self, container: InputContainer, stream: VideoStream) -> Iterator[Picture]:
        for picture in deinterlace(pictures_of(container, stream)):
            self._file.on_progress()
            yield picture

    def _time(self, pts: int) -> float:
        return float((pts - self._origin) * self._tick)

    def _duration(self, ticks: int | None) -> float:
        return float(ticks * self._tick) if ticks and ticks > 0 else self._period


def _is_join(seconds_since_the_last_frame: float | Fraction) -> bool:
    return not 0 <= seconds_since_the_last_frame <= _LONGEST_PAUSE_SECONDS
