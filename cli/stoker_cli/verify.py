"""`stoker verify`."""

from typing import Annotated

import typer

from stoker_cli.inspect_text import OutputArgument, SourceOption, exiting_on_bad_input, say


def verify(
    dataset: OutputArgument,
    deep: Annotated[bool, typer.Option("--deep", help="Also hash the sources again.")] = False,
    source: SourceOption = None,
) -> None:
    """Check that every row of an encoded dataset is there, once, and undamaged."""
    from stoker_worker.dataset import Dataset
    from stoker_worker.dataset.verify import problems
    from stoker_worker.sources.originals import OriginalFiles
    from stoker_worker.storage import open_store

    found = 0
    with exiting_on_bad_input():
        opened = Dataset(dataset)
        location = source or opened.descriptor.source
        sources = OriginalFiles(open_store(location)) if deep else None
        for problem in problems(opened, sources):
            found += 1
            say(problem)
    if warning := opened.colour_warning():
        say(warning)
    if found:
        say(f"{opened.store.url} has {found:,} problem{'s' * (found > 1)}.", err=True)
        raise typer.Exit(1)
    files = opened.descriptor.files
    rows = sum(file.rows for file in files)
    matching = ", and match their sources" if deep else ""
    say(f"All {rows:,} rows in {len(files):,} files are whole{matching}.")
