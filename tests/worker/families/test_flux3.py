"""What the shared suite does not reach in FLUX.3 and its modular pipeline."""

import json
import shutil

import pytest
import torch

from stoker_api.encoder import EncoderSpec
from stoker_api.protocol import BadInput
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.families import all_families
from stoker_worker.train.task import Context, MicroBatch
from stoker_worker.weights.hub import Hub
from support.checks import relative_error
from support.diffusion import build_task, losses, train
from support.encoding import encode
from support.families import CASES
from support.family_jobs import Study
from support.pipelines import save_tensors

BASE, DISTILLED = CASES["flux3"], CASES["flux3-distilled"]
PROMPT = {"text": "A pier", "steps": 4, "seed": 5}
INDEX = "modular_model_index.json"


def test_a_moved_export_draws_with_its_own_weights_and_scheduler(studies, sampled, tmp_path):
    study, moved = studies("flux3"), tmp_path / "moved"
    spec = study.train_spec(
        tmp_path / "run", {"learningRate": 0.03}, PROMPT, scheduler={"shift": 2}
    )
    train(spec)

    shutil.move(tmp_path / "run/model", moved)

    assert relative_error(study.drawn_by(BASE.load(moved), PROMPT), sampled[0]) < 1e-4
    index, source = (json.loads((each / INDEX).read_text()) for each in (moved, study.model))
    assert index.pop("prompt_upsampler") == source["prompt_upsampler"]
    entries = [each for each in index.values() if isinstance(each, list)]
    assert [each[2]["pretrained_model_name_or_path"] for each in entries] == [None] * 5
    assert index["tokenizer"][1] == "Qwen3VLProcessor"
    assert not list(moved.glob("tokenizer/*.safetensors"))
    assert losses(train(study.train_spec(tmp_path / "again", model=str(moved))))


def test_a_distilled_file_on_the_base_models_dataset_is_exported_as_distilled(
    studies, sampled, tmp_path
):
    study, stock = studies("flux3"), DISTILLED.pipeline()
    file = save_tensors(DISTILLED.in_single_file(stock.transformer), tmp_path / "klein.safetensors")

    train(study.train_spec(tmp_path / "run", {"learningRate": 0}, PROMPT, model=file))

    for pipeline in (stock, DISTILLED.load(tmp_path / "run/model")):
        assert type(pipeline).__name__ == "Flux3DistilledModularPipeline"
        assert relative_error(study.drawn_by(pipeline, PROMPT), sampled[0]) < 1e-4


def test_a_flow_map_trains_on_steps_that_end_where_they_start(studies, tmp_path):
    task, calls = build_task(studies("flux3-distilled").train_spec(tmp_path)), []
    task.model.register_forward_pre_hook(lambda *call: calls.append(call[2]), with_kwargs=True)

    task.loss(task.load(MicroBatch((0, 1), 0)))

    assert torch.equal(calls[0]["target_timestep"], calls[0]["timestep"])


def test_captions_of_other_padded_lengths_do_not_change_each_other(tmp_path):
    study = Study(BASE, tmp_path, captions=["sand", "long " * 20, "fog"])

    def loss(name, **training):
        return losses(train(study.train_spec(tmp_path / name, training, lora={})))

    assert loss("together") == pytest.approx(loss("apart", microBatchSize=1), rel=1e-6)


def test_a_caption_is_forecast_and_cut_at_its_padded_length(studies):
    path = str(studies("flux3").model)
    assert Encoder(EncoderSpec(path=path), Hub()).text_floats("sand") == 80 * 128

    encoder = Encoder(EncoderSpec.model_validate({"path": path, "maxTokens": 100}), Hub())
    encoded = encoder.encode_captions(["sand", "long " * 14, "long " * 50])
    assert [len(each["text_embedding"]) for each in encoded] == [80, 100, 100]


def test_fsdp_refuses_samples_with_and_without_references(studies, tmp_path, monkeypatch):
    study = studies("flux3-distilled")
    spec = study.encode_spec(tmp_path / "plain")
    del spec["source"]["references"]
    encode(spec)
    datasets = [{"path": str(study.dataset)}, spec["output"]]
    assert losses(train(study.train_spec(tmp_path / "run", datasets=datasets, lora={})))

    monkeypatch.setattr(Context, "sharded", True)
    with pytest.raises(BadInput, match="FSDP cannot train on both"):
        build_task(study.train_spec(tmp_path / "sharded", datasets=datasets))


def test_a_lora_of_any_layer_fits_the_original_file():
    model = DISTILLED.pipeline().transformer
    linear = {k: v for k, v in model.named_modules() if isinstance(v, torch.nn.Linear)}
    layers = {name: (torch.eye(each.in_features), each.weight) for name, each in linear.items()}

    lora = all_families()["flux3"]({}, {}).comfy_lora(layers)

    original = BASE.in_single_file(model)
    ups = {key: up for key, up in lora.items() if "lora_B" in key}
    assert len(ups) == len(linear)
    for key, up in ups.items():
        assert torch.equal(
            up, original[key.removeprefix("diffusion_model.").replace(".lora_B", "")]
        )
