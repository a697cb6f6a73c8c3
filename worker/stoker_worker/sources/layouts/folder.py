"""Media files at any depth, with their captions beside them."""

from collections.abc import Iterator

from stoker_worker.sources.layouts.base import Item, Layout
from stoker_worker.sources.selection import sidecars_of


class Folder(Layout):
    name = "folder"

    def describe(self) -> str:
        return "a folder of media files"

    def is_present(self) -> bool:
        return any(self.media())

    def media(self) -> Iterator[str]:
        return filter(self.context.selection.is_sample, self.context.files.visible())

    def has_captions(self) -> bool:
        files, caption = self.context.files, self.context.spec.caption
        return any(any(map(files.find, sidecars_of(path, caption))) for path in self.media())

    def items(self, columns: list[str]) -> Iterator[Item]:
        files = self.context.files
        return (Item(files, path) for path in files.visible())
