"""How the commands that talk to a cluster find it and its jobs: as kubectl does."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from stoker_operator.kube.api import Api

Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="By default the context's namespace.")
]
Context = Annotated[str | None, typer.Option(help="A context of the kubeconfig.")]
Kubeconfig = Annotated[Path | None, typer.Option(help="By default $KUBECONFIG or ~/.kube/config.")]


def kinds_and_name(reference: str) -> tuple[list[str], str]:
    """`encjob/photos` names a job of one kind, and `photos` a job of either."""
    from stoker_api.jobs import KINDS

    given, _, name = reference.rpartition("/")
    word = given.lower().partition(".")[0]
    kinds = [
        kind
        for kind, model in KINDS.items()
        if word in ("", kind.lower(), model.plural, model.short_name)
    ]
    return kinds, name


def on_cluster(
    work: Callable[["Api", str], Awaitable[None]],
    namespace: str | None,
    context: str | None,
    kubeconfig: Path | None,
) -> None:
    """Run `work(api, namespace)`. An error ends the command with one line."""
    import asyncio

    from kubernetes.aio import config
    from kubernetes.aio.client import Configuration
    from yaml import YAMLError

    from stoker_cli.board import plain
    from stoker_operator.kube.api import Api

    async def connect_and_work() -> None:
        file, configuration = str(kubeconfig) if kubeconfig else None, Configuration()
        loader = await config.load_kube_config(file, context, configuration)
        api = Api(configuration)
        try:
            await work(
                api, namespace or loader.current_context["context"].get("namespace", "default")
            )
        finally:
            await api.close()

    try:
        asyncio.run(connect_and_work())
    except (config.ConfigException, YAMLError) as error:
        typer.echo(plain(f"Cannot use the kubeconfig: {error}"), err=True)
        raise typer.Exit(1) from None
    except OSError as error:
        typer.echo(plain(str(error)) or "The API server does not answer", err=True)
        raise typer.Exit(1) from None
