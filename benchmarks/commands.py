"""How long the commands that do no heavy work take to answer."""

import argparse
import statistics
from functools import partial
from pathlib import Path

from common import interleaved, stoker

EXAMPLES = Path(__file__).parents[1] / "examples"
COMMANDS = ["--help", "validate demo/jobs.yaml"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    runs = {command: partial(stoker, *command.split(), folder=EXAMPLES) for command in COMMANDS}
    for command, times in interleaved(runs, parser.parse_args().rounds).items():
        spread = f"{min(times):.2f}-{max(times):.2f}"
        print(f"stoker {command}: {statistics.median(times):.2f} s ({spread})")
