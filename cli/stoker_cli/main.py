"""The command list. Each command imports what it needs when it runs, so that --help is quick."""

import typer

from stoker_cli.inspect import inspect
from stoker_cli.plan import plan
from stoker_cli.rerun import rerun
from stoker_cli.run import run
from stoker_cli.validate import validate
from stoker_cli.verify import verify
from stoker_cli.watch import watch

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def stoker() -> None:
    """Encode datasets and train models, on this machine or on a Kubernetes cluster."""


app.command()(run)
app.command()(validate)
app.command()(plan)
app.command()(inspect)
app.command()(verify)
app.command()(watch)
app.command()(rerun)
