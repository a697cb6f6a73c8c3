"""Which layout a source has."""

from contextlib import suppress

from stoker_api.protocol import BadInput
from stoker_worker.sources.layouts.base import Layout, OpenSource
from stoker_worker.sources.layouts.fastvideo import FastVideo
from stoker_worker.sources.layouts.folder import Folder
from stoker_worker.sources.layouts.imagefolder import ImageFolder
from stoker_worker.sources.layouts.kohya import Kohya
from stoker_worker.sources.layouts.parquet import Parquet
from stoker_worker.sources.layouts.table import Table
from stoker_worker.sources.layouts.webdataset import WebDataset

_LAYOUTS = {
    each.name: each for each in (Folder, Kohya, ImageFolder, FastVideo, WebDataset, Parquet)
}
_COMPRESSED_TARS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")


def detect(context: OpenSource, earlier: str | None) -> Layout:
    """`earlier` is the layout of the rows in the output. It holds for as long as it finds any, so
    a file that turns up beside a dataset does not change how that is read."""
    spec = context.spec
    if spec.layout:
        return _as_told(_LAYOUTS[spec.layout](context))
    if spec.metadata:
        return _named_table(context)
    kohya = Kohya(context)
    folder = kohya if kohya.is_present() else Folder(context)
    if earlier in _LAYOUTS:
        same = folder if earlier in (Folder.name, Kohya.name) else _LAYOUTS[earlier](context)
        if same.is_present():
            return same
    readings = _readings(context, folder)
    if len(readings) > 1:
        raise BadInput(
            "SourceAmbiguous",
            f"{context.store.url} can be read as "
            f"{', or as '.join(each.describe() for each in readings)}. Choose with source.layout: "
            f"{' or '.join(each.name for each in readings)}.",
        )
    return readings[0] if readings else _last_resort(context, folder)


def _as_told(layout: Layout) -> Layout:
    if layout.has_rows and not layout.is_present():
        raise BadInput(
            "InputEmpty",
            f"source.layout is {layout.name}, but {layout.context.store.url} holds nothing of that "
            "kind, so nothing was changed. Check source.path, or leave source.layout out.",
        )
    return layout


def _named_table(context: OpenSource) -> Layout:
    table, fastvideo, caption = Table(context), FastVideo(context), context.spec.caption
    wants_cap = caption.column == "cap" or not (caption.column or _needs_no_table(context))
    path = table.tables[0]
    if wants_cap and path.lower().endswith(".json") and fastvideo.looks_right(path):
        return fastvideo if caption.column or not table.has_captions() else table
    return table


def _readings(context: OpenSource, folder: Folder) -> list[Layout]:
    """Those that would give samples with captions."""
    spec = context.spec
    is_captioned = folder.is_present() and (_needs_no_table(context) or folder.has_captions())
    tables: list[Layout] = []
    if not (_needs_no_table(context) or spec.streams or spec.references):
        for layout in (ImageFolder(context), FastVideo(context)):
            with suppress(*[BadInput] * is_captioned):  # a broken table beside captions is a stray
                if layout.is_present() and (not is_captioned or _captions_a_file(layout)):
                    tables.append(layout)
    shards = [each for each in (WebDataset(context), Parquet(context)) if each.is_present()]
    if is_captioned and not _needs_no_table(context):
        shards = [each for each in shards if each.has_captions()]
    may_lack_captions = spec.caption.missing == "empty" or spec.caption.generate is not None
    needs_none = may_lack_captions and not tables and folder.is_present()
    return [folder] * (is_captioned or needs_none) + tables + shards


def _needs_no_table(context: OpenSource) -> bool:
    caption = context.spec.caption
    return bool(caption.text is not None or caption.file_name or caption.file or caption.key)


def _captions_a_file(table: Table) -> bool:
    """A table that has no captions, or whose files are elsewhere, is no second reading."""
    files, columns = table.context.files, table.file_columns()[:1]
    return table.has_captions() and any(
        files.find(files.tidy(written, folder))
        for item in table.items(columns)
        for written in item.values.values()
        for folder in item.folders
    )


def _last_resort(context: OpenSource, folder: Folder) -> Layout:
    """The reading whose report says best why nothing can be encoded."""
    if folder.is_present():
        return folder
    if (tars := WebDataset(context)).candidates:
        return tars
    if packed := context.files.with_content(_COMPRESSED_TARS):
        raise BadInput(
            "InputEmpty",
            f"{packed[0]} is compressed, so its members cannot be read in place. Decompress the "
            "shards to plain .tar files.",
        )
    return folder
