"""What tar and Parquet shards share: each is read as if it were a folder of its members."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from stoker_worker.media.location import member_version
from stoker_worker.sources.files import EMPTY, SourceFiles, fold
from stoker_worker.sources.layouts.base import Damage, Layout
from stoker_worker.sources.listings import Listing
from stoker_worker.sources.sample import Excluded, SourcePath


class Members:
    """Finds a shard's members by their paths, and any other path among the source's files.

    A listing's `members` gives the place of each by its name, or "" for one without bytes. Its
    `problems` says why others cannot be read.
    """

    def __init__(self, shard: SourcePath, listing: Listing, others: SourceFiles | None) -> None:
        self._shard, self._others, self._prefix = shard, others, f"{shard.path}/"
        self._places: dict[str, str] = listing["members"]
        self._problems: dict[str, str] = listing.get("problems", {})

    def find(self, path: str) -> SourcePath | None:
        if not path.startswith(self._prefix):
            return self._others.find(path) if self._others else None
        name = path[len(self._prefix) :]
        if name not in self._places:
            if (spelled := self._spellings.get(fold(name))) is None:
                return None
            name, path = spelled, self._prefix + spelled
        if name in self._problems:
            raise Excluded("failed", path, self._problems[name])
        place = self._places[name]
        return SourcePath(path, member_version(*self._shard, place) if place else EMPTY)

    find_cheaply = find

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {fold(name): name for name in self._places}


class Sharded(Layout):
    suffix: ClassVar[str]

    @cached_property
    def candidates(self) -> list[SourcePath]:
        """The files with this suffix that source.include and source.exclude leave."""
        files = self.context.files
        paths = [path for path in files.visible() if path.lower().endswith(self.suffix)]
        return list(filter(None, map(files.find, self.context.selection.shards_among(paths))))

    def count_other_files(self) -> None:
        for path in self.context.files.visible():
            if not path.lower().endswith(self.suffix) and self.context.selection.takes(path):
                self.context.ignore(path)


def damage_in(shard: SourcePath, listing: Listing) -> Iterator[Damage]:
    if damage := listing["damage"]:
        cure = "Any samples that are lost with it cannot be listed: fetch it again, or remove it"
        yield Damage(shard.path, f"the shard {damage}. {cure}")
