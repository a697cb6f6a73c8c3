"""The local cluster's addresses, which exist only inside its own network namespace."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CONTROL_PLANE = "10.213.0.1"
API_PORT = 6443
SERVICE_RANGE = "10.213.128.0/24"
API_SERVICE = "10.213.128.1"


@dataclass(frozen=True)
class Node:
    number: int

    @property
    def name(self):
        """Also the name of its network namespace, its link to the bridge and its folder."""
        return f"node-{self.number}"

    @property
    def address(self):
        return f"10.213.0.{10 + self.number}"

    @property
    def pod_range(self):
        return f"10.213.{self.number}.0/24"


NODES = (Node(1), Node(2))


def module_command(module, *arguments):
    """The command that runs a module of this package, given `MODULE_PATH` as PYTHONPATH."""
    return [sys.executable, "-m", f"{__package__}.{module}", *map(str, arguments)]


MODULE_PATH = str(Path(__file__).parents[2])


def spawn(name, *command):
    """Starts a daemon that logs to NAME.log in the current folder."""
    with open(f"{name}.log", "a") as log:
        return subprocess.Popen([*map(str, command)], stdout=log, stderr=subprocess.STDOUT)
