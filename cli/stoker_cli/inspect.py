"""`stoker inspect`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from stoker_cli.inspect_text import (
    Format,
    FormatOption,
    OutputArgument,
    SourceOption,
    exiting_on_bad_input,
    rows_and_size,
    say,
    say_list,
    say_overview,
)


def inspect(
    dataset: OutputArgument,
    preview: Annotated[
        bool, typer.Option("--preview", help="Decode some latents, beside their sources.")
    ] = False,
    sheet: Annotated[Path, typer.Option(help="Where --preview writes.")] = Path("preview.png"),
    samples: Annotated[int, typer.Option(min=1, max=100, help="How many --preview shows.")] = 6,
    source: SourceOption = None,
    output: FormatOption = Format.TEXT,
) -> None:
    """Summarise an encoded dataset, and list its failures."""
    from stoker_worker.dataset import Dataset
    from stoker_worker.dataset.overview import summarise
    from stoker_worker.storage import open_store

    with exiting_on_bad_input():
        opened = Dataset(dataset, must_be_complete=preview)
        summary = summarise(opened)
        if output is Format.JSON:
            typer.echo(json.dumps(summary, indent=2))
        else:
            _say_summary(summary)
        if preview:
            from stoker_worker.dataset.preview import contact_sheet
            from stoker_worker.diffusion.encoder import Encoder

            decode = Encoder.from_description(opened.descriptor.model).decode
            sources = open_store(source or summary["source"])
            picture = contact_sheet(opened, sources, samples, decode)
            picture.save(sheet, "JPEG" if sheet.suffix.lower() in (".jpg", ".jpeg") else "PNG")
            say(f"Sources and their decoded latents: {sheet}", err=output is Format.JSON)


def _say_summary(summary: dict[str, Any]) -> None:
    state = "complete" if summary["complete"] else "incomplete"
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in summary["samples"].items())
    say(f"{summary['output']}: {state}, for {summary['family']}, from {summary['source']}")
    say(f"Samples: {counts}")
    say(f"Data: {rows_and_size(summary)} in {summary['files']:,} files")
    if summary["warning"]:
        say(summary["warning"])
    say_overview(summary)
    failures = [f"{failure['file']}: {failure['reason']}" for failure in summary["failures"]]
    say_list("Failures", failures, "see report.jsonl")
