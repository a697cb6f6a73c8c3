"""kohya's folders: each picture in `10_name` is trained on ten times an epoch."""

import re
from collections.abc import Iterator

from stoker_worker.sources.layouts.base import Item
from stoker_worker.sources.layouts.folder import Folder

# Years, dates and padded numbers are no repeats: 2024_trip, 12_05_2024, 01_intro.
_REPEATS = re.compile(r"(?:^|/)([1-9][0-9]{0,2})_(?![0-9_.-]*/)[^/]+/[^/]+$")


class Kohya(Folder):
    name = "kohya"

    def describe(self) -> str:
        return "kohya's folders, whose names give repeats (source.layout: folder turns that off)"

    def is_present(self) -> bool:
        return any(map(_REPEATS.search, self.media()))

    def items(self, columns: list[str]) -> Iterator[Item]:
        for item in super().items(columns):
            match = _REPEATS.search(item.path or "")
            yield item._replace(repeats=int(match[1])) if match else item
