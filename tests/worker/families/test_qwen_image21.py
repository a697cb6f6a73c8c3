"""Qwen-Image 2.1's optional references, and what its pipeline and processor say."""

import shutil

import numpy as np
import pytest
import torch

from stoker_api.encoder import EncoderSpec
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.train.task import MicroBatch
from stoker_worker.weights.hub import Hub
from support.checks import relative_error
from support.diffusion import build_task, losses, train
from support.encoding import encode
from support.families import CASES
from support.family_jobs import Study

KIND = "qwen-image-2.1-references"
CASE = CASES[KIND]
# An id, a caption, and how many references it has. Equal lengths let samples share a pass.
SAMPLES = [("a", "pier", 1), ("b", "sand", 0), ("c", "boat", 1), ("d", "two boats", 0)]
SAMPLES += [("e", "pier", 2), ("f", "", 1), ("g", "dune", 0), ("h", "two boats", 1)]


@pytest.fixture(scope="module")
def mixed(studies, tmp_path_factory):
    study, folder = studies(KIND), tmp_path_factory.mktemp("mixed")
    source = shutil.copytree(study.source, folder / "source")
    lines = ["name,file,caption,one,two"]
    for name, caption, count in SAMPLES:
        shutil.copy(source / "targets/0.png", source / f"{name}.png")
        given = [f"given-{at}/0.png" if at < count else "" for at in range(2)]
        lines.append(",".join([name, f"{name}.png", caption, *given]))
    (source / "table.csv").write_text("\n".join(lines))
    table = {"path": str(source), "metadata": "table.csv", "file": "{file}", "id": "{name}"}
    table |= {"references": ["{one}", "{two}"], "caption": {"missing": "empty"}}
    assert encode(study.encode_spec(folder / "dataset", source=table)) == {"written": len(SAMPLES)}
    return [{"path": str(folder / "dataset")}]


@pytest.mark.parametrize("dropout", [0, 0.999])
@torch.no_grad()
def test_each_sample_of_a_mixed_dataset_gets_its_own_text(dropout, mixed, studies, tmp_path):
    study, pipeline = studies(KIND), CASE.pipeline()
    task = build_task(study.train_spec(tmp_path, datasets=mixed, captionDropout=dropout))
    samples = {name: rest for name, *rest in SAMPLES}
    assert task.size == len(samples)
    for number in range(task.size):
        caption, count = samples[task.name(number)]
        (given,) = task.load(MicroBatch((number,), 0)).values()

        expected = CASE.text(pipeline, "" if dropout else caption, study.references[:count])

        assert sum(name.startswith("reference_") for name in given) == count
        for name, tensor in expected.items():
            assert relative_error(given[name][0], tensor) < 1e-5


def test_a_mixed_batch_trains_as_its_samples_do_alone(mixed, studies, tmp_path):
    def trained(name, **training):
        training |= {"globalBatchSize": len(SAMPLES), "steps": 3}
        options = {"datasets": mixed, "captionDropout": 0.4}
        return losses(train(studies(KIND).train_spec(tmp_path / name, training, **options)))

    assert trained("together") == pytest.approx(trained("apart", microBatchSize=1), rel=1e-5)


@pytest.mark.parametrize("settings", [None, '{"min_pixels": 65536, "max_pixels": 16777216}'])
@torch.no_grad()
def test_references_keep_their_size_whatever_the_processor_says(settings, studies, tmp_path):
    study = studies(KIND)
    model = shutil.copytree(study.model, tmp_path / "model")
    file = model / "processor/preprocessor_config.json"
    file.write_text(settings) if settings else file.unlink()
    encoder = Encoder(EncoderSpec(path=str(model)), Hub())
    pictures = [torch.from_numpy(np.array(each))[None] for each in study.references]

    (found,) = encoder.encode_captions(["pier"], references=pictures)

    expected = CASE.text(CASE.pipeline(), "pier", study.references)
    assert relative_error(found["text_embedding"], expected["text_embedding"]) < 1e-5


def test_a_distilled_pipelines_levels_are_sampled_and_exported(sampled, tmp_path):
    case, prompt = CASES["qwen-image-2.1"], {"text": "A pier", "steps": 9, "seed": 5}
    study = Study(case, tmp_path, case.build(sample_sigmas=[1.0, 0.9, 0.4]))

    train(study.train_spec(tmp_path / "run", {"learningRate": 0}, prompt))

    exported = case.load(tmp_path / "run/model")
    assert exported.config.sample_sigmas == [1.0, 0.9, 0.4]
    assert relative_error(sampled[0], study.drawn_by(exported, prompt)) < 1e-4
