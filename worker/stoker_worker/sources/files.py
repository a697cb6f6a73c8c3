"""Finding a source's files by the names that people give them."""

import os
import posixpath
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Protocol

from stoker_worker.media.location import version_of
from stoker_worker.sources.sample import SourcePath
from stoker_worker.storage import Entry, Store, is_absolute, open_file

# Besides names that start with a dot: what macOS, Synology and Windows leave in folders.
_CLUTTER = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN"})
EMPTY = "0:"  # how the version of a file without bytes starts


class Finder(Protocol):
    def find(self, path: str) -> SourcePath | None:
        """Raises Excluded for a file that is there but cannot be read."""

    def find_cheaply(self, path: str) -> SourcePath | None:
        """For a file that most samples lack, beside one that was just found."""


def is_same_place(first: str, second: str) -> bool:
    return _resolved(first) == _resolved(second)


def is_empty(file: SourcePath) -> bool:
    """Also true of a broken link and a pipe, which must not be opened."""
    return file.version.startswith(EMPTY)


def size_of(file: SourcePath) -> int:
    """Of a file that is no member of a shard."""
    return int(file.version.partition(":")[0])


class SourceFiles:
    def __init__(self, source: Store, output: Store) -> None:
        self._source = source
        self._root = source.url.rstrip("/") + "/"
        self._is_local = source.local_path() is not None
        self._own = _path_inside(source, output)
        self._listed: set[str] = set()
        self._versions: dict[str, str] = {}
        self._spellings: dict[str, list[str]] = {}  # only for names that folding changes
        self._last_found = lru_cache(1)(self._find)  # a row's first file is asked for twice

    def visible(self) -> Iterator[str]:
        """Every path in order, but for clutter and the job's own output."""
        return iter(self._visible)

    def with_content(self, endings: tuple[str, ...]) -> list[str]:
        """The visible paths with one of these endings whose files are not empty."""
        paths = (path for path in self._visible if path.lower().endswith(endings))
        return [path for path in paths if not self._versions[path].startswith(EMPTY)]

    def find(self, path: str) -> SourcePath | None:
        """That file, or the only one whose name differs just in case or Unicode form."""
        return self._last_found(path)

    def find_cheaply(self, path: str) -> SourcePath | None:
        """It lists no folder, and sends no request."""
        if path in self._versions or ("" in self._listed and not _is_elsewhere(path)):
            return self._find(path)
        if not self._is_local or "://" in path:
            return None
        return _found(path, self._source.stat(path))

    @cached_property
    def _visible(self) -> list[str]:
        self._list("")
        return [
            path
            for path in sorted(self._versions)
            if not (self._own and path.startswith(self._own))
            and not any(map(is_clutter, path.split("/")))
        ]

    def tidy(self, written: str, folder: str = "") -> str:
        """A path as Windows or a spreadsheet wrote it, which starts at that folder."""
        path = written.strip().replace("\\", "/")
        if path and folder and not is_absolute(path):
            path = f"{folder}/{path}"
        path = path.removeprefix(self._root)
        return posixpath.normpath(path) if path and "://" not in path else path

    def _find(self, path: str) -> SourcePath | None:
        # A listed S3 key may look like a path elsewhere.
        if path not in self._versions and _is_elsewhere(path):
            store, key = open_file(self._source.resolve(path))
            return _found(path, store.stat(key))
        if "" not in self._listed:
            # A request to S3 costs as much as a thousand names in a listing.
            if not self._is_local:
                self._list(path.partition("/")[0] if "/" in path else "")
            elif found := _found(path, self._source.stat(path)):
                return found
            if path not in self._versions:
                with suppress(PermissionError):  # in a folder that no sample may be in
                    self._list(self._nearest_folder(path))
        if path not in self._versions:
            folded = fold(path)
            others = self._spellings.get(folded, []) + [folded] * (folded in self._versions)
            if len(others) != 1:
                return None
            path = others[0]
        return SourcePath(path, self._versions[path])

    def _nearest_folder(self, path: str) -> str:
        """The deepest that exists as it is spelled, so one missing file lists no more than that."""
        folder = posixpath.dirname(path) if self._is_local else ""
        while folder and not os.path.isdir(self._source.locate(folder)):
            folder = posixpath.dirname(folder)
        return folder

    def _list(self, folder: str) -> None:
        if folder in self._listed:
            return
        self._listed.add(folder)
        for entry in self._source.list(folder):
            if entry.key not in self._versions and (folded := fold(entry.key)) != entry.key:
                self._spellings.setdefault(folded, []).append(entry.key)
            self._versions[entry.key] = version_of(entry)


def _is_elsewhere(path: str) -> bool:
    return is_absolute(path) or path.startswith("../")


def is_clutter(name: str) -> bool:
    return name in _CLUTTER or (name.startswith(".") and name not in (".", ".."))


def fold(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


def _found(path: str, entry: Entry | None) -> SourcePath | None:
    return SourcePath(path, version_of(entry)) if entry else None


def _resolved(location: str) -> str:
    return location if "://" in location else os.path.realpath(location)


def _path_inside(source: Store, output: Store) -> str | None:
    outer, inner = f"{_resolved(source.url)}/", f"{_resolved(output.url)}/"
    return inner.removeprefix(outer) if inner != outer and inner.startswith(outer) else None
