"""Four workers, one of them five times slower, beside the ideal time and fixed slices.

The devices are simulated by sleeping, so that two cores can run four of them; everything else is
the real worker. The time runs from the first sample on a device until every process has exited.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import common  # noqa: F401
from support.encode_faults import simulate_devices
from support.encoding import job_spec, read_rows, write_photos
from support.pipelines import save_pipeline
from support.workers import run_job


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=0.3, help="a fast worker's, for a sample")
    arguments = parser.parse_args()
    seconds = [arguments.seconds] * 3 + [5 * arguments.seconds]
    ideal = arguments.samples / sum(1 / each for each in seconds)
    print(f"{arguments.samples} samples: ideal {ideal:.1f} s")
    print(f"  fixed slices would take {arguments.samples / 4 * seconds[-1] / ideal:.2f} x that")
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        model = save_pipeline("pixart", work / "model")
        write_photos(work / "photos", arguments.samples)
        for name, speeds in [("a slow follower", seconds), ("a slow leader", seconds[::-1])]:
            started, output = work / f"{name}.started", work / name
            setup = partial(simulate_devices, speeds, started)
            spec = job_spec(model, work / "photos", output)
            workers = run_job("EncodeJob", spec, work, ranks=4, setup=setup)
            taken = time.time() - started.stat().st_mtime
            assert len(read_rows(output)) == arguments.samples
            shares = [workers.report(rank)["worked"] for rank in range(4)]
            print(f"  with {name}: {taken:.1f} s, {taken / ideal:.2f} x ideal, shares {shares}")


if __name__ == "__main__":
    main()
