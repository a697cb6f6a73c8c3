"""What a job writes, beside diffusers' own numbers."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import ImageOps

from stoker_api import manifests
from stoker_api.protocol import BadInput
from stoker_worker.dataset import Dataset
from stoker_worker.encode.execute import device_queue
from support.checks import relative_error
from support.encoding import (
    assert_photos_encoded,
    encode,
    job_spec,
    picture,
    read_report,
    read_rows,
    reference_latent,
    tensor,
    write_photos,
    write_video,
)
from support.inputs import real_input
from support.pipelines import save_pipeline, save_wan_originals, tiny_pipeline

FASTVIDEO_T2V = [
    "id",
    *(
        f"{t}_{end}"
        for t in ("vae_latent", "text_embedding")
        for end in ("bytes", "shape", "dtype")
    ),
    *["file_name", "caption", "media_type", "width", "height", "num_frames", "duration_sec", "fps"],
]


def test_photos_on_each_kind_of_storage(pixart, pixart_vae, location):
    ids = write_photos(f"{location}/photos", 5)
    assert encode(job_spec(pixart, f"{location}/photos", f"{location}/out")) == {"written": 5}
    assert_photos_encoded(f"{location}/out", ids, pixart_vae)
    dataset = Dataset(f"{location}/out")
    rows = read_rows(f"{location}/out")
    for example in dataset.examples():
        tensors = dataset.read(example.variants[0])
        assert torch.equal(tensors["vae_latent"], tensor(rows[example.id]))
        assert len(tensors["text_embedding"]) == example.tokens
    assert dataset.empty_caption()["text_embedding"].shape == (1, 32)


def test_wan_rows_are_fastvideos(wan, tmp_path):
    pixels = write_video(tmp_path / "in/a/clip.v1.mp4", 12, size=(48, 32))
    picture(1, 48, 32).save(tmp_path / "in/still.png")
    source = {"path": tmp_path / "in", "caption": {"text": "a cat"}}
    size = {"width": 48, "height": 32}
    encode(job_spec(wan, source, tmp_path / "out", size=size, video={"frames": 9}))
    rows, pipeline = read_rows(tmp_path / "out"), tiny_pipeline("wan")
    clip, still = rows["a/clip.v1.mp4"], rows["still.png"]
    assert list(clip)[:15] == FASTVIDEO_T2V
    facts = ("media_type", "width", "height", "num_frames", "fps", "duration_sec")
    assert [clip[fact] for fact in facts] == ["video", 48, 32, 3, 10.0, 0.9]
    assert [still[fact] for fact in facts] == ["image", 48, 32, 1, 0.0, 0.0]
    assert relative_error(tensor(clip), reference_latent(pipeline.vae, pixels[:9])) < 1e-4
    one_frame = np.asarray(picture(1, 48, 32))[None]
    assert relative_error(tensor(still), reference_latent(pipeline.vae, one_frame)) < 1e-4
    with torch.no_grad():
        text = pipeline.text_encoder(**pipeline.tokenizer("a cat", return_tensors="pt"))[0][0]
    assert relative_error(tensor(clip, "text_embedding"), text) < 1e-4


def test_one_row_to_a_row_group(pixart, tmp_path):
    write_photos(tmp_path / "in", 40)
    encode(job_spec(pixart, tmp_path / "in", tmp_path / "out"))
    footers = [pq.read_metadata(file) for file in (tmp_path / "out").rglob("*.parquet")]
    assert max(footer.num_rows for footer in footers) > 1
    assert all(footer.num_row_groups == footer.num_rows for footer in footers)
    left = {path.name for path in (tmp_path / "out/.stoker").rglob("*") if path.is_file()}
    assert not any(name.endswith(".rows") or name == "shards.jsonl" for name in left)


def test_the_paired_video_manifest(tmp_path, monkeypatch, passes):
    spec = manifests.load(real_input("manifests/paired-video.yaml"))[0].spec.to_dict()
    pipeline = tiny_pipeline("wan")
    spec["model"] = save_wan_originals(pipeline, tmp_path / "models")
    spec["size"] |= {"width": 48, "height": 32}
    spec["video"]["frames"] = 9
    spec["maxFailures"] = 1
    root, clips = tmp_path / "SpatialVID", {}
    lines = ["id,video path,annotation path"]
    for seed, (name, frames) in enumerate([("007", 12), ("008", 6), ("009", 12)]):
        lines.append(f"{name},videos/g1/{name}.mp4,annotations/g1/{name}")
        for stream, folder in [("gt", "videos/g1"), ("corrupted", "generated")]:
            path = root / folder / f"{name}.mp4"
            clips[stream, name] = write_video(path, frames, seed=seed + len(stream), size=(48, 32))
        (root / "annotations/g1" / name).mkdir(parents=True)
        caption = json.dumps({"SceneDescription": f"scene {name}"})
        (root / "annotations/g1" / name / "caption.json").write_text(caption)
    (root / "data/train").mkdir(parents=True)
    (root / "data/train/SpatialVID_HQ_metadata.csv").write_text("\n".join(lines))
    (root / "videos/g1/009.mp4").write_bytes(b"not a video")
    monkeypatch.chdir(tmp_path)

    assert encode(spec) == {"written": 2, "failed": 1}
    assert passes["captions"] == 2 + 1  # once for both streams, and the empty one
    assert read_report("encoded/spatialvid")["009"]["file"] == "videos/g1/009.mp4"
    for stream in ("gt", "corrupted"):
        rows = read_rows("encoded/spatialvid", stream)
        assert {name: row["caption"] for name, row in rows.items()} == {
            "007": "scene 007",
            "008": "scene 008",
        }
        padded = clips[stream, "008"][[0, 1, 2, 3, 4, 5, 5, 5, 5]]
        assert relative_error(tensor(rows["008"]), reference_latent(pipeline.vae, padded)) < 1e-4
    with pytest.raises(BadInput, match="has the streams corrupted, gt"):
        Dataset("encoded/spatialvid").examples()

    passes.clear()
    write_video(root / "generated/007.mp4", 12, seed=99)
    (root / "generated/009.mp4").unlink()
    assert encode(spec) == {"written": 1, "reused": 1, "failed": 1}
    assert (passes["clips"], passes["captions"]) == (1, 0)


@pytest.mark.parametrize("window", ["head", "center", "chunk"])
def test_paired_streams_of_unlike_sizes_get_the_same_shapes(wan, tmp_path, window):
    write_video(tmp_path / "in/a/clip.mp4", 30, size=(96, 32))
    write_video(tmp_path / "in/b/clip.mp4", 15 if window == "chunk" else 7, size=(48, 32))
    streams = {"a": "{path}", "b": "b/{name}"}
    source = {"path": tmp_path / "in", "include": ["a/*"], "streams": streams, "id": "{stem}"}
    source["caption"] = {"fileName": True}
    size, video = {"resolution": 32, "multipleOf": 16}, {"frameBuckets": [5, 9], "window": window}
    encode(job_spec(wan, source, tmp_path / "out", size=size, video=video))
    expected = {"clip#chunk0": 3, "clip#chunk1": 2} if window == "chunk" else {"clip": 2}
    for stream in streams:
        shapes = {i: r["vae_latent_shape"] for i, r in read_rows(tmp_path / "out", stream).items()}
        assert shapes == {name: [16, frames, 2, 6] for name, frames in expected.items()}


def test_every_bucket_is_kept_with_its_crops_and_flips(tmp_path):
    (tmp_path / "in").mkdir()
    for name, size in {"square": (64, 64), "wide": (256, 64), "tall": (50, 120)}.items():
        picture(len(name), *size).save(tmp_path / f"in/{name}.png")
    picture(0, 20, 90).save(tmp_path / "in/tiny.png")
    size = {"resolution": 64, "multipleOf": 16, "crops": 2, "flip": True, "minSource": 40}
    source = {"path": tmp_path / "in", "caption": {"fileName": True, "prefix": "sks, "}}
    spec = job_spec(save_pipeline("sdxl", tmp_path / "sdxl"), source, tmp_path / "out", size=size)
    assert encode(spec) == {"written": 3, "skipped": 1}
    assert "below size.minSource" in read_report(tmp_path / "out")["tiny.png"]["reason"]
    examples = {example.id: example for example in Dataset(str(tmp_path / "out")).examples()}
    assert {name: {v.row.shape for v in e.variants} for name, e in examples.items()} == {
        "square.png": {(4, 8, 8)},
        "wide.png": {(4, 4, 16)},
        "tall.png": {(4, 12, 6)},
    }
    variants = examples["square.png"].variants
    assert [v.id.removeprefix("square.png") for v in variants] == [
        "",
        "#flip",
        "#crop1",
        "#crop1#flip",
    ]
    assert variants[0].crop_top_left == (0, 0) != variants[2].crop_top_left
    assert examples["tall.png"].variants[0].original_size == (120, 50)
    row = read_rows(tmp_path / "out")["square.png#flip"]
    mirrored = ImageOps.mirror(picture(6, 64, 64))
    assert relative_error(tensor(row), reference_latent(tiny_pipeline("sdxl").vae, mirrored)) < 1e-4
    assert row["caption"] == "sks, square"
    assert row["pooled_embedding_shape"] == [24]


def test_conditioned_rows_have_fastvideos_i2v_columns(tmp_path):
    write_video(tmp_path / "in/clip.mp4", 5)
    source = {"path": tmp_path / "in", "caption": {"text": ""}}
    model = save_pipeline("wan-i2v", tmp_path / "model")
    encode(job_spec(model, source, tmp_path / "out", video={"frames": 5}))
    row = read_rows(tmp_path / "out")["clip.mp4"]
    tensors = [name.removesuffix("_bytes") for name in row if name.endswith("_bytes")]
    assert tensors[2:] == ["clip_feature", "first_frame_latent", "pil_image"]
    assert [row[f"pil_image_{end}"] for end in ("bytes", "shape", "dtype")] == [b"", [], ""]


def test_half_size_storage(pixart, pixart_vae, tmp_path):
    write_photos(tmp_path / "in", 1)
    spec = job_spec(pixart, tmp_path / "in", tmp_path / "out")
    spec["output"]["dtype"] = "bfloat16"
    encode(spec)
    dataset = Dataset(str(tmp_path / "out"))
    latent = dataset.read(dataset.examples()[0].variants[0])["vae_latent"]
    assert latent.dtype == torch.bfloat16
    assert relative_error(latent.float(), reference_latent(pixart_vae, picture(0))) < 4e-3


def test_a_size_that_the_model_cannot_take_is_refused(wan, tmp_path):
    write_photos(tmp_path / "in", 1)
    with pytest.raises(BadInput, match=r"size\.height is 36.*multiples of 16: use 32"):
        encode(job_spec(wan, tmp_path / "in", tmp_path / "out", size={"width": 32, "height": 36}))


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_batches_in_flight_on_a_gpu_reach_their_own_rows(
    pixart, pixart_vae, tmp_path, precision, bound
):
    ids = write_photos(tmp_path / "in", 100)
    model = {"path": pixart, "precision": precision}
    encode(job_spec(model, tmp_path / "in", tmp_path / "out"), device="cuda:0", cores=8)
    rows = read_rows(tmp_path / "out")
    for number, name in enumerate(ids):
        expected = reference_latent(pixart_vae, picture(number))
        assert relative_error(tensor(rows[name]), expected) < bound


@pytest.mark.gpu
def test_clips_that_go_alone_on_a_gpu(wan, tmp_path, monkeypatch):
    monkeypatch.setitem(device_queue._BATCH_PIXELS, "cuda", 1)
    clips = [write_video(tmp_path / f"in/{n}.mp4", 5, seed=n) for n in range(4)]
    source = {"path": tmp_path / "in", "caption": {"fileName": True}}
    options = {"video": {"frames": 5}}
    model = {"path": wan, "precision": "fp32"}
    encode(job_spec(model, source, tmp_path / "out", **options), device="cuda:0", cores=4)
    rows, vae = read_rows(tmp_path / "out"), tiny_pipeline("wan").vae
    for number, pixels in enumerate(clips):
        assert relative_error(tensor(rows[f"{number}.mp4"]), reference_latent(vae, pixels)) < 1e-4


def test_the_reader_in_the_docs(pixart, pixart_vae, tmp_path):
    page = (Path(__file__).parents[3] / "docs/dataset-format.md").read_text()
    code, names = page.split("```python\n")[1].split("```")[0], {}
    exec(code, names)
    write_photos(tmp_path / "in", 1)
    encode(job_spec(pixart, tmp_path / "in", tmp_path / "out"))
    (row,) = names["rows"](tmp_path / "out")
    expected = reference_latent(pixart_vae, picture(0))
    assert relative_error(torch.tensor(row["vae_latent"]), expected) < 1e-4
