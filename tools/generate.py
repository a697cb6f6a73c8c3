"""Writes the files that are made from others: `make generate`. Tests keep them current."""

import argparse
import subprocess
import sys
from pathlib import Path

from tools import api_reference, dashboards

REPOSITORY = Path(__file__).parents[1]
CHART = REPOSITORY / "charts/stoker"
PLAIN_INSTALL_HEADER = """\
# Generated from the Helm chart by `make generate`. Do not edit. docs/install.md shows its use.
apiVersion: v1
kind: Namespace
metadata:
  name: stoker-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
"""


def plain_install() -> str:
    """The chart with its defaults, for `kubectl apply`. The CRDs are in crds/."""
    values = "crds.install=false,image.registry=registry.example.com"
    command = ["helm", "template", "stoker", CHART, "--namespace=stoker-system", f"--set={values}"]
    rendered = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    lines = [line for line in rendered.splitlines() if line and not line.startswith("# Source:")]
    return PLAIN_INSTALL_HEADER + "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; name what is stale")
    check = parser.parse_args().check

    files = {CHART / "files/dashboards" / name: text for name, text in dashboards.render().items()}
    files[REPOSITORY / "docs/api.md"] = api_reference.render()
    files[REPOSITORY / "deploy/stoker.yaml"] = plain_install()
    stale = [path for path, text in files.items() if not path.exists() or path.read_text() != text]
    if check and stale:
        sys.exit(f"out of date, so run `make generate`: {', '.join(map(str, stale))}")
    for path in stale:
        path.write_text(files[path])


if __name__ == "__main__":
    main()
