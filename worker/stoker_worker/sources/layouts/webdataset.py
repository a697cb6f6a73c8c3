"""WebDataset: tar files, in which 0001.jpg lies beside 0001.txt."""

import re
from collections.abc import Iterator
from functools import partial

from stoker_worker.media.location import byte_range
from stoker_worker.sources.files import is_clutter, is_empty, size_of
from stoker_worker.sources.layouts.base import Damage, Item, name_some
from stoker_worker.sources.layouts.shards import Members, Sharded, damage_in
from stoker_worker.sources.listings import Listing
from stoker_worker.sources.sample import SourcePath
from stoker_worker.sources.selection import is_media, sidecar_suffixes
from stoker_worker.sources.tar import TarHeaders
from stoker_worker.storage import Store

# A template such as "{dir}/{stem}.txt" would follow these out of the source.
_LEADS_OUT = re.compile(r"(^|/)(\.\.|\s+\.)|\0")


class WebDataset(Sharded):
    name = "webdataset"
    suffix = ".tar"

    def describe(self) -> str:
        return f"WebDataset tar shards ({name_some([each.path for each in self.candidates])})"

    def is_present(self) -> bool:
        return any(any(map(is_media, listing["members"])) for _, listing in self._listings())

    def has_captions(self) -> bool:
        suffixes = sidecar_suffixes(self.context.spec.caption)
        names = (name for _, listing in self._listings() for name in listing["members"])
        return any(name.lower().endswith(suffixes) for name in names)

    def items(self, columns: list[str]) -> Iterator[Item | Damage]:
        self.count_other_files()
        for shard, listing in self._listings():
            members, names = Members(shard, listing, self.context.files), list(listing["members"])
            last = next(filter(is_media, reversed(names)), None) if listing["damage"] else None
            for name in names:
                doubt = "its shard ends before its caption" if name == last else ""
                yield Item(members, f"{shard.path}/{name}", shard=shard.path, doubt=doubt)
            yield from damage_in(shard, listing)

    def _listings(self) -> Iterator[tuple[SourcePath, Listing]]:
        return self.context.listings.of(self.candidates, partial(list_tar, self.context.store))


def list_tar(source: Store, shard: SourcePath) -> Listing:
    """Of two members with one name the later counts, as it would if the file were unpacked."""
    if is_empty(shard):
        return {"members": {}, "damage": "is empty"}
    places, problems = {}, {}
    with source.open(shard.path) as stream:
        headers = TarHeaders(stream, size_of(shard))
        for member in headers.members():
            parts = [part for part in member.name.replace("\\", "/").split("/") if part.strip(" ")]
            name = "/".join(part for part in parts if part != ".")
            if _LEADS_OUT.search(name):
                problems[name] = "its name leads out of its shard: pack it under a plain name"
            elif not name or any(map(is_clutter, parts)):
                continue
            elif member.problem:
                problems[name] = member.problem
            else:
                problems.pop(name, None)
            places[name] = byte_range(member.start, member.size) if member.size else ""
    return {"members": places, "problems": problems, "damage": headers.damage}
