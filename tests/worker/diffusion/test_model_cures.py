"""Each refusal of a model or a dataset names a cure, and a job that follows it can train."""

import json
import re
import shutil

import pytest
import torch
from huggingface_hub import constants

from stoker_api.protocol import BadInput
from stoker_worker.train.task import MicroBatch
from support.diffusion import FRAMES, HEIGHT, WIDTH, build_task
from support.encoding import encode, job_spec, picture, write_video
from support.originals import hugging_face_clip, open_clip, prefixed, tiny_clip
from support.pipelines import (
    original_image_vae,
    original_unet,
    plain_image_vae,
    save_pipeline,
    save_tensors,
    tiny_pipeline,
)


def refusal(spec, words):
    with pytest.raises(BadInput, match=words) as error:
        build_task(spec)
    return error.value.message


def assert_trains(spec):
    task = build_task(spec)
    assert task.loss(task.load(MicroBatch((0,), 0))).isfinite()


def datasets(path, **fields):
    return [{"path": str(path), **fields}]


@pytest.mark.parametrize(
    ("kind", "fields", "cure"),
    [
        ("pixart", {"model": None, "config": {"in_channels": 3}}, "Remove in_channels"),
        ("pixart", {"model": None, "config": {"caption_channels": 3}}, "Remove caption_ch"),
        ("pixart", {"model": None, "config": {"layers": 1}}, "It takes .*num_layers"),
        ("sd", {"scheduler": {"_class_name": "os"}}, "Set diffusion.scheduler._class_name"),
        ("sd", {"scheduler": {"prediction_type": "x"}}, "set it in diffusion.scheduler"),
        ("sd", {"lora": {"targetModules": ["to_z"]}}, "linear layers are: .*to_q"),
    ],
)
def test_a_setting_is_corrected(kind, fields, cure, encoded, tmp_path):
    refusal(encoded(kind).spec(tmp_path, **fields), cure)
    right = {
        "config": {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16},
        "scheduler": {"_class_name": "DDIMScheduler", "prediction_type": "sample"},
        "lora": {"targetModules": ["to_q"]},
    }
    assert_trains(encoded(kind).spec(tmp_path, **{name: right.get(name) for name in fields}))


@pytest.mark.parametrize("kind", ["sd", "flux"])
def test_every_layer_that_a_refusal_lists_can_be_adapted(kind, encoded, tmp_path):
    message = refusal(encoded(kind).spec(tmp_path, lora={"targetModules": ["to_z"]}), "layers are")
    listed = message.rpartition("are: ")[2].removesuffix(".").split(", ")
    assert_trains(encoded(kind).spec(tmp_path, lora={"targetModules": listed}))


@pytest.mark.parametrize(
    ("kind", "other", "seed"),
    [
        ("sd", "pixart", 0),
        ("pixart", "pixart", 1),
        ("wan", "wan-i2v", 0),
        ("wan-i2v", "wan-flf", 0),
    ],
)
def test_a_dataset_is_encoded_again_as_told(kind, other, seed, encoded, tmp_path):
    data, target = encoded(kind), save_pipeline(other, tmp_path / "other", seed)
    model, dataset = {"path": data.model}, data.dataset
    for attempt in range(5):
        try:
            return assert_trains(data.spec(tmp_path, model=target, datasets=datasets(dataset)))
        except BadInput as error:
            cure = re.search(r"Encode it again, with model\.(\w+):? (.*)\.$", error.message)
        model[cure[1]] = target if cure[1] == "imageEncoder" else cure[2]
        dataset = data.encode_again(tmp_path / str(attempt), model)
    pytest.fail("the cures lead nowhere")


def test_a_denoiser_of_another_width_needs_its_own_pipeline(encoded, tmp_path):
    data, pipeline = encoded("sd"), tiny_pipeline("sd")
    pipeline.text_encoder = tiny_pipeline("flux").text_encoder
    pipeline.unet = type(pipeline.unet).from_config(pipeline.unet.config, cross_attention_dim=16)
    pipeline.save_pretrained(tmp_path / "narrow")
    unet = str(tmp_path / "narrow/unet")
    refusal(data.spec(tmp_path, model=unet), "this model's pipeline as model.path")
    again = data.encode_again(tmp_path / "again", str(tmp_path / "narrow"))
    assert_trains(data.spec(tmp_path, model=unet, datasets=datasets(again)))


def test_a_checkpoint_with_its_own_vae_encodes_the_dataset(encoded, tmp_path):
    data = encoded("sd")
    vae = {f"first_stage_model.{k}": v for k, v in original_image_vae(plain_image_vae()).items()}
    file = save_tensors(original_unet(tiny_pipeline("sd").unet) | vae, tmp_path / "sd.safetensors")
    refusal(data.spec(tmp_path, model=file), f"with model.vae: {file}")
    again = data.encode_again(tmp_path / "again", {"path": data.model, "vae": file})
    assert_trains(data.spec(tmp_path, model=file, datasets=datasets(again)))


@pytest.mark.parametrize("kind", ["sd", "sdxl"])
def test_a_checkpoint_with_tuned_text_encoders_encodes_the_dataset(kind, encoded, tmp_path):
    data, unet = encoded(kind), tiny_pipeline(kind).unet
    clip = hugging_face_clip(tiny_clip("CLIPTextModel"))
    text, sizes = prefixed("cond_stage_model.transformer.", clip), {"cross_attention_dim": 128}
    if kind == "sdxl":
        large = tiny_clip("CLIPTextModelWithProjection", activation="gelu")
        text = prefixed("conditioner.embedders.0.transformer.", clip)
        text |= prefixed("conditioner.embedders.1.model.", open_clip(large))
        pooled = 6 * 8 + large.config.projection_dim
        sizes = {"cross_attention_dim": 256, "projection_class_embeddings_input_dim": pooled}
    # Heads of CLIP's published width make its states wider than the tiny pipeline's.
    unet = type(unet).from_config(unet.config, **sizes)
    file = save_tensors(original_unet(unet) | text, tmp_path / "tuned.safetensors")
    fields = dict.fromkeys(["textEncoder", "textEncoder2"][: 1 + (kind == "sdxl")], file)
    dataset = datasets(data.encode_again(tmp_path / "again", {"path": data.model} | fields))
    config = json.loads(unet.to_json_string())
    assert_trains(data.spec(tmp_path, model=file, datasets=dataset, config=config))

    key = next(key for key in text if key.endswith("token_embedding.weight"))
    other = save_tensors(original_unet(unet) | text | {key: -text[key]}, tmp_path / "other.sft")
    spec = data.spec(tmp_path, model=other, datasets=dataset, config=config)
    refusal(spec, f"with model.textEncoder: {other}")


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_file_is_given_the_config_that_cannot_be_found(encoded, offline_cache, tmp_path):
    data, unet = encoded("sd"), tiny_pipeline("sd").unet
    apart = {"family": "sd", "vae": data.model, "textEncoder": data.model}
    dataset = datasets(data.encode_again(tmp_path / "apart", apart))
    file = save_tensors(original_unet(unet), tmp_path / "unet.safetensors")
    refusal(data.spec(tmp_path, model=file, datasets=dataset), "give it as diffusion.config")
    config = json.loads(unet.to_json_string())
    assert_trains(data.spec(tmp_path, model=file, datasets=dataset, config=config))


def test_a_scheduler_that_the_cache_lacks_is_not_guessed(encoded, offline_cache, tmp_path):
    data, snapshot = encoded("sd"), offline_cache / f"models--owner--model/snapshots/{'1' * 40}"
    shutil.copytree(data.model, snapshot, ignore=shutil.ignore_patterns("scheduler"))
    refusal(data.spec(tmp_path, model="owner/model"), "only a part of owner/model.* no scheduler")
    shutil.copytree(data.model, snapshot, dirs_exist_ok=True)
    assert_trains(data.spec(tmp_path, model="owner/model"))


def test_zero_snr_needs_a_scheduler_that_has_it(encoded, tmp_path):
    marks = {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}
    file = save_tensors(original_unet(tiny_pipeline("sd").unet) | marks, tmp_path / "sd.sft")
    spec = encoded("sd").spec(tmp_path, model=file, scheduler={"_class_name": "PNDMScheduler"})
    message = refusal(spec, "cannot end at zero SNR")
    spec["diffusion"]["scheduler"]["_class_name"] = message.split()[-1].removesuffix(".")
    assert_trains(spec)


@pytest.mark.parametrize(
    ("kind", "channels", "form"),
    [
        ("sd", {"in_channels": 9}, "folder"),
        ("sd", {"in_channels": 9}, "file"),
        ("flux", {"in_channels": 384, "out_channels": 64}, "folder"),
        ("flux", {"in_channels": 384, "out_channels": 64}, "file"),
        ("wan", {"in_channels": 48}, "folder"),
    ],
)
def test_no_encoding_helps_a_model_with_other_inputs(kind, channels, form, encoded, tmp_path):
    base = getattr(tiny_pipeline(kind), "unet" if kind == "sd" else "transformer")
    wide = type(base).from_config(base.config, **channels)
    wide.save_pretrained(tmp_path / "folder")
    weights = original_unet(wide) if kind == "sd" else wide.state_dict()
    models = {"folder": str(tmp_path / "folder"), "file": save_tensors(weights, tmp_path / "a.sft")}

    message = refusal(encoded(kind).spec(tmp_path, model=models[form]), "inpainting, Fill")

    assert "Encode" not in message and "Train the model that it was made from" in message
    assert_trains(encoded(kind).spec(tmp_path))


def test_a_condition_is_as_long_as_its_sample(encoded, tmp_path):
    data, source = encoded("wan-i2v"), tmp_path / "source"
    write_video(source / "a.mp4", FRAMES, size=(WIDTH, HEIGHT))
    picture(0, WIDTH, HEIGHT).save(source / "a.png")
    (source / "pairs.csv").write_text("id,clip,still,text\n1,a.mp4,a.png,a pier\n")
    streams = {"clip": "{clip}", "copy": "{clip}", "still": "{still}"}
    table = {"path": source, "metadata": "pairs.csv", "id": "{id}", "streams": streams}
    sizes = {"size": {"width": WIDTH, "height": HEIGHT}, "video": {"frames": FRAMES}}
    encode(job_spec({"path": data.model, "conditioning": "none"}, table, tmp_path / "out", **sizes))

    def spec(stream, condition, **fields):
        paired = datasets(tmp_path / "out", stream=stream, conditionStream=condition)
        return data.spec(tmp_path, datasets=paired, **fields)

    refusal(spec("clip", "still"), "a clip of 5 frames, but its condition is a still image")
    refusal(spec("still", "clip"), "is a still image, but .* Give both streams clips")
    assert_trains(spec("clip", "copy"))
    assert_trains(data.spec(tmp_path))  # only clips, with their first frames

    text_to_video = encoded("wan").model
    refusal(spec("clip", "copy", model=text_to_video), "Remove that")
    assert_trains(spec("clip", None, model=text_to_video))
