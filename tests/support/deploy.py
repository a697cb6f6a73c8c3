"""What the repository ships for deployment, as the tests read it."""

import json
import re
import shutil
import textwrap
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
CHART = REPOSITORY / "charts/stoker"
ALERTS = CHART / "files/alerts.yaml"
_FENCED_YAML = re.compile(r"^ *```ya?ml\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def needs(program):
    reason = f"needs {program}: run `tools/install-tools.sh test`"
    return pytest.mark.skipif(not shutil.which(program), reason=reason)


def dashboards():
    return [json.loads(path.read_text()) for path in sorted(CHART.glob("files/dashboards/*.json"))]


def panel_queries(dashboard, **variables):
    """Each panel's title and PromQL, with Grafana's variables filled in."""
    for panel in dashboard["panels"]:
        for target in panel.get("targets", []):
            yield panel["title"], fill_in(target["expr"], **variables)


def fill_in(query, **variables):
    values = {"__rate_interval": "1m", **variables}
    return re.sub(r"\$(\w+)", lambda match: values[match[1]], query)


def shipped_manifests():
    """The text of each example, and of each whole manifest in the docs, by where it stands."""
    found = {}
    for path in sorted(REPOSITORY.glob("examples/**/*.yaml")):
        found[str(path.relative_to(REPOSITORY))] = path.read_text()
    for path in sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")]):
        for number, block in enumerate(_FENCED_YAML.findall(path.read_text()), start=1):
            found[f"{path.relative_to(REPOSITORY)}#{number}"] = textwrap.dedent(block)
    return {name: text for name, text in found.items() if re.search("^apiVersion:", text, re.M)}
