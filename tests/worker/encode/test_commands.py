"""`stoker plan`, `inspect` and `verify`."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from support.commands import manifest, stoker
from support.encoding import encode, job_spec, write_photos, write_video
from support.inputs import real_input, real_model


def test_plan_foretells_the_run(wan, tmp_path, passes):
    for name, frames, size in [
        ("a", 12, (64, 64)),
        ("b", 6, (128, 32)),
        ("c", 9, (64, 64)),
        ("d", 3, (64, 64)),
    ]:
        write_video(tmp_path / f"in/{name}.mp4", frames, size=size)
        (tmp_path / f"in/{name}.txt").write_text("a clip")
    write_video(tmp_path / "in/uncaptioned.mp4", 9)
    (tmp_path / "in/bad\x1b[2J.mp4").write_text("garbage")
    (tmp_path / "in/bad\x1b[2J.txt").write_text("garbage")
    options = {"size": {"resolution": 128, "multipleOf": 16}, "video": {"frameBuckets": [5, 9]}}
    spec = job_spec(wan, tmp_path / "in", tmp_path / "out", maxFailures=1, **options)
    path = manifest(tmp_path, spec)

    (plan,) = json.loads(stoker("plan", path, "-o", "json"))
    assert not passes
    assert not (tmp_path / "out").exists()
    assert [plan[n] for n in ("samples", "encode", "reuse", "skipped", "failed")] == [6, 3, 0, 2, 1]
    text = stoker("plan", path)
    assert all(part in text for part in ("128x128, 9 frames", "too short", "missing caption"))
    assert "\n\nOutput: about" in text
    assert "\x1b" not in text + stoker("plan", path, "--probe", 2)

    encode(spec)
    summary = json.loads(stoker("inspect", tmp_path / "out", "-o", "json"))
    assert summary["samples"] == {"encoded": 3, "skipped": 2, "failed": 1}
    assert (plan["buckets"], plan["exclusions"]) == (summary["buckets"], summary["exclusions"])
    assert plan["bytes"] == pytest.approx(summary["bytes"], rel=0.25)
    assert r"bad\x1b[2J.mp4: damaged" in stoker("inspect", tmp_path / "out")

    (tmp_path / "in/a.txt").write_text("another caption")
    (tmp_path / "in/b.mp4").unlink()
    (plan,) = json.loads(stoker("plan", path, "-o", "json"))
    assert [plan[n] for n in ("encode", "partlyReused", "reuse", "removedRows")] == [1, 1, 1, 1]
    (tmp_path / "in/c.mp4").unlink()
    assert "allowRemovals" in stoker("plan", path, code=1)
    assert "There is no folder" in stoker("plan", path, "--set", "source.path=nowhere", code=1)


@pytest.fixture
def output(pixart, tmp_path):
    write_photos(tmp_path / "in", 3)
    encode(job_spec(pixart, tmp_path / "in", tmp_path / "out"))
    return tmp_path / "out"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[300] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "is damaged"),
        (os.unlink, "is missing, with its 1 rows"),
        (lambda path: shutil.copy(path, path.with_name("copy.parquet")), "not part of the dataset"),
        (lambda path: flip_a_bit(next(path.parents[1].glob("index-*"))), "missing or damaged"),
        (lambda path: (path.parents[1] / "dataset.json").write_text("{"), "is damaged"),
        (lambda path: next(path.parents[1].glob("empty-*")).unlink(), "is missing"),
    ],
)
def test_verify_finds_damage(output, damage, message):
    assert "All 3 rows" in stoker("verify", output)
    damage(next(output.rglob("*.parquet")))
    assert message in stoker("verify", output, code=1)


def test_a_deep_verify_finds_sources_that_changed_unseen(output, tmp_path):
    assert "match their sources" in stoker("verify", output, "--deep")
    photo = tmp_path / "in/000.png"
    before = photo.stat()
    flip_a_bit(photo)
    os.utime(photo, ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "in/001.txt").write_text("another caption")
    (tmp_path / "in/002.png").unlink()
    stoker("verify", output)
    found = stoker("verify", output, "--deep", code=1)
    for problem in ("000.png has changed", "001.txt has changed", "002.png cannot be read"):
        assert problem in found


def test_a_preview_of_real_latents_looks_like_its_sources(tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(real_input("media/Landscape_6.jpg"), tmp_path / "in")
    model = {
        "family": "pixart",
        "vae": str(real_model("stabilityai/sd-vae-ft-mse")),
        "textEncoder": str(real_model("google-t5/t5-small")),
    }
    source = {"path": tmp_path / "in", "caption": {"text": "a waterfall"}}
    encode(job_spec(model, source, tmp_path / "out", size={"width": 96, "height": 96}))
    stoker("inspect", tmp_path / "out", "--preview", "--sheet", tmp_path / "sheet.png")
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"), float)[20:276]
    original, decoded = sheet[:, :256], sheet[:, 256:512]
    assert original.std() > 40
    assert np.abs(original - decoded).mean() < 15


def test_a_preview_of_clips_shows_three_frames_even_without_a_source(wan, tmp_path):
    write_video(tmp_path / "in/clip.mp4", 9)
    source = {"path": tmp_path / "in", "caption": {"text": ""}}
    encode(job_spec(wan, source, tmp_path / "out", video={"frames": 5, "window": "center"}))
    sheets = []
    for folder in ("in", "gone"):
        options = ["--sheet", tmp_path / "sheet.png", "--source", tmp_path / folder]
        stoker("inspect", tmp_path / "out", "--preview", *options)
        sheets.append(np.asarray(Image.open(tmp_path / "sheet.png"))[20:276])
    assert sheets[0].shape[1] > 3 * 512
    assert sheets[0][:, :256].std() > 20
    assert sheets[1][:, :256].std() == 0
