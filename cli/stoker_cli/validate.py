"""`stoker validate`, and the manifest arguments that the other commands share with it."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from stoker_api.jobs import Job

Files = Annotated[list[Path], typer.Argument(metavar="FILE...", help="Manifests, in YAML or JSON.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUE", help="Override a field: workers.nodes=2."),
]


def validate(files: Files, overrides: Overrides = None) -> None:
    """Check manifests by the API server's rules, without a cluster."""
    for job in load_or_exit(files, overrides):
        typer.echo(f"{job.kind} {job.metadata.name} is valid")


def load_or_exit(files: Sequence[Path], overrides: Sequence[str] | None) -> list["Job"]:
    # Building the models makes many objects and no garbage, so collecting would only take time.
    gc.disable()
    from stoker_api import manifests

    try:
        return manifests.load(*files, overrides=overrides or ())
    except manifests.ManifestError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None
    finally:
        gc.freeze()
        gc.enable()
