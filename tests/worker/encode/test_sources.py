"""Folders, tables and captions, as people keep them."""

import json
import os
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stoker_api import manifests
from stoker_api.base import API_VERSION
from stoker_api.protocol import BadInput
from stoker_worker.storage import open_store
from support.encoding import encode, job_spec, png, read_report, read_rows, write_video

ROWS = [
    {"id": "007", "clip": "a/one.png", "text": 'a cat, "Tom"'},
    {"id": "7", "clip": "a/b/two.png", "text": "café; at night"},
]
EXPECTED = {row["id"]: (row["clip"], row["text"]) for row in ROWS}
CSV = 'id,clip,text\n007,a/one.png,"a cat, ""Tom"""\n7,a/b/two.png,café; at night\n'


@pytest.fixture
def run(pixart, tmp_path):
    """Writes files, encodes them, and returns each row's file and caption by id."""

    def run(files, root=tmp_path / "in", output=tmp_path / "out", **source):
        store = open_store(str(root))
        for name, data in files.items():
            store.write(
                name, png(0) if data is None else data.encode() if isinstance(data, str) else data
            )
        encode(job_spec(pixart, {"path": root} | source, output, maxFailures="100%"))
        return {i: (row["file_name"], row["caption"]) for i, row in read_rows(output).items()}

    return run


def parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


TABLES = {
    "clean.csv": CSV,
    "windows.csv": ("\ufeff" + CSV.replace("/", "\\").replace("\n", "\r\n\r\n") + ",,\r\n"),
    "semicolons.CSV": 'ID;Clip;Text\n007;A/ONE.PNG;"a cat, ""Tom"""\n'
    '7;./a/b/two.png ;"café; at night"',
    "unicode.tsv": "\n".join("\t".join(r) for r in [ROWS[0], *(r.values() for r in ROWS)]).encode(
        "utf-16"
    ),
    "rows.json": json.dumps(ROWS),
    "rows.jsonl": "\n".join(map(json.dumps, ROWS)),
    "rows.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", TABLES)
def test_every_table_gives_the_same_rows(run, name):
    files = {name: TABLES[name], "a/one.png": None, "a/b/two.png": None, "unlisted.png": None}
    assert run(files, metadata=name, id="{id}", file="{clip}") == EXPECTED


def test_a_table_on_s3(run, s3):
    files = {"t.csv": TABLES["semicolons.CSV"], "a/one.png": None, "a/b/two.png": None}
    assert run(files, root=s3, metadata="t.csv", id="{id}", file="{clip}") == EXPECTED


def test_a_tables_columns_and_ids_have_defaults(run, tmp_path):
    decomposed = unicodedata.normalize("NFD", "é.png")
    (tmp_path / "outside.png").write_bytes(png(1))
    table = (
        f"file_name,caption\nA.png,one\né.png,two\n{tmp_path}/in/c.png,three\n../outside.png,four"
    )
    table += "\ngone.png,five\n,six\nd.png,\n"
    files = {"t.csv": table, "a.png": None, decomposed: None, "c.png": None, "d.png": None}
    rows = run(files, metadata="t.csv")
    captions = {"a.png": "one", decomposed: "two", "c.png": "three", "../outside.png": "four"}
    assert rows == {path: (path, caption) for path, caption in captions.items()}
    assert {
        name: entry["reason"][:23] for name, entry in read_report(tmp_path / "out").items()
    } == {
        "gone.png": "the file does not exist",
        "line 7": "the table names no file",
        "d.png": "missing caption (its ca",
    }


def test_a_folder_without_its_clutter(run, tmp_path):
    clutter = [".DS_Store", "._a.png", "Thumbs.db", "__MACOSX/a.png", ".ipynb_checkpoints/a.png"]
    files = dict.fromkeys(
        [*clutter, "out/preview.png", "masks/a.png", "a.png", "take#1/B.JPG", "c.png"]
    )
    files |= {
        "a.txt": "\ufeffone\r\ntwo \r\n",
        "take#1/b.TXT": "é".encode("utf-16"),
        "c.png.txt": "3",
    }
    files |= {os.fsdecode(b"caf\xe9.png"): None, os.fsdecode(b"caf\xe9.txt"): "Latin-1 name"}
    output = tmp_path / "in/out"
    expected = {
        "a.png": "one\ntwo",
        "take#1/B.JPG": "é",
        "c.png": "3",
        r"caf\udce9.png": "Latin-1 name",
    }
    for _ in range(2):
        rows = run(files, output=output, exclude=["masks/*"])
        assert {name: caption for name, (_, caption) in rows.items()} == expected
        assert not read_report(output)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ({"text": "a constant"}, "a constant"),
        ({"fileName": True, "prefix": "sks, "}, "sks, red fox"),
        ({"key": "scene.Summary"}, "beside it"),
        ({"file": "notes/{dir}/{stem}.md"}, "elsewhere"),
        ({"missing": "empty", "prefix": "sks "}, "sks"),
    ],
)
def test_where_captions_come_from(run, caption, expected):
    files = {
        "x/red_fox.png": None,
        "x/red_fox.json": json.dumps({"scene": {"summary": "beside it"}}),
        "notes/x/red_fox.md": "elsewhere",
    }
    assert run(files, caption=caption)["x/red_fox.png"][1] == expected


def test_every_sample_that_is_left_out_says_why(run, tmp_path):
    write_video(tmp_path / "in/video.mp4", 5)
    os.mkfifo(tmp_path / "in/pipe.png")
    os.symlink("nowhere", tmp_path / "in/link.png")
    captions = {"good": '{"k": "fine"}', "blank": " \r\n", "keyless": "{}", "broken": '{"k":'}
    captions |= {
        "latin": b'{"k": "caf\xe9"}',
        "nested": '{"k": {"long": "x"}}',
        "garbage": '{"k": 1}',
    }
    files = {f"{name}.json": text for name, text in captions.items()}
    files |= {f"{name}.png": None for name in [*captions, "alone"]}
    files |= {"garbage.png": "<html>", "camera.CR3": "x"}
    assert list(run(files, caption={"key": "k"})) == ["good.png"]
    report = read_report(tmp_path / "out")
    expected = {
        "alone.png": ("skipped", "no .json file"),
        "blank.png": ("skipped", "its file is blank"),
        "keyless.png": ("skipped", "no text under k"),
        "broken.png": ("failed", "not valid JSON"),
        "latin.png": ("failed", "not UTF-8"),
        "nested.png": ("failed", "k.long"),
        "garbage.png": ("failed", "not an image"),
        "pipe.png": ("failed", "a pipe"),
        "link.png": ("failed", "a broken link"),
        "video.mp4": ("skipped", "only images"),
        "camera.CR3": ("skipped", "not supported"),
    }
    assert report.keys() == expected.keys()
    for name, (outcome, cause) in expected.items():
        assert (report[name]["outcome"], cause in report[name]["reason"]) == (outcome, True)


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({"t.csv": "file\na.png\nA.PNG"}, {"metadata": "t.csv"}, "'a.png': lines 2 and 3"),
        ({"a.jpg": None}, {"id": "{stem}"}, "'a': 'a.jpg' and 'a.png'"),
        ({"t.csv": "clip,x\na.png,1"}, {"metadata": "t.csv"}, "source.file.*'clip', 'x'"),
        ({"t.csv": "file,text,caption\na.png,1,2"}, {"metadata": "t.csv"}, "caption and text"),
        ({"t.csv": "file\na.png"}, {"metadata": "t.csv", "id": "{key}"}, "no column 'key'"),
        ({}, {"metadata": "t.csv"}, "no file at .*t.csv"),
        ({}, {"id": "{title}"}, "without source.metadata"),
        ({}, {"id": "{stem"}, "braces"),
        ({}, {"include": ["*.mp4"]}, "No samples were found"),
        ({}, {}, "None of the 1 samples.*missing caption"),
    ],
)
def test_a_mistake_is_named(run, files, source, message):
    with pytest.raises(BadInput, match=message):
        run(files | {"a.png": None}, **source)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"video": {"frames": 80}}, "video.frames.*multiple of 4"),
        ({"video": {"frameBuckets": [17, 48]}}, "multiple of 4"),
        ({"video": {"window": "uniform", "fps": 16}}, "takes no fps"),
        ({"size": {"width": 832}}, "both width and height"),
        ({"maxFailures": "some"}, "maxFailures"),
        ({"source": {"path": "in", "caption": {"column": "text"}}}, "needs a metadata table"),
        (
            {"source": {"path": "in", "metadata": "t.csv", "streams": {"../x": "{a}"}}},
            "only letters",
        ),
    ],
)
def test_a_bad_manifest_is_refused(fields, message):
    job = {"apiVersion": API_VERSION, "kind": "EncodeJob", "metadata": {"name": "test"}}
    with pytest.raises(manifests.ManifestError, match=message):
        manifests.parse(job | {"spec": job_spec("model", "in", "out") | fields})
