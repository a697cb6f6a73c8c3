"""How long the commands that do no heavy work take to answer."""

import argparse
from functools import partial
from pathlib import Path

from common import interleaved, spread
from programs import stoker

EXAMPLES = Path(__file__).parents[1] / "examples"
COMMANDS = ["--help", "validate demo/jobs.yaml"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    runs = {command: partial(stoker, *command.split(), folder=EXAMPLES) for command in COMMANDS}
    for command, times in interleaved(runs, parser.parse_args().rounds).items():
        print(f"stoker {command:26} {spread(times)}")
