"""The files that a dataset was made from, found again by the paths in its index."""

import threading
from functools import lru_cache

from stoker_api.encode import Caption
from stoker_worker.media.location import version_of
from stoker_worker.media.request import Unusable, suffix_of
from stoker_worker.sources.captions import caption_in
from stoker_worker.sources.files import is_empty
from stoker_worker.sources.layouts.parquet import list_parquet
from stoker_worker.sources.layouts.shards import Members
from stoker_worker.sources.layouts.webdataset import list_tar
from stoker_worker.sources.sample import Excluded, SourcePath
from stoker_worker.storage import Store, is_absolute

_LISTERS = {".tar": list_tar, ".parquet": list_parquet}
_SHARDS_HELD = 32


class OriginalFiles:
    """A shard is listed anew, since a change to one member moves those after it."""

    def __init__(self, source: Store) -> None:
        self._source, self._lock = source, threading.Lock()
        self._members = lru_cache(_SHARDS_HELD)(self._list)

    def location(self, path: str) -> str:
        return self._find(path).location(self._source)

    def caption(self, path: str, options: Caption) -> str:
        return caption_in(self._find(path), options, self._source)

    def _find(self, path: str) -> SourcePath:
        parts = [] if is_absolute(path) else path.split("/")
        for shard in ("/".join(parts[:depth]) for depth in range(1, len(parts))):
            if suffix_of(shard) not in _LISTERS:
                continue
            try:
                with self._lock:
                    members = self._members(shard)
                if members is None:  # a folder with such a name
                    continue
                if (file := members.find(path)) is None or is_empty(file):
                    raise Unusable("is no longer in its shard")
                return file
            except (Excluded, OSError) as error:
                raise Unusable(f"cannot be read: {error}") from None
        return SourcePath(path, "")

    def _list(self, path: str) -> Members | None:
        if (entry := self._source.stat(path)) is None:
            return None
        shard = SourcePath(path, version_of(entry))
        return Members(shard, _LISTERS[suffix_of(path)](self._source, shard), None)
