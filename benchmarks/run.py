"""Runs every benchmark that this machine can, one after another. Each script has its own --help."""

import argparse
import subprocess
import sys
from pathlib import Path

GROUPS = {
    "cpu": [
        "commands.py",
        "vae.py wan",
        "vae.py image",
        "wan_clips.py",
        "encode_photos.py",
        "encode_scale.py",
        "encode_slow_worker.py",
        "seq2seq.py",
        "checkpoint_pause.py",
        "diffusion_steps.py",
    ],
    "gpu": [
        "vae.py wan --device cuda --compile",
        "vae.py image --device cuda",
        "wan_clips.py --device cuda",
        "encode_photos.py --device cuda",
        "seq2seq.py --device cuda",
        "diffusion_steps.py --device cuda --family wan --checkpointing",
        "diffusion_steps.py --device cuda --family flux --checkpointing",
        "diffusion_memory.py",
    ],
    "cluster": ["operator_scale.py burst", "operator_scale.py fleet", "recovery.py"],
}


def possible_groups():
    import torch

    return ["cpu", "gpu"] if torch.cuda.is_available() else ["cpu"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=GROUPS,
        help="by default cpu, and gpu if there is one. cluster needs what `make e2e` needs",
    )
    failed = []
    for group in parser.parse_args().only or possible_groups():
        for command in GROUPS[group]:
            print(f"\n== {command}", flush=True)
            script, *options = command.split()
            if subprocess.call([sys.executable, Path(__file__).with_name(script), *options]):
                failed.append(command)
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
