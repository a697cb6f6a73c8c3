"""`stoker plan`."""

import json
from typing import Annotated, Any

import typer

from stoker_cli.inspect_text import (
    Format,
    FormatOption,
    exiting_on_bad_input,
    rows_and_size,
    say,
    say_list,
    say_overview,
)
from stoker_cli.validate import Files, Overrides, load_or_exit


def plan(
    files: Files,
    overrides: Overrides = None,
    probe: Annotated[
        int, typer.Option(min=1, help="Open at most this many samples, and estimate the rest.")
    ] = 1000,
    output: FormatOption = Format.TEXT,
) -> None:
    """Show what an EncodeJob would do, without loading weights or writing anything."""
    from stoker_api.jobs import EncodeJob

    jobs = [job for job in load_or_exit(files, overrides) if isinstance(job, EncodeJob)]
    if not jobs:
        say("These manifests hold no EncodeJob.", err=True)
        raise typer.Exit(1)
    from stoker_worker.encode.plan.forecast import forecast

    with exiting_on_bad_input():
        plans = [{"name": job.metadata.name} | forecast(job.spec, probe) for job in jobs]
    if output is Format.JSON:
        typer.echo(json.dumps(plans, indent=2))
    else:
        for each in plans:
            _say_plan(each)
    if any(each["refusal"] for each in plans):
        raise typer.Exit(1)


def _say_plan(plan: dict[str, Any]) -> None:
    partly = plan["partlyReused"]
    say(f"EncodeJob {plan['name']}: {plan['samples']:,} samples")
    say(f"  {plan['encode']:>9,}  to encode" + (f" ({partly:,} keep latents)" if partly else ""))
    say(f"  {plan['reuse']:>9,}  to reuse")
    say(f"  {plan['skipped']:>9,}  to skip")
    say(f"  {plan['failed']:>9,}  will fail")
    if plan["removedRows"]:
        say(f"  {plan['removedRows']:>9,}  rows to remove")
    say_overview(plan)
    ignored = [f"{count:>9,}  {kind}" for kind, count in plan["ignored"].items()]
    say_list("Ignored, being no video or picture to encode (files, kind)", ignored)
    say()
    say(f"Output: about {rows_and_size(plan)}")
    if plan["estimated"]:
        say(f"Estimated from {plan['opened']:,} samples that were opened; --probe opens more.")
    if plan["refusal"]:
        say()
        say(f"The job would fail. {plan['refusal']}")
