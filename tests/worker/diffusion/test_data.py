"""Which samples a job draws, and which datasets it refuses."""

import shutil
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from stoker_api.diffusion import DiffusionSpec
from stoker_api.protocol import BadInput
from stoker_worker.diffusion import training_set
from stoker_worker.diffusion.objective import Objective
from stoker_worker.families import all_families
from stoker_worker.storage import open_store
from stoker_worker.train.task import MicroBatch
from stoker_worker.train.tasks.diffusion import data as data_module
from support.diffusion import Encoded, build_task, losses, train
from support.pipelines import save_pipeline


def test_datasets_repeat_and_a_held_out_file_is_in_none_of_them(encoded, tmp_path):
    data = encoded("pixart")
    small = data.encode_again(tmp_path / "small", size={"width": 16, "height": 16})
    datasets = [{"path": data.dataset}, {"path": small, "repeats": 3}]

    task = build_task(data.spec(tmp_path / "run", datasets=datasets, validationFraction=0.3))

    trained = Counter((task.name(sample), task.shape(sample, 0)) for sample in range(task.size))
    assert sorted(trained.values()) == [1, 1, 3, 3]
    (held_out,) = {task.name(sample) for sample in task.data.held_out}
    assert len(task.data.held_out) == 2 and held_out not in {name for name, _ in trained}


def test_crops_and_flips_take_turns_and_tell_sdxl_where_they_lie(encoded, tmp_path):
    data = encoded("sdxl")
    size = {"width": 32, "height": 32, "crops": 2, "flip": True}
    datasets = [{"path": data.encode_again(tmp_path / "crops", size=size)}]
    task = build_task(data.spec(tmp_path / "run", datasets=datasets))

    sample = task.data[0]
    assert sorted(sample.variant(epoch) for epoch in range(4)) == [0, 1, 2, 3]
    centre = next(epoch for epoch in range(4) if sample.variant(epoch) == 0)
    assert task.load(MicroBatch((0,), centre))[""]["sizes"].tolist() == [[32, 48, 0, 8, 32, 32]]


def test_the_held_out_loss_has_fixed_noise_and_picks_the_model(encoded, tmp_path):
    data, evaluation = encoded("pixart"), {"everySteps": 1, "metric": "loss"}
    options = {"lora": {}, "validationFraction": 0.5, "captionDropout": 0.5}
    still = train(data.spec(tmp_path / "a", {"steps": 2, "learningRate": 0}, evaluation, **options))
    moving = train(data.spec(tmp_path / "b", {"steps": 2}, evaluation, **options))

    for lines, distinct in [(still, 1), (moving, 2)]:
        assert len({line["eval"]["loss"] for line in lines if "eval" in line}) == distinct
        assert len(set(losses(lines))) == 2


def test_a_dataset_streams_from_s3(encoded, s3, tmp_path, monkeypatch):
    data, store = encoded("wan"), open_store(s3)
    for entry in open_store(data.dataset).list():
        store.write(f"data/{entry.key}", open_store(data.dataset).read(entry.key))
    evaluation = {"prompts": [{"text": "a", "steps": 1}]}
    expected = train(data.spec(tmp_path, {"steps": 3}, evaluation, lora={}))

    monkeypatch.setattr(data_module, "_KEPT_BYTES", 0)
    datasets = [{"path": f"{s3}/data"}]
    found = train(data.spec(f"{s3}/run", {"steps": 3}, evaluation, lora={}, datasets=datasets))

    assert found == expected
    assert store.exists("run/samples/step-00000003/00-a.mp4")


def test_a_dataset_that_changes_is_noticed(tmp_path, monkeypatch, caplog):
    data = Encoded("pixart", tmp_path)
    monkeypatch.setattr(data_module, "_KEPT_BYTES", 0)
    monkeypatch.setattr(training_set, "_CHANGE_CHECK_SECONDS", 0)
    train(data.spec(tmp_path / "run", lora={}))
    running = build_task(data.spec(tmp_path / "run", lora={}))

    (data.source / "0.txt").write_text("another caption")
    data.encode_again(data.dataset)

    with pytest.raises(BadInput, match="changed while it was being read"):
        running.load(MicroBatch((0,), 0))
    assert "changed under this run" in caplog.text
    with pytest.raises(BadInput, match=r"1 changed .* training\.allowDataChange"):
        train(data.spec(tmp_path / "run", {"steps": 2}, lora={}))


@pytest.mark.parametrize(("part", "name"), [("vae", "VAE"), ("textEncoder", "text encoder")])
def test_a_dataset_from_other_encoders_is_refused_by_name(part, name, encoded, tmp_path):
    data, other = encoded("pixart"), save_pipeline("pixart", tmp_path / "other", seed=1)
    foreign = data.encode_again(tmp_path / "foreign", {"path": data.model, part: other})
    datasets = [{"path": data.dataset}, {"path": foreign}]
    for model in [{}, {"model": None, "config": {}}]:
        with pytest.raises(BadInput, match=f"{foreign} was encoded with the {name} {other}"):
            build_task(data.spec(tmp_path / "run", datasets=datasets, **model))


def test_a_denoiser_alone_trains_as_its_pipeline_does(encoded, tmp_path):
    data = encoded("wan")
    renames = {"attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", "to_": ""}
    renames |= {"net.0.proj": "0", "net.2": "2", "norm2": "norm3", "proj_out": "head.head"}
    renames |= {"condition_embedder.": "", "time_proj": "time_projection.1"}
    renames |= {"embedder.linear_1": "embedding.0", "embedder.linear_2": "embedding.2"}
    renames |= {".scale_shift_table": ".modulation", "scale_shift_table": "head.modulation"}
    weights = load_file(f"{data.model}/transformer/diffusion_pytorch_model.safetensors")
    for old, new in renames.items():
        weights = {key.replace(old, new): tensor for key, tensor in weights.items()}
    save_file(weights, tmp_path / "original.safetensors")
    bare = shutil.copytree(data.model, tmp_path / "bare", ignore=shutil.ignore_patterns("text_*"))
    expected = train(data.spec(tmp_path / "run", lora={}))

    for model in (tmp_path / "original.safetensors", bare / "transformer", bare):
        assert (
            train(data.spec(tmp_path / f"run-{model.name}", lora={}, model=str(model))) == expected
        )

    del weights["blocks.0.self_attn.q.weight"]
    save_file(weights, tmp_path / "short.safetensors")
    with pytest.raises(BadInput, match="1 missing"):
        build_task(data.spec(tmp_path / "short", model=str(tmp_path / "short.safetensors")))


def test_a_checkpoint_with_a_text_encoder_of_its_own_is_refused(encoded, tmp_path):
    data, other = encoded("sd"), save_pipeline("sd", tmp_path / "other", seed=1)
    unet = load_file(f"{data.model}/unet/diffusion_pytorch_model.safetensors")
    text = load_file(f"{other}/text_encoder/model.safetensors")
    own = {f"cond_stage_model.transformer.{key}": tensor for key, tensor in text.items()}
    save_file(unet | own, tmp_path / "tuned.safetensors")
    with pytest.raises(BadInput, match=r"text encoder .* uses other weights, in .*tuned"):
        build_task(data.spec(tmp_path / "run", model=str(tmp_path / "tuned.safetensors")))


@pytest.mark.parametrize(
    ("kind", "model", "fields", "message"),
    [
        ("sd", "pixart", {}, "encoded for sd, but .* is pixart"),
        ("pixart", "flux", {}, "encoded for pixart, but .* is flux"),
        ("wan-i2v", "sd", {}, "encoded for wan, but .* is sd"),
        ("wan", "wan-i2v", {}, "needs model.conditioning: firstFrame"),
        ("wan-i2v", "wan-flf", {}, "needs model.conditioning: firstAndLastFrame"),
        ("pixart", None, {"config": {"layers": 1}}, "has layers, which PixArtTransformer2DModel"),
        ("pixart", None, {"config": {"in_channels": 3}}, "for in_channels 4, but .* has 3"),
        ("sd", "sd", {"scheduler": {"predictiontype": "x"}}, "has predictiontype"),
        ("sd", "sd", {"scheduler": {"prediction_type": "x"}}, "cannot train for"),
        ("sd", "sd", {"scheduler": {"_class_name": "os"}}, "no scheduler os"),
        ("sd", "sd", {"validationFraction": 0.99}, "holds out all 3"),
        ("sd", "sd", {"lora": {"targetModules": ["to_z"]}}, "names to_z"),
        ("sd", "sd", {"evaluation": {"metric": "loss"}}, "need diffusion.validationFraction"),
    ],
)
def test_a_job_that_cannot_work_says_why(kind, model, fields, message, encoded, tmp_path):
    with pytest.raises(BadInput, match=message):
        build_task(encoded(kind).spec(tmp_path, model=model and encoded(model).model, **fields))


@pytest.mark.parametrize(
    ("kind", "prompt", "message"),
    [
        ("flux", {"width": 40}, "multiples of 16"),
        ("flux", {"negative": "fog"}, "takes no negative"),
        ("sd", {"frames": 5}, "only for video"),
        ("wan", {"frames": 8}, "1 more than a multiple of 4"),
        ("wan", {"image": "a.png"}, "takes no image"),
        ("wan-i2v", {}, "needs an image"),
        ("wan-i2v", {"image": "absent.png"}, "absent.png cannot be read"),
        ("wan-i2v", {"image": __file__}, "cannot be read"),
        ("wan-flf", {"image": "a.png"}, "set lastImage"),
    ],
)
def test_a_bad_prompt_fails_before_the_first_step(kind, prompt, message, encoded, tmp_path):
    with pytest.raises(BadInput, match=message):
        build_task(encoded(kind).spec(tmp_path, evaluation={"prompts": [{"text": "a"} | prompt]}))


@given(
    prediction=st.sampled_from(["epsilon", "v_prediction", "sample", "flow_prediction"]),
    quantiles=st.lists(st.floats(0, 1, allow_subnormal=False), min_size=2, max_size=2).map(sorted),
    shift=st.none() | st.floats(0.1, 20),
    sampling=st.sampled_from(["auto", "uniform", "logitNormal"]),
)
def test_noise_levels_are_ordered_in_range_and_finite(prediction, quantiles, shift, sampling):
    fields = {"timesteps": {"shift": shift, "sampling": sampling}, "minSnrGamma": 5}
    spec = DiffusionSpec.model_validate({"model": "m", "datasets": [{"path": "d"}], **fields})
    scheduler = {"_class_name": "DPMSolverMultistepScheduler", "prediction_type": prediction}
    objective = Objective(
        spec, all_families()["pixart"]({}, {}), scheduler | {"rescale_betas_zero_snr": True}
    )

    low, high = (
        objective.noised(torch.ones(4, 2, 2), torch.ones(4, 2, 2), q, (0, 1)) for q in quantiles
    )

    assert 0 <= low.timestep <= high.timestep + 1e-9 <= 1000 + 1e-9
    assert all(0 <= each.weight <= 5 and each.noisy.isfinite().all() for each in (low, high))
