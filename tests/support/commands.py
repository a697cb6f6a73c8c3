"""The `stoker` command, in the test's own process."""

import json

from typer.testing import CliRunner

from stoker_api.base import API_VERSION
from stoker_cli.main import app


def stoker(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def manifest(folder, spec, kind="EncodeJob"):
    job = {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": "test"}}
    (folder / "job.json").write_text(json.dumps(job | {"spec": spec}))
    return folder / "job.json"
