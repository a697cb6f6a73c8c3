"""`stoker run`."""

import json
from collections import Counter
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from stoker_cli.validate import Files, Overrides, load_or_exit

if TYPE_CHECKING:
    from stoker_api.jobs import Job

_INTERRUPTED = 130


class RunFormat(StrEnum):
    JSON = "json"


def run(
    files: Files,
    overrides: Overrides = None,
    output: Annotated[
        RunFormat | None,
        typer.Option("--output", "-o", help="Print the final jobs, with their status."),
    ] = None,
) -> None:
    """Run manifests on this machine, one job after another. Ctrl-C saves and stops."""
    import asyncio

    jobs = load_or_exit(files, overrides)
    for (kind, name), count in Counter((job.kind, job.metadata.name) for job in jobs).items():
        if count > 1:
            typer.echo(f"{kind} {name} is given {count} times: give each its own name", err=True)
            raise typer.Exit(1)
    jobs, interrupted = asyncio.run(_run(jobs))
    if output is RunFormat.JSON:
        items = [job.to_dict() for job in jobs]
        typer.echo(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=2))
    if not all(job.status and job.status.phase == "Succeeded" for job in jobs):
        raise typer.Exit(_INTERRUPTED if interrupted else 1)


async def _run(jobs: list["Job"]) -> tuple[list["Job"], bool]:
    import asyncio
    import signal

    from stoker_cli.board import Board
    from stoker_operator.local.environment import notices
    from stoker_operator.local.runtime import LocalRuntime

    with Board(stderr=True) as board:
        for job in jobs:
            for notice in notices(job):
                board.print(f"{job.kind} {job.metadata.name}: {notice}")
        runtime = LocalRuntime(jobs, lambda job: board.show(job.to_dict()), board.print)

        def interrupt() -> None:
            if not runtime.interrupted:
                board.print("Saving, then stopping. Press Ctrl-C again to stop at once.")
            runtime.interrupt()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, interrupt)
        return await runtime.run(), runtime.interrupted
