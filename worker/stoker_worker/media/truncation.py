"""How long a video file says it is. Demuxers end a cut file quietly, as if it were short."""

from av.video.stream import VideoStream

from stoker_worker.media.source_file import SourceFile

_EBML, _SEGMENT = bytes.fromhex("1a45dfa3"), bytes.fromhex("18538067")


def promised_size(file: SourceFile, stream: VideoStream) -> int:
    """In bytes, at least; 0 for a format that does not say."""
    head = file.head(256)
    if head.startswith(_EBML):
        return _matroska_size(head)
    if head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 2**32 - 1 else size  # all ones when written to a pipe
    if "mp4" in stream.container.format.name and len(stream.index_entries):
        last = stream.index_entries[-1]
        return last.pos + last.size
    return 0


def _matroska_size(head: bytes) -> int:
    start = head.find(_SEGMENT) + len(_SEGMENT)
    if not len(_SEGMENT) < start < len(head):
        return 0
    width = 9 - head[start].bit_length()  # leading zeros give the number's width
    unknown = 2 ** (7 * width) - 1  # all ones in a live recording
    size = int.from_bytes(head[start : start + width]) & unknown
    return 0 if size == unknown else start + width + size
