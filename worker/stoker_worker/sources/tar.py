"""The members of a tar file, from its headers alone.

`tarfile` is too slow for millions of members, and stops quietly at a damaged header.
"""

import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_MAX_PADDING = 2**20  # more zeros than this are an unfinished download
_MAX_EXTENSION = 2**20  # of a header that holds the next member's long name
_FILE, _HARD_LINK, _FOLDER = (b"0", b"\0", b"7"), b"1", b"5"
_PAX, _PAX_GLOBAL, _LONG_NAME, _LONG_LINK = b"x", b"g", b"L", b"K"
_PAX_LENGTH = re.compile(rb"(\d{1,8}) ")


class TarMember(NamedTuple):
    name: str
    start: int
    size: int
    problem: str = ""  # why its bytes cannot be read


class TarHeaders:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self._size = stream, size
        self.damage = ""  # known once the members have been read

    def members(self) -> Iterator[TarMember]:
        """Without folders. A hard link gives the bytes of the member that it names."""
        files: dict[bytes, TarMember] = {}
        extended: dict[bytes, bytes] = {}
        position = padding = 0
        while len(header := self._read(position, _BLOCK)) == _BLOCK:
            position += _BLOCK
            padding = padding + _BLOCK if header == _ZEROS else 0
            if padding > _MAX_PADDING:
                self.damage = f"holds only zeros from byte {position - padding:,}"
                return
            if padding:
                continue
            kind = header[156:157]
            if (size := _size(header, extended)) is None:
                if position == _BLOCK:
                    self.damage = "is not a plain tar file"
                    return
                # The search goes on block by block, since the members after it may be whole.
                self.damage = self.damage or f"is damaged at byte {position - _BLOCK:,}"
                extended = {}
                continue
            if kind in (_PAX, _LONG_NAME, _LONG_LINK):
                extended |= _extension(kind, self._read(position, min(size, _MAX_EXTENSION)))
            elif kind != _PAX_GLOBAL:
                name = extended.get(b"path") or _name(header)
                text = name.decode(errors="surrogateescape")
                target = kind == _HARD_LINK and (
                    extended.get(b"linkpath") or _text(header[157:257])
                )
                if target and target in files:
                    yield files[target]._replace(name=text)
                elif kind in _FILE and not any(key.startswith(b"GNU.sparse") for key in extended):
                    problem = "its shard is cut short" if position + size > self._size else ""
                    files[name] = TarMember(text, position, size, problem)
                    yield files[name]
                elif kind != _FOLDER:
                    yield TarMember(text, 0, 0, "it is a link or a special file in its shard")
                extended = {}
            position += -(-size // _BLOCK) * _BLOCK
        if not padding:  # a whole tar file ends in zeros
            self.damage = f"is cut short at byte {self._size:,}"

    def _read(self, position: int, count: int) -> bytes:
        if position >= self._size:
            return b""
        self._stream.seek(position)
        return self._stream.read(count)


def _size(header: bytes, extended: dict[bytes, bytes]) -> int | None:
    """None if this is no header."""
    try:
        checksum = header[148:156]  # which counts as spaces in its own sum
        if int(_text(checksum), 8) != sum(header) - sum(checksum) + 8 * ord(" "):
            return None
        if b"size" in extended:
            size = int(extended[b"size"])
        elif header[124] == 0x80:  # GNU's form for 8 GiB and over
            size = int.from_bytes(header[125:136])
        else:
            size = int(_text(header[124:136]).strip() or b"0", 8)
    except ValueError:
        return None
    return size if size >= 0 else None


def _name(header: bytes) -> bytes:
    name = _text(header[:100])
    has_prefix = header[345] and header[257:263] == b"ustar\0"
    return _text(header[345:500]) + b"/" + name if has_prefix else name


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _extension(kind: bytes, data: bytes) -> dict[bytes, bytes]:
    if kind != _PAX:
        return {b"path" if kind == _LONG_NAME else b"linkpath": _text(data)}
    fields, start = {}, 0  # each is "LENGTH key=value\n"
    while (match := _PAX_LENGTH.match(data, start)) and (length := int(match[1])):
        key, _, value = data[match.end() : start + length - 1].partition(b"=")
        fields[key] = value
        start += length
    return fields
