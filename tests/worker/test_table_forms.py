"""Tables that are gzipped, have no header, or lie in several files."""

import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from stoker_api.protocol import BadInput
from stoker_worker.sources.tables import read_table
from stoker_worker.sources.tables.patterns import matching_files
from stoker_worker.storage import open_store

PAIRS = [["Well, hello.", "Hallo."], ['"Yes", he said.', "Ja."]]
TSV = "".join("\t".join(pair) + "\n" for pair in PAIRS)
CSV = '"Well, hello.",Hallo.\n"""Yes"", he said.",Ja.\n'
RECORDS = [{"source": source, "target": target} for source, target in PAIRS]


def read(folder, name, content, header=None):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    rows = read_table(open_store(str(folder)), name, ["source", "target"], header)
    return [list(row.values.values()) for row in rows]


def as_parquet():
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), sink)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", f"source\ttarget\n{TSV}".encode()),
        ("a.CSV", f"source,target\n{CSV}".encode("utf-16")),
        ("a.jsonl", "\n".join(map(json.dumps, RECORDS)).encode()),
        ("a.json", json.dumps(RECORDS).encode()),
        ("a.parquet", as_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gzipped_table_gives_the_same_rows(tmp_path, name, content):
    packed = gzip.compress(content[:20]) + gzip.compress(content[20:])
    assert read(tmp_path, f"{name}.gz", packed) == PAIRS
    assert read(tmp_path, f"{name}.gz", content) == PAIRS
    for damaged in (packed[:-12], packed[:-8] + bytes(8)):
        with pytest.raises(BadInput, match="damaged or incomplete"):
            read(tmp_path, f"{name}.gz", damaged)


@pytest.mark.parametrize(
    "content",
    [
        TSV,
        CSV,
        CSV.replace("\n", ",\n"),
        "\ufeff\n" + TSV.replace("\n", "\r\n"),
        CSV.replace('",H', '";H').replace('",J', '";J'),
        "Source\tTarget\n" + TSV,
    ],
)
def test_a_table_without_a_header_keeps_its_first_row(tmp_path, content):
    assert read(tmp_path, "a.txt", content, ["source", "target"]) == PAIRS


def test_the_given_names_choose_the_columns(tmp_path):
    content = "Hallo.\tHello.\tCC-BY\n"
    assert read(tmp_path, "a.tsv", content, ["target", "source", "x"]) == [["Hello.", "Hallo."]]


@pytest.mark.parametrize(
    ("content", "header", "problem"),
    [
        (TSV, None, "has no column"),
        (TSV, ["en", "de"], "Its columns are: 'en', 'de'"),
        ("a, b\tc\td\n", ["source", "target"], "3 cells on line 1, for 2 columns"),
        ("a,b;c\nd,e;f\n", ["source", "target"], "ambiguous"),
        ("one\ntwo\n", ["source", "target"], "no row of 2 cells"),
    ],
)
def test_nothing_is_guessed_without_a_header(tmp_path, content, header, problem):
    with pytest.raises(BadInput, match=problem):
        read(tmp_path, "a.txt", content, header)


@pytest.mark.parametrize("location", ["disk", "gs"], indirect=True)
def test_a_pattern_matches_as_in_a_shell(location):
    store = open_store(location)
    for key in ("b.csv", "a.csv", "._a.csv", "[a].csv", "x/c.csv", "x/y/d.csv", "out/e.csv"):
        store.write(key, b"x")

    def matched(pattern):
        files = matching_files(store.locate(pattern), outside=store.locate("out"))
        return [file.removeprefix(f"{store.url}/") for file in files]

    assert matched("*.csv") == ["[a].csv", "a.csv", "b.csv"]
    assert matched("[ab].csv") == ["a.csv", "b.csv"]
    assert matched("[a].csv") == ["[a].csv"]
    assert matched("*/*.csv") == ["x/c.csv"]
    assert matched("**/?.csv") == ["a.csv", "b.csv", "x/c.csv", "x/y/d.csv"]
    assert matched("x/**") == ["x/c.csv", "x/y/d.csv"]
    with pytest.raises(BadInput, match="No file matches"):
        matched("*.tsv")
