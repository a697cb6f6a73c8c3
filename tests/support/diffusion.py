"""Encoded datasets for the diffusion task's tests, and jobs that run in the test's own process."""

import json
from pathlib import Path

import torch

from stoker_api.train import TrainJobSpec
from stoker_worker.diffusion.components import Components
from stoker_worker.distributed.group import Group
from stoker_worker.storage import open_store
from stoker_worker.train.run import run
from stoker_worker.train.task import Context
from stoker_worker.train.tasks.diffusion.task import DiffusionTask
from stoker_worker.weights.hub import Hub
from support.encoding import encode, job_spec, new_process, picture, write_video
from support.pipelines import save_pipeline

CAPTIONS = ["a Pier", "two boats in the fog", "sand"]
WIDTH, HEIGHT, FRAMES = 48, 32, 5


class Encoded:
    """A tiny pipeline in `model`, and `CAPTIONS`' photos or clips encoded for it in `dataset`."""

    def __init__(self, kind, folder, **fields):
        self.kind, self.source = kind, folder / "source"
        self.model, self.dataset = save_pipeline(kind, folder / "model"), str(folder / "dataset")
        self.source.mkdir()
        self.pixels = []
        for number, caption in enumerate(CAPTIONS):
            (self.source / f"{number}.txt").write_text(caption)
            if kind.startswith("wan"):
                file = self.source / f"{number}.mp4"
                self.pixels.append(write_video(file, FRAMES, seed=number, size=(WIDTH, HEIGHT)))
            else:
                self.pixels.append(picture(number, WIDTH, HEIGHT))
                self.pixels[-1].save(self.source / f"{number}.png")
        self.encode_again(self.dataset, **fields)

    def encode_again(self, output, model=None, **fields):
        sizes = {"size": {"width": WIDTH, "height": HEIGHT}, "video": {"frames": FRAMES}}
        encode(job_spec(model or self.model, self.source, output, **sizes | fields))
        return str(output)

    def spec(self, output, training=None, evaluation=None, checkpoint=None, **diffusion):
        diffusion = {"model": self.model, "datasets": [{"path": self.dataset}]} | diffusion
        return {
            "diffusion": {name: value for name, value in diffusion.items() if value is not None},
            "training": {"globalBatchSize": len(CAPTIONS), "steps": 1} | (training or {}),
            "evaluation": evaluation or {},
            "checkpoint": checkpoint or {},
            "output": {"path": str(output)},
        }


def train(spec, device="cpu", process=None):
    """Run a job to its end, and return its history."""
    try:
        run(TrainJobSpec.model_validate(spec), process or _process(device))
    finally:
        torch.set_flush_denormal(False)  # the loop's setting, which hypothesis refuses to run under
    return history(spec["output"]["path"])


def build_task(spec, device="cpu"):
    process, output = _process(device), open_store(spec["output"]["path"])
    torch.manual_seed(0)
    parsed = TrainJobSpec.model_validate(spec)
    return DiffusionTask(Context(parsed, process, Group(process), output, Hub()))


def history(output):
    return [json.loads(line) for line in open_store(str(output)).read("history.jsonl").splitlines()]


def losses(lines):
    return [line["loss"] for line in lines if "loss" in line]


def sample_files(output):
    return sorted(Path(output).glob("samples/*/*"))


def record_samples(folder, rank):
    """A `Workers` setup: each rank lists the samples that it computes a gradient for."""
    load, backward = DiffusionTask.load, DiffusionTask.backward

    def load_with_names(task, batch):
        return load(task, batch), [(batch.epoch, task.name(sample)) for sample in batch.ids]

    def listing_backward(task, inputs, weight):
        with Path(folder, f"{rank}.jsonl").open("a") as file:
            file.writelines(json.dumps(name) + "\n" for name in inputs[1] if weight)
        return backward(task, inputs[0], weight)

    DiffusionTask.load, DiffusionTask.backward = load_with_names, listing_backward


def without_text_encoders(rank):
    """A `Workers` setup: loading one crashes."""
    del Components.load_text


def _process(device):
    return new_process("cuda:0" if device == "cuda" else device)
