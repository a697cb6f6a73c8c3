"""`plan` and the job's status say all that was left out or altered, and why."""

import json

import numpy as np
import pillow_heif
import pytest

from support.commands import manifest, stoker
from support.encoding import (
    encode,
    ffmpeg,
    job_spec,
    new_process,
    notes_of,
    picture,
    read_report,
    read_rows,
    write_photos,
)
from support.media import cut_out, film, icc_profile, needs_ffmpeg, write_clock
from support.outputs import put
from support.s3 import BUCKET


@needs_ffmpeg
def test_plan_and_status_tell_the_same(wan, tmp_path):
    folder = tmp_path / "in"
    film(folder / "hd.mp4", picture(0, 1280, 720), "-pix_fmt", "yuv420p", rate=16)
    film(folder / "tv.mp4", picture(0), "-vf", "setfield=tff", "-flags", "+ildct", rate=16)
    write_clock(folder / "fast.mp4", 1, 60, 0)
    write_clock(folder / "slow.mp4", 1, 10, 0)
    for number in range(3):
        write_clock(folder / f"short{number}.mp4", 0.1 + number / 30, 60, 0)
    picture(0, 20, 20).save(folder / "small.png")
    picture(0).save(folder / "p3.jpg", icc_profile=icc_profile("p3"))
    cut_out(picture(0)).save(folder / "sticker.png")
    picture(0).save(folder / "p3-masklabel.png")
    for file in list(folder.iterdir()):
        file.with_suffix(".txt").write_text("a clip " * (99 if file.stem == "tv" else 1))
    picture(0).save(folder / "uncaptioned.png")
    put(folder, ["a.psd", "b.PSD", "notes"])
    spec, process = job_spec(wan, folder, tmp_path / "out", video={"frames": 5}), new_process()

    plan = " ".join(stoker("plan", manifest(tmp_path, spec)).split())
    assert encode(spec, process=process) == {"written": 7, "skipped": 4}
    status = notes_of(process)
    for finding in [
        "3 skipped, such as short0.mp4: too short: 2 of 5 frames at the model's 16 fps",
        "video.fps: source keeps all its frames",
        "1 skipped, such as uncaptioned.png: missing caption",
        "1 enlarged",
        "1 of untagged HD video, read as BT.601",
        "1 resampled to the model's rate",
        "1 slower than the model's frame rate",
        "1 deinterlaced",
        "1 converted to sRGB",
        "1 transparent",
        "1 with a caption that is cut",
        "2 .psd",
        "1 masks",
        "1 without a suffix",
    ]:
        assert finding in plan
        assert finding in status

    encode(spec, process=(again := new_process()))
    assert notes_of(again) == status


def test_a_clean_source_leaves_no_note(pixart, tmp_path):
    write_photos(tmp_path / "in", 2)
    encode(job_spec(pixart, tmp_path / "in", tmp_path / "out"), process=(process := new_process()))
    assert not notes_of(process)


@needs_ffmpeg
def test_files_of_phones_tapes_and_discs_are_encoded(wan, tmp_path):
    (folder := tmp_path / "in").mkdir()
    bars = ["-f", "lavfi", "-i", "smptebars=s=720x480:d=0.4:r=30", "-target"]
    ffmpeg(*bars, "ntsc-dvd", folder / "disc.vob")
    ffmpeg(*bars, "ntsc-dv", folder / "tape.dv")
    for name in ("texture.tga", "scan.ppm", "plain.png"):
        picture(0).save(folder / name)
    for name in ("IMG_1.HEIC", "DSC_1.HIF", "renamed.jpg"):
        pillow_heif.from_pillow(picture(0)).save(folder / name, quality=-1, chroma=444)
    source = {"path": folder, "caption": {"text": "bars"}}
    assert encode(job_spec(wan, source, tmp_path / "out", video={"frames": 5})) == {"written": 8}
    rows = read_rows(tmp_path / "out")
    latents = {name: np.frombuffer(row["vae_latent_bytes"], "f") for name, row in rows.items()}
    for name in ("texture.tga", "scan.ppm", "IMG_1.HEIC", "DSC_1.HIF", "renamed.jpg"):
        assert latents[name] == pytest.approx(latents["plain.png"], abs=0.02)


@pytest.mark.parametrize("table", [False, True])
def test_a_mask_is_never_a_sample(pixart, tmp_path, table):
    names = ["dog.jpg", "dog-masklabel.png", "dog-condlabel.png"]
    (tmp_path / "in").mkdir()
    for name in names:
        picture(0).save(tmp_path / "in" / name)
    (tmp_path / "list.csv").write_text("\n".join(["file", *names]))
    source = {"path": tmp_path / "in", "caption": {"text": "a dog"}}
    source |= {"metadata": "../list.csv"} if table else {}
    assert encode(job_spec(pixart, source, tmp_path / "out")) == {"written": 1}
    assert list(read_rows(tmp_path / "out")) == ["dog.jpg"]


def test_a_huge_caption_is_refused_without_being_tokenised(pixart, tmp_path, passes):
    write_photos(tmp_path / "in", 2)
    (tmp_path / "in/001.txt").write_text("word " * 3_000_000)
    assert encode(job_spec(pixart, tmp_path / "in", tmp_path / "out", maxFailures=1))["failed"] == 1
    assert "over the limit of 100,000" in read_report(tmp_path / "out")["001.png"]["reason"]
    assert passes["captions"] == 1 + 1  # the other photo's, and the empty one


def test_an_s3_key_that_cannot_be_read_is_reported(pixart, tmp_path, amazon):
    keys = ["a//b.png", "/c.png", "a/../d.png"]
    amazon.objects = {f"in/{key}": b"photo" for key in keys}
    source = {"path": f"s3://{BUCKET}/in", "caption": {"text": "a photo"}}
    (plan,) = json.loads(
        stoker("plan", manifest(tmp_path, job_spec(pixart, source, "o")), "-o", "json")
    )
    assert (plan["samples"], plan["failed"]) == (3, 3)
    assert "its S3 key" in plan["exclusions"][0]["reason"]


def test_captions_of_several_lines_are_named_until_each_line_counts(pixart, tmp_path):
    write_photos(tmp_path / "source", 2)
    (tmp_path / "source/000.txt").write_text("a pier\na jetty\n")
    for per_line in (False, True):
        source = {"path": tmp_path / "source", "caption": {"perLine": per_line}}
        encode(job_spec(pixart, source, tmp_path / "out"), process=(process := new_process()))
        assert ("1 captions have several lines" in notes_of(process)) != per_line
