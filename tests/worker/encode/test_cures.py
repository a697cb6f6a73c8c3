"""Each cure that encoding, `verify` or a reader names is followed, and works."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from stoker_api.protocol import BadInput
from stoker_worker.dataset import Dataset
from stoker_worker.diffusion.encoder import Encoder
from support.commands import stoker
from support.cures import changed, delete, write
from support.encode_faults import before
from support.encoding import encode, job_spec, new_process, notes_of, png, read_rows, write_photos
from support.media import write_clock


@pytest.fixture
def spec(wan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos("in", 2)
    return job_spec(wan, "in", "out", video={"frames": 5})


def clip(seconds, rate):
    def provoke(spec):
        write_clock("in/clip.mp4", seconds, rate, 0)
        return write("in/clip.txt", "a clock")(spec)

    return provoke


def encoded_then(*steps):
    return [lambda spec: encode(spec) and spec, *steps]


def cut(pattern):
    def provoke(spec):
        file = min(Path().glob(pattern))
        file.write_bytes(file.read_bytes()[:30])
        return spec

    return provoke


TABLE = changed("source.metadata", "list.csv")
KEYED = [changed("source.caption.key", "k"), write("in/001.json", '{"k": {"a": "x"}}')]
CHUNKS = [clip(26, 10), changed("video", {"frames": 1, "window": "chunk"})]
TWICE = [TABLE, write("in/list.csv", "n,file\n1,000.png\n2,000.png")]
NO_BOOKKEEPING = delete("out/.stoker")
# What is done to a sound job, the words of the cure, and what follows them.
CASES = [
    ([delete("in/000.txt")], "add one", write("in/000.txt", "a photo")),
    (
        [delete("in/000.txt")],
        "set source.caption.missing: empty",
        changed("source.caption.missing", "empty"),
    ),
    ([write("in/000.txt", b"caf\xe9")], "save it again as UTF-8", write("in/000.txt", "café")),
    ([write("in/000.txt", "a" * 100_001)], "shorten it", write("in/000.txt", "a" * 500)),
    (
        [*KEYED, write("in/000.json", '{"k": {"a": "y"}}')],
        "as in k.a",
        changed("source.caption.key", "k.a"),
    ),
    ([clip(0.2, 30)], "video.fps: source", changed("video.fps", "source")),
    ([clip(0.2, 30)], "video.short: repeatLast", changed("video.short", "repeatLast")),
    ([clip(0.2, 30)], "fewer video.frames", changed("video.frames", 1)),
    (CHUNKS, "set video.maxChunks", changed("video.maxChunks", 3)),
    (CHUNKS, "split it", clip(1, 10)),
    (
        [changed("decoding.maxPixels", 99)],
        "raise decoding.maxPixels",
        changed("decoding.maxPixels", 10**4),
    ),
    (
        [write("in/raw.dng", "raw"), write("in/raw.txt", "raw")],
        "convert it to JPEG",
        lambda spec: write("in/raw.jpg", png(0))(delete("in/raw.dng")(spec)),
    ),
    ([write("in/000.png", "junk")], "Mend or remove those files", delete("in/000.png")),
    ([changed("source.path", "typo")], "Correct source.path", changed("source.path", "in")),
    (
        [changed("source.include", ["*.jpg"])],
        "source.include",
        changed("source.include", ["*.png"]),
    ),
    ([changed("source.id", "{title}")], "{name} and {stem}", changed("source.id", "{stem}")),
    (
        [TABLE, write("in/list.csv", "clip\n000.png")],
        'source.file: "{clip}"',
        changed("source.file", "{clip}"),
    ),
    (
        [TABLE, write("in/list.csv", "file,text,prompt\n000.png,a,b")],
        "Choose one with source.caption.column",
        changed("source.caption.column", "text"),
    ),
    (TWICE, "set source.id", changed("source.id", "{n}")),
    (TWICE, "Remove one", write("in/list.csv", "file\n000.png")),
    ([changed("size.height", 36)], "use 32", changed("size.height", 32)),
    (
        [write("file", ""), changed("output.path", "file/out")],
        "Put output.path in a folder",
        changed("output.path", "out"),
    ),
    ([write("out/report.jsonl", "mine")], "Move it away", delete("out/report.jsonl")),
    ([write("out/a.parquet", "mine")], "choose another output.path", changed("output.path", "new")),
    (
        encoded_then(
            changed("source.include", ["x*"]), write("in/x.png", png(5)), write("in/x.txt", "x")
        ),
        "set allowRemovals: true",
        changed("allowRemovals", True),
    ),
    (encoded_then(cut("out/dataset.json")), "delete that file and run", delete("out/dataset.json")),
    (
        encoded_then(cut("out/dataset.json"), NO_BOOKKEEPING),
        "delete that file",
        delete("out/dataset.json"),
    ),
    (encoded_then(cut("out/index-*")), "delete it and run the EncodeJob", delete("out/index-*")),
    (encoded_then(cut("out/index-*"), NO_BOOKKEEPING), "delete it and run", delete("out/index-*")),
]


def complaint(spec):
    try:
        encode(spec, process=(process := new_process()))
    except BadInput as error:
        return error.message
    return notes_of(process)


@pytest.mark.parametrize(("steps", "words", "follow"), CASES, ids=[case[1] for case in CASES])
def test_a_jobs_cure(spec, steps, words, follow):
    for step in steps:
        spec = step(spec)
    assert words in complaint(spec)
    spec = follow(spec)
    assert encode(spec).keys() <= {"written", "reused"}
    stoker("verify", spec["output"]["path"], "--deep")


def test_raising_max_failures(spec):
    assert "raise maxFailures" in complaint(write("in/000.png", "junk")(spec))
    assert encode(spec | {"maxFailures": 1}) == {"reused": 1, "failed": 1}


def test_a_smaller_size_fits_the_device(spec, monkeypatch):
    def hook(pixels):
        if pixels.shape[2] > 16:
            raise torch.OutOfMemoryError("CUDA out of memory")

    before(Encoder, "encode_pixels", hook, monkeypatch.setattr)
    assert "lower size" in complaint(spec)
    assert encode(changed("size.height", 16)(spec)) == {"written": 2}


def rewrite_unseen(spec):
    """With the same size and modification time."""
    info = os.stat("in/000.txt")
    Path("in/000.txt").write_text("photo X")
    os.utime("in/000.txt", ns=(info.st_atime_ns, info.st_mtime_ns))


def flip_a_byte(spec):
    file = min(Path().glob("out/*/*.parquet"))
    file.write_bytes(file.read_bytes().replace(b"photo", b"phota"))


def delete_first_rows(spec):
    min(Path().glob("out/*/*.parquet")).unlink()


def nothing_more(spec):
    pass


@pytest.mark.parametrize(
    ("damage", "words", "follow"),
    [
        (write("out/a.parquet", "mine"), "remove it", delete("out/a.parquet")),
        (delete("out/report.jsonl"), "is missing: run the EncodeJob again", nothing_more),
        (delete("out/empty-*"), "is missing: run the EncodeJob again", nothing_more),
        (delete_first_rows, "rows: run the EncodeJob again", nothing_more),
        (flip_a_byte, "delete it and run the EncodeJob again", delete_first_rows),
        (rewrite_unseen, "touch it, and run", lambda _: os.utime("in/000.txt", (1, 1))),
    ],
)
def test_a_cure_of_verify(spec, damage, words, follow):
    encode(spec)
    damage(spec)
    assert words in stoker("verify", "out", "--deep", code=1)
    follow(spec)
    encode(spec)
    stoker("verify", "out", "--deep")
    assert len(read_rows("out")) == 2


def test_the_cures_of_a_reader(spec):
    with pytest.raises(BadInput, match=r"Name the output\.path of a finished EncodeJob"):
        Dataset("in")
    shutil.copytree("in", "whole")
    assert "None of the 2 samples" in complaint(delete("in/*.txt")(spec))
    with pytest.raises(BadInput, match="or run it again"):
        Dataset("out")
    encode(changed("source.path", "whole")(spec))
    flip_a_byte(spec)
    with pytest.raises(BadInput, match="Delete that file and run the EncodeJob again"):
        [Dataset("out").read(each.variants[0]) for each in Dataset("out").examples()]
    delete_first_rows(spec)
    encode(changed("source.path", "whole")(spec))
    assert all(Dataset("out").read(each.variants[0]) for each in Dataset("out").examples())
