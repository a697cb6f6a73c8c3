"""How `plan`, `inspect` and `verify` print."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated, Any

import typer

from stoker_api.protocol import BadInput

_MAX_LINES = 20


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


FormatOption = Annotated[Format, typer.Option("--output", "-o", help="How to print the result.")]
OutputArgument = Annotated[str, typer.Argument(help="An EncodeJob's output: a folder or a URL.")]
SourceOption = Annotated[
    str | None,
    typer.Option(help="Where the source is now, if not where the job saw it."),
]


def say(line: str = "", *, err: bool = False) -> None:
    """File names may hold control characters, which must not steer the terminal."""
    typer.echo("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), err=err)


@contextmanager
def exiting_on_bad_input() -> Iterator[None]:
    try:
        yield
    except (BadInput, OSError) as error:
        say(str(error), err=True)
        raise typer.Exit(1) from None


def size(count: float) -> str:
    from rich.filesize import decimal

    return decimal(round(count))


def say_list(title: str, lines: list[str], rest: str = "-o json lists them") -> None:
    if lines:
        say()
        say(title)
    for line in lines[:_MAX_LINES]:
        say(f"  {line}")
    if len(lines) > _MAX_LINES:
        say(f"  and {len(lines) - _MAX_LINES:,} more: {rest}")


def say_overview(overview: dict[str, Any]) -> None:
    buckets = [
        f"{b['rows']:>9,}  {b['width']}x{b['height']}"
        + (f", {b['frames']} frames" if b["frames"] > 1 else "")
        for b in overview["buckets"]
    ]
    say_list("Buckets (rows, size)", buckets)
    exclusions = [
        f"{e['samples']:>9,}  {e['outcome']}, such as {e['file']}: {e['reason']}"
        for e in overview["exclusions"]
    ]
    say_list("Left out (samples, cause)", exclusions)
    altered = [
        f"{a['samples']:>9,}  {a['text']}, such as {a['file']}" for a in overview["alterations"]
    ]
    say_list("Altered (samples, how)", altered)


def rows_and_size(overview: dict[str, Any]) -> str:
    streams = f" in each of {', '.join(overview['streams'])}" if overview["streams"] else ""
    return f"{overview['rows']:,} rows{streams}, {size(overview['bytes'])}"
