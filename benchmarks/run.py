"""Runs every benchmark that this machine can, one after another. Each script has its own --help."""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

import torch

import common  # noqa: F401
from support.cluster.local import LocalCluster
from support.inputs import FOLDER


def text(name, model="small"):
    """Real text, or else the script's made-up pairs and seeded model."""
    data = FOLDER / "text" / name
    return f"--model {model} --data {shlex.quote(str(data))}" if data.exists() else ""


DISFL_QA, SCITLDR = (text(name, "google-t5/t5-small") for name in ("disfl-qa", "scitldr"))
FLAN, BART = (text("disfl-qa", model) for model in ("google/flan-t5-small", "facebook/bart-base"))
# A CPU without instructions for bf16 emulates it, many times slower.
BEST = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
ALL_PEERS = "--peers usual tuned compiled --rounds 2"

GROUPS = {
    "cpu": [
        "commands.py",
        "wan_clips.py",
        "encode_photos.py",
        # As many validation pairs for each step as in an epoch with the whole of dev.jsonl.
        f"seq2seq.py {DISFL_QA} --steps 40 --validation 178 --rounds 2",
        f"seq2seq.py {SCITLDR} --batch 8 --steps 12 --validation 30 --rounds 2",
        f"seq2seq.py {DISFL_QA} --steps 40 --validation 178 --precision {BEST} {ALL_PEERS}",
        f"seq2seq.py {FLAN} --steps 20 --validation 89 --rounds 2",
        f"seq2seq.py {BART} --steps 12 --validation 53 --rounds 2",
        f"seq2seq.py {DISFL_QA} --steps 4 --validation 18 --peers",
        f"seq2seq.py {DISFL_QA} --steps 4 --validation 18 --peers --copies 10",
        "encode_scale.py",
        "encode_shards.py",
        "vae.py all",
        "encode_slow_worker.py",
        "checkpoint_pause.py",
        "diffusion_steps.py",
    ],
    "gpu": [
        "vae.py wan --device cuda --compile",
        "vae.py all --device cuda",
        "wan_clips.py --device cuda",
        "encode_photos.py --device cuda",
        f"seq2seq.py --device cuda {text('disfl-qa')} {ALL_PEERS}",
        "diffusion_steps.py --device cuda --family wan --checkpointing",
        "diffusion_steps.py --device cuda --family flux --checkpointing",
        "diffusion_memory.py",
    ],
    "cluster": [
        "operator_scale.py burst",
        "operator_scale.py fleet --jobs 100",
        "operator_scale.py fleet",
        "cluster_jobs.py",
        "obstacles.py",
        "recovery.py",
    ],
}


def possible_groups():
    groups = ["cpu"]
    if torch.cuda.is_available():
        groups.append("gpu")
    else:
        print("Leaving out the gpu group: CUDA finds no device")
    try:
        LocalCluster.check_machine()
        groups.append("cluster")
    except RuntimeError as error:
        print(f"Leaving out the cluster group: {error}")
    return groups


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS)
    failed = []
    for group in parser.parse_args().only or possible_groups():
        for command in GROUPS[group]:
            print(f"\n== {command}", flush=True)
            script, *options = shlex.split(command)
            if subprocess.call([sys.executable, Path(__file__).with_name(script), *options]):
                failed.append(command)
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
