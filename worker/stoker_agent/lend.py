"""Copies the agent into a folder, from which any Python 3.10 or later can run it.

`python FOLDER/agent` runs the agent. FOLDER/path holds only Stoker's own packages, so the script
can have it on its PYTHONPATH without losing its own prometheus_client.
"""

import shutil
import sys
from pathlib import Path

import prometheus_client

import stoker_agent
from stoker_api import protocol

_MAIN = """\
import os
import runpy
import sys

if sys.version_info < (3, 10):
    sys.exit("Stoker needs Python 3.10 or later in workers.image, not " + sys.version.split()[0])
path = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "path")
sys.path.insert(0, path)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), path]))
runpy.run_module("stoker_agent", run_name="__main__")
"""


def lend(folder: Path) -> None:
    compiled = shutil.ignore_patterns("__pycache__")
    for package, part in [(stoker_agent, "path"), (prometheus_client, "agent")]:
        target = folder / part / package.__name__
        shutil.copytree(package.__path__[0], target, ignore=compiled, dirs_exist_ok=True)
    api = folder / "path" / "stoker_api"
    api.mkdir(exist_ok=True)
    (api / "__init__.py").touch()
    shutil.copy(protocol.__file__, api)
    (folder / "agent" / "__main__.py").write_text(_MAIN)


if __name__ == "__main__":
    lend(Path(sys.argv[1]))
