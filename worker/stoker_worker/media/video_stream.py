"""A video stream's packets to pictures, with damage never concealed."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from stoker_worker.media.alterations import Alteration
from stoker_worker.media.colour import HDR_TRANSFERS, UNSPECIFIED
from stoker_worker.media.request import Unusable
from stoker_worker.media.video_picture import Picture

# WebM keeps transparency beside the picture, and FFmpeg's own decoders pass it over.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_COLOUR_TAGS = ("colorspace", "color_primaries", "color_trc")
_PACKETS_TO_A_JOIN = 2


def can_be_joined(container: InputContainer) -> bool:
    """MPEG streams are made to be put end to end, and their timestamps may then start again."""
    return av.format.Flags.ts_discont in av.format.Flags(container.format.flags)


def pictures_of(container: InputContainer, stream: VideoStream) -> Iterator[Picture]:
    decoder = _decoder(stream)
    tags = {name: getattr(decoder, name) for name in _COLOUR_TAGS}  # until a frame replaces them
    first_aspect = None
    aspects: dict[int | None, Fraction | None] = {}  # by pts, since frames come out later
    for packet in _whole_packets(container, stream):
        frames = decoder.decode(packet)
        aspects[packet.pts] = decoder.sample_aspect_ratio
        for frame in frames:
            if frame.is_corrupt:
                raise Unusable(f"damaged: the frame at {frame.time or 0:.2f} s has errors")
            aspect = aspects.pop(frame.pts, decoder.sample_aspect_ratio)
            first_aspect = first_aspect or aspect
            # The container overrules the codec, until the codec changes its mind, as TV does.
            aspect = stream.sample_aspect_ratio if aspect == first_aspect else aspect
            alterations = _fill_in_tags(frame, tags)
            yield Picture(frame, aspect or Fraction(1), frame.pts, frame.duration, alterations)


def _fill_in_tags(frame: av.VideoFrame, tags: dict[str, int]) -> frozenset[Alteration]:
    """ProRes may name its colours in the container alone, and FFmpeg then forgets them."""
    before = frame.colorspace, frame.color_trc in HDR_TRANSFERS
    for name, value in tags.items():
        if getattr(frame, name) == UNSPECIFIED:
            setattr(frame, name, value)
    changed = before != (frame.colorspace, frame.color_trc in HDR_TRANSFERS)
    return frozenset([Alteration.RETAGGED] if changed else [])


def _decoder(stream: VideoStream) -> Any:
    own = stream.codec_context
    has_alpha = "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE"))
    if not has_alpha or own.name not in _ALPHA_DECODERS:
        return own
    decoder = av.CodecContext.create(_ALPHA_DECODERS[own.name], "r")
    for setting in (*_COLOUR_TAGS, "color_range", "thread_count"):
        setattr(decoder, setting, getattr(own, setting))
    decoder.options = dict(own.options)
    return decoder


def _whole_packets(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet]:
    """A join breaks the count of packets as a loss does, but a keyframe follows it at once."""
    patience = _PACKETS_TO_A_JOIN if can_be_joined(container) else 0
    doubted: list[av.Packet] = []
    for packet in container.demux(stream):
        if packet.is_keyframe and not packet.is_corrupt:
            yield from doubted
            doubted.clear()
        if not (packet.is_corrupt or doubted):
            yield packet
        elif len(doubted) < patience and packet.size:
            doubted.append(packet)
        else:
            raise Unusable("damaged or truncated: a packet is incomplete")
