"""`caption.generate`, with the real SmolVLM."""

import shutil
from pathlib import Path

import pytest

from stoker_api.protocol import BadInput
from stoker_worker.encode.captioner import Captioner
from support.commands import manifest, stoker
from support.encoding import (
    encode,
    ffmpeg,
    job_spec,
    new_process,
    notes_of,
    read_rows,
    write_photos,
)
from support.inputs import real_model
from support.pipelines import save_pipeline

PHOTOS = Path(__file__).parents[3] / "examples/demo/photos"


@pytest.fixture(scope="module")
def generate():
    return {"model": str(real_model("HuggingFaceTB/SmolVLM-256M-Instruct")), "maxTokens": 24}


def test_captions_are_made_once_and_can_be_corrected(generate, passes, tmp_path, monkeypatch):
    source, output = tmp_path / "source", tmp_path / "out"
    write_photos(source, 1)
    shutil.copy(PHOTOS / "cat.jpg", source / "one.jpg")
    shutil.copy(PHOTOS / "coffee.jpg", source / "two.jpg")
    (source / "two.txt").write_text(" \n")
    caption = {"generate": generate, "prefix": "sks, "}
    spec = job_spec(
        save_pipeline("pixart", tmp_path / "m"), {"path": source, "caption": caption}, output
    )
    assert "3 to encode" in " ".join(stoker("plan", manifest(tmp_path, spec)).split())

    assert encode(spec, process=(process := new_process())) == {"written": 3}

    captions = {name: row["caption"] for name, row in read_rows(output).items()}
    assert captions["000.png"] == "sks, photo 0"
    assert "cat" in captions["one.jpg"] and "cup" in captions["two.jpg"], captions
    assert captions["one.jpg"] == "sks, " + (output / "captions/one.jpg.txt").read_text().strip()
    assert "A model captioned 2 samples" in notes_of(process)

    monkeypatch.delattr(Captioner, "describe")
    files = set(output.rglob("*.parquet"))
    assert encode(spec) == {"reused": 3} and set(output.rglob("*.parquet")) == files
    (output / "captions/one.jpg.txt").write_text("Chelsea")
    passes.clear()
    assert encode(spec) == {"written": 1, "reused": 2} and not passes["clips"]
    assert read_rows(output)["one.jpg"]["caption"] == "sks, Chelsea"
    stoker("verify", output, "--deep")


def test_a_clips_caption_stays_in_the_output_whatever_its_id(generate, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    ffmpeg(
        "-loop",
        1,
        "-r",
        16,
        "-i",
        PHOTOS / "cat.jpg",
        "-frames:v",
        5,
        "-s",
        "256x192",
        source / "a.mp4",
    )
    (source / "t.csv").write_text("id,file\n../../escaped,a.mp4\n")
    table = {"path": source, "metadata": "t.csv", "id": "{id}", "caption": {"generate": generate}}

    encode(
        job_spec(save_pipeline("wan", tmp_path / "m"), table, tmp_path / "out", video={"frames": 5})
    )

    (file,) = (tmp_path / "out/captions").iterdir()
    assert "cat" in file.read_text() and not list(tmp_path.rglob("*escaped*"))


def test_a_model_that_cannot_caption_is_refused_at_once(tmp_path):
    model = save_pipeline("pixart", tmp_path / "m")
    write_photos(tmp_path / "source", 1)
    source = {
        "path": tmp_path / "source",
        "caption": {"generate": {"model": f"{model}/text_encoder"}},
    }
    with pytest.raises(BadInput, match="is a t5 model"):
        encode(job_spec(model, source, tmp_path / "out"))
