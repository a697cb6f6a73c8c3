"""Never stale, never twice."""

import json
import os
import shutil

import pytest
import torch

from stoker_api.protocol import BadInput
from stoker_worker.dataset import Dataset
from stoker_worker.encode import recipe
from stoker_worker.storage import open_store
from support.encoding import (
    assert_photos_encoded,
    encode,
    job_spec,
    png,
    read_report,
    read_rows,
    tensor,
    write_photos,
    write_video,
)
from support.pipelines import save_pipeline

COUNT = 20  # two to a file


@pytest.fixture
def job(pixart, tmp_path, passes):
    write_photos(tmp_path / "in", COUNT)
    spec = job_spec(pixart, tmp_path / "in", tmp_path / "out")
    encode(spec)
    passes.clear()
    return spec


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.glob("[!.]*/**/*.parquet")}


def test_nothing_changed_loads_no_model(job, tmp_path, passes):
    files, digest = snapshot(tmp_path / "out"), Dataset(str(tmp_path / "out")).descriptor.digest
    assert encode(job) == {"reused": COUNT}
    assert not passes
    assert snapshot(tmp_path / "out") == files
    assert Dataset(str(tmp_path / "out")).descriptor.digest == digest
    assert len(list((tmp_path / "out").glob("index-*"))) == 1


def test_a_source_that_was_copied_is_hashed_and_not_encoded(job, tmp_path, passes):
    digest = Dataset(str(tmp_path / "out")).descriptor.digest
    shutil.copytree(tmp_path / "in", tmp_path / "copy", copy_function=shutil.copy)
    job["source"]["path"] = str(tmp_path / "copy")
    assert encode(job) == {"reused": COUNT}
    assert not passes
    assert Dataset(str(tmp_path / "out")).descriptor.digest == digest


def test_each_change_redoes_only_what_it_affects(pixart, location, passes):
    source, output = open_store(f"{location}/in"), f"{location}/out"
    write_photos(source.url, 3)
    job = job_spec(pixart, source.url, output)
    encode(job)
    before = read_rows(output)
    for name, data, expected in [
        ("000.png", png(99), {"clips", "vae loads"}),
        ("001.txt", b"photo one", {"captions", "text loads"}),
    ]:
        passes.clear()
        source.write(name, data)
        assert encode(job) == {"written": 1, "reused": 2}
        assert set(passes) == expected
        assert passes["clips"] + passes["captions"] == 1
    after = read_rows(output)
    differing = {
        name: {
            t
            for t in ("vae_latent", "text_embedding")
            if row[f"{t}_bytes"] != after[name][f"{t}_bytes"]
        }
        for name, row in before.items()
    }
    assert differing == {"000.png": {"vae_latent"}, "001.png": {"text_embedding"}, "002.png": set()}
    assert after["001.png"]["caption"] == "photo one"


def test_adding_and_deleting_files(job, tmp_path, passes, pixart_vae):
    cache = tmp_path / "out/combined_parquet_dataset/map_style_cache/file_info.pkl"
    cache.parent.mkdir()
    cache.write_bytes(b"FastVideo's list of the old files")
    (tmp_path / "in/004.png").unlink()
    write_photos(tmp_path / "in", 1, start=COUNT)
    assert encode(job) == {"written": 1, "reused": COUNT - 1}
    assert (passes["clips"], passes["captions"]) == (1, 1)
    assert not cache.parent.exists()
    ids = [f"{number:03}.png" for number in range(COUNT + 1) if number != 4]
    assert_photos_encoded(tmp_path / "out", ids, pixart_vae)


@pytest.mark.parametrize(
    ("part", "redone"), [("vae", (COUNT, 0)), ("text_encoder", (0, COUNT + 1))]
)
def test_new_weights_at_the_same_path(pixart, tmp_path, passes, part, redone):
    write_photos(tmp_path / "in", COUNT)
    model = shutil.copytree(pixart, tmp_path / "model")
    job = job_spec(str(model), tmp_path / "in", tmp_path / "out")
    encode(job)
    save_pipeline("pixart", tmp_path / "other", seed=1)
    shutil.copytree(tmp_path / "other" / part, model / part, dirs_exist_ok=True)
    passes.clear()
    assert encode(job) == {"written": COUNT}
    assert (passes["clips"], passes["captions"]) == redone
    encode(job | {"output": {"path": str(tmp_path / "fresh")}})
    rows, fresh = read_rows(tmp_path / "out"), read_rows(tmp_path / "fresh")
    for name in ("vae_latent", "text_embedding"):
        assert all(
            torch.allclose(tensor(rows[i], name), tensor(fresh[i], name), atol=1e-5) for i in fresh
        )
    assert len(list((tmp_path / "out").glob("empty-caption-*"))) == 1


@pytest.mark.parametrize(
    ("section", "change", "clips", "captions"),
    [
        ("size", {"width": 48}, COUNT, 0),
        ("size", {"flip": True}, 2 * COUNT, 0),
        ("source", {"caption": {"prefix": "sks "}}, 0, COUNT),
        ("model", {"precision": "bf16"}, COUNT, COUNT + 1),
        ("output", {"dtype": "float16"}, COUNT, COUNT + 1),
    ],
)
def test_the_recipe_is_in_the_key(job, passes, section, change, clips, captions):
    job[section] |= change
    assert encode(job) == {"written": COUNT}
    assert (passes["clips"], passes["captions"]) == (clips, captions)


def test_admitting_more_files_keeps_the_others_latents(wan, tmp_path, passes):
    write_video(tmp_path / "in/long.mp4", 5)
    write_video(tmp_path / "in/short.mp4", 3)
    source = {"path": tmp_path / "in", "caption": {"text": "a clip"}}
    strict = job_spec(wan, source, tmp_path / "out", video={"frames": 5})
    lenient = strict | {"video": {"frames": 5, "short": "repeatLast"}}
    assert encode(strict) == {"written": 1, "skipped": 1}
    assert encode(lenient) == {"written": 1, "reused": 1}
    assert encode(strict) == {"reused": 1, "skipped": 1}
    assert passes["clips"] == 2


def test_the_decoders_version_is_in_the_key(job, monkeypatch):
    monkeypatch.setattr(recipe, "DECODER_VERSION", recipe.DECODER_VERSION + 1)
    assert encode(job) == {"written": COUNT}


def test_text_to_video_rows_are_not_reused_for_image_to_video(wan, tmp_path):
    write_video(tmp_path / "in/clip.mp4", 5)
    source = {"path": tmp_path / "in", "caption": {"text": "a clip"}}
    job = job_spec(wan, source, tmp_path / "out", video={"frames": 5})
    encode(job)
    job["model"]["conditioning"] = "firstFrame"
    assert encode(job) == {"written": 1}
    assert read_rows(tmp_path / "out")["clip.mp4"]["first_frame_latent_shape"] == [16, 2, 4, 4]


def empty(folder):
    for path in folder.iterdir():
        path.unlink()


def mostly(pattern, action):
    return lambda folder: [action(path) for path in sorted(folder.glob(pattern))[: COUNT // 2 + 1]]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (empty, "InputEmpty"),
        (shutil.rmtree, "InputNotFound"),
        (mostly("*.png", os.unlink), "TooManyRemovals"),
        (mostly("*.txt", os.unlink), "TooManyRemovals"),
        (mostly("*.png", lambda path: path.write_bytes(b"garbage")), "TooManyRemovals"),
    ],
)
def test_a_source_in_trouble_removes_nothing(job, tmp_path, damage, reason):
    files = snapshot(tmp_path / "out")
    damage(tmp_path / "in")
    with pytest.raises(BadInput) as failure:
        encode(job)
    assert failure.value.reason == reason
    assert snapshot(tmp_path / "out") == files
    assert len(Dataset(str(tmp_path / "out")).examples()) == COUNT
    if reason == "TooManyRemovals":
        encode(job | {"allowRemovals": True, "maxFailures": "100%"})
        assert len(read_rows(tmp_path / "out")) == COUNT // 2 - 1


def test_a_table_with_half_its_files_missing_removes_nothing(pixart, tmp_path):
    ids = write_photos(tmp_path / "in", 4)
    (tmp_path / "in/list.csv").write_text("\n".join(["file", *ids]))
    job = job_spec(pixart, {"path": tmp_path / "in", "metadata": "list.csv"}, tmp_path / "out")
    encode(job)
    for name in ids[:2]:
        (tmp_path / "in" / name).unlink()
    with pytest.raises(BadInput, match="would remove 2 of the output's 4 rows"):
        encode(job)
    assert len(read_rows(tmp_path / "out")) == 4


def test_failures_are_reported_and_tried_again(job, tmp_path, passes, pixart_vae):
    (tmp_path / "in/003.png").write_bytes(png(3)[:200])
    (tmp_path / "in/007.png").write_bytes(b"")
    (tmp_path / "in/009.txt").unlink()
    new = write_photos(tmp_path / "in", 1, start=COUNT)
    with pytest.raises(BadInput, match=r"2 of 21 samples failed.*the rest are encoded"):
        encode(job)
    report = read_report(tmp_path / "out")
    assert {name: entry["outcome"] for name, entry in report.items()} == {
        "003.png": "failed",
        "007.png": "failed",
        "009.png": "skipped",
    }
    assert list(report["003.png"]) == ["id", "file", "outcome", "reason"]
    assert set(new) <= read_rows(tmp_path / "out").keys()
    assert not report.keys() & read_rows(tmp_path / "out").keys()

    passes.clear()
    assert encode(job | {"maxFailures": "10%"}) == {"reused": 18, "failed": 2, "skipped": 1}
    assert not passes
    ids = write_photos(tmp_path / "in", COUNT + 1)
    assert encode(job) == {"written": 3, "reused": 18}
    assert not read_report(tmp_path / "out")
    assert_photos_encoded(tmp_path / "out", ids, pixart_vae)


def test_lost_and_damaged_files_are_made_again(job, tmp_path, pixart_vae):
    lost, cut, *_ = snapshot(tmp_path / "out")
    lost.unlink()
    cut.write_bytes(cut.read_bytes()[:100])
    shutil.rmtree(tmp_path / "out/.stoker")  # as when `cp -r out/*` made this copy
    assert encode(job) == {"written": 4, "reused": COUNT - 4}
    assert_photos_encoded(tmp_path / "out", [f"{n:03}.png" for n in range(COUNT)], pixart_vae)


def test_a_damaged_row_is_never_copied(job, tmp_path, pixart_vae):
    latent = read_rows(tmp_path / "out")["000.png"]["vae_latent_bytes"]
    for path, data in snapshot(tmp_path / "out").items():
        path.write_bytes(data.replace(latent, bytes(len(latent))))
    dataset = Dataset(str(tmp_path / "out"))
    first = dataset.examples()[0].variants[0]
    with pytest.raises(BadInput, match="Delete that file"):
        dataset.read(first)
    (tmp_path / "in/001.png").unlink()
    assert encode(job) == {"written": 1, "reused": COUNT - 2}
    ids = [f"{number:03}.png" for number in range(COUNT) if number != 1]
    assert_photos_encoded(tmp_path / "out", ids, pixart_vae)
    for stale_read in (dataset.examples, lambda: dataset.read(first)):
        with pytest.raises(BadInput, match="the dataset changed"):
            stale_read()


def test_other_datasets_in_the_output_are_left_alone(job, tmp_path):
    with pytest.raises(BadInput, match="belongs to another dataset"):
        encode(job | {"output": {"path": str(tmp_path)}})
    theirs = tmp_path / "out/combined_parquet_dataset/worker_0/data_chunk_0.parquet"
    theirs.parent.mkdir()
    theirs.write_bytes(b"FastVideo's own")
    with pytest.raises(BadInput, match="data_chunk_0"):
        encode(job)
    assert theirs.exists()


def test_a_later_format_is_refused(job, tmp_path):
    path = tmp_path / "out/dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"formatVersion": 2}))
    for action in (lambda: encode(job), lambda: Dataset(str(tmp_path / "out"))):
        with pytest.raises(BadInput, match="Upgrade Stoker"):
            action()
