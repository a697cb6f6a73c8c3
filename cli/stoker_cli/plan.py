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
    """Show what EncodeJobs would do and check TrainJobs' models. It loads and writes nothing."""
    from stoker_api.jobs import EncodeJob, TrainJob

    jobs = load_or_exit(files, overrides)
    encode_jobs = {job.metadata.name: job.spec for job in jobs if isinstance(job, EncodeJob)}
    from stoker_worker.encode.plan.forecast import forecast

    with exiting_on_bad_input():
        plans = [
            {"kind": "EncodeJob", "name": name} | forecast(spec, probe)
            for name, spec in encode_jobs.items()
        ]
        for job in (job for job in jobs if isinstance(job, TrainJob)):
            from stoker_worker.train.preflight import preflight  # it imports diffusers

            plans.append(
                {"kind": job.kind, "name": job.metadata.name} | preflight(job.spec, encode_jobs)
            )
    if output is Format.JSON:
        typer.echo(json.dumps(plans, indent=2))
    else:
        for each in plans:
            (_say_encoding if each["kind"] == "EncodeJob" else _say_training)(each)
            if each["refusal"]:
                say()
                say(f"The job would fail. {each['refusal']}")
    if any(each["refusal"] for each in plans):
        raise typer.Exit(1)


def _say_encoding(plan: dict[str, Any]) -> None:
    partly = plan["partlyReused"]
    say(f"EncodeJob {plan['name']}: {plan['samples']:,} samples")
    say(f"  {plan['encode']:>9,}  to encode" + (f" ({partly:,} keep latents)" if partly else ""))
    say(f"  {plan['reuse']:>9,}  to reuse")
    say(f"  {plan['skipped']:>9,}  to skip")
    say(f"  {plan['failed']:>9,}  will fail")
    if plan["removedRows"]:
        say(f"  {plan['removedRows']:>9,}  rows to remove")
    say_list("Source", plan["source"])
    say_overview(plan)
    ignored = [f"{count:>9,}  {kind}" for kind, count in plan["ignored"].items()]
    say_list("Ignored, being no video or picture to encode (files, kind)", ignored)
    say()
    say(f"Output: about {rows_and_size(plan)}")
    if plan["estimated"]:
        say(f"Estimated from {plan['opened']:,} samples that were opened; --probe opens more.")


def _say_training(plan: dict[str, Any]) -> None:
    say()
    say(f"TrainJob {plan['name']}" + (f": trains {plan['model']}" if plan["model"] else ""))
    say_list("Not checked", plan["unchecked"])
