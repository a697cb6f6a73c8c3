"""What Krea 2's pipeline says in its index, and its shift in training."""

import json
import shutil

import diffusers
import pytest

from stoker_api.encoder import EncoderSpec
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.weights.hub import Hub
from support.checks import relative_error
from support.diffusion import build_task, train
from support.families import CASES
from support.family_jobs import Study

CASE = CASES["krea2"]
PROMPT = {"text": "A pier", "steps": 4, "seed": 5}


@pytest.mark.parametrize(
    "options", [{"is_distilled": True}, {"text_encoder_select_layers": (1, 3)}], ids=str
)
def test_samples_follow_the_index(options, sampled, tmp_path):
    parts = CASE.parts() if "is_distilled" in options else CASE.parts(text_layers=3, taps=2)
    pipeline = diffusers.Krea2Pipeline(**parts, **options)
    study = Study(CASE, tmp_path, pipeline)

    train(study.train_spec(tmp_path / "run", {"learningRate": 0}, PROMPT, lora={}))

    assert relative_error(sampled[0], study.drawn_by(pipeline, PROMPT)) < 1e-4


def test_only_other_layers_make_the_cached_text_stale(studies, tmp_path):
    model = shutil.copytree(studies("krea2").model, tmp_path / "model")
    index = json.loads((model / "model_index.json").read_text())

    def key(**entries):
        (model / "model_index.json").write_text(json.dumps(index | entries))
        return Encoder(EncoderSpec(path=str(model)), Hub()).text_key

    assert key() == key(is_distilled=True) != key(text_encoder_select_layers=list(range(1, 13)))


def test_a_large_picture_trains_at_the_end_of_the_shifts_range(studies, tmp_path):
    objective = build_task(studies("krea2").train_spec(tmp_path)).objective
    config = objective.scheduler.config
    assert objective.family.log_shift(config, 256**2, None) == pytest.approx(1.15)
