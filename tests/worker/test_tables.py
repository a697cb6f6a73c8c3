"""Tables give the same rows however they were saved, or a message that names the cause."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker_api.protocol import BadInput
from stoker_worker.sources.tables import decode_text, read_table
from stoker_worker.storage import open_store

ROWS = [{"id": "007", "text": "café, au lait"}, {"id": "1.10", "text": "NA"}]
CSV = 'id,text\n007,"café, au lait"\n1.10,NA\n'
LINES = '{"id": "007", "text": "café, au lait"}\n{"id": 1.10, "text": "NA"}\n'


def read(folder, name, content, columns=("id", "text")):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_table(open_store(str(folder)), name, columns))


def as_parquet(rows):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("windows.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("mac.csv", CSV.replace("\n", "\r")),
        ("semicolons.csv", "sep=;\nid;text\n007;café, au lait\n1.10;NA"),
        ("titled.csv", "My clips,\n,\n" + CSV.replace("1.10", ",\n\n1.10") + ",,\n"),
        ("fenced.csv", f"```csv\n{CSV}\n```\n"),
        ("typed.csv", ' Text , ID\n "café, au lait", 007\nNA , 1.10,\n'),
        ("joined.csv", CSV.replace("1.10", "id,text\n1.10")),
        ("excel.txt", "id\ttext\r\n007\tcafé, au lait\r\n1.10\tNA\r\n".encode("utf-16")),
        ("clean.jsonl", LINES),
        ("windows.jsonl", ("\r\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig")),
        ("lines.json", LINES),
        ("array.jsonl", json.dumps(ROWS, indent=2)),
        ("array.json", json.dumps(ROWS, indent=2).encode("utf-16")),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS})),
        ("keyed.json", json.dumps({"a": ROWS[0], "b": ROWS[1]})),
        ("columns.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]})),
        ("clean.parquet", as_parquet([row | {"unused": [1]} for row in ROWS])),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_every_form_gives_the_same_rows(tmp_path, name, content):
    assert [row.values for row in read(tmp_path, name, content)] == ROWS


@given(
    st.lists(st.tuples(*[st.text('ab é"\n,;\t|\\').map("<{}>".format)] * 2), max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_spreadsheet_writes_is_read_back(tmp_path_factory, rows, delimiter, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("id", "text"), *rows])
    try:
        found = read(tmp_path_factory.getbasetemp(), "any.csv", text.getvalue())
    except BadInput as refusal:
        assert "is ambiguous" in refusal.message and delimiter == "\t"
        assert max(line.count("\t") for line in text.getvalue().splitlines()) == 1
    else:
        assert [tuple(row.values.values()) for row in found] == rows


@given(st.lists(st.tuples(*[st.sampled_from(["a", '"a', 'a"', 'a "b" c'])] * 2), max_size=6))
def test_the_rows_of_a_plain_tsv_are_never_merged(tmp_path_factory, rows):
    text = "".join("\t".join(row) + "\n" for row in [("id", "text"), *rows])
    try:
        found = read(tmp_path_factory.getbasetemp(), "any.tsv", text)
    except BadInput as refusal:
        assert "is ambiguous" in refusal.message
    else:
        assert [tuple(row.values.values()) for row in found] == rows


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ('1\t"a\nb"\n', [("1", "a\nb")]),
        ('"a\nb"\t"c\n\nd"\n', [("a\nb", "c\n\nd")]),
        ('1\t"if a:\n\tb\nc"\n', [("1", "if a:\n\tb\nc")]),
        ('1\t"a\n2\tb"\n3\t"""c"""\n', [("1", "a\n2\tb"), ("3", '"c"')]),
        ('1\t"a\n2\tb"\n3\tsay "c"\n', [("1", '"a'), ("2", 'b"'), ("3", 'say "c"')]),
        ('"a\t1\nb\t2\nc"\t3\n', [('"a', "1"), ("b", "2"), ('c"', "3")]),
        ('1\t"a\n2\tb\n3\tc"\n4\t"d\ne"\n', [("1", "a\n2\tb\n3\tc"), ("4", "d\ne")]),
        ('"a\tb"\n', [('"a', 'b"')]),
        ('1\t"a\nb"\t2\n', [("1", '"a'), ('b"', "2")]),
    ],
)
def test_a_tsv_tells_whether_it_is_quoted(tmp_path, body, rows):
    found = read(tmp_path, "a.tsv", "id\ttext\n" + body)
    assert [tuple(row.values.values()) for row in found] == rows


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
def test_a_huge_row_is_read_up_to_a_stated_limit(tmp_path, name):
    form = {"a.csv": "id,text\n1,%s\n", "a.tsv": "id\ttext\n1\t%s\n"}.get(name)
    form = form or '\n{"id": 1, "text": "%s"}\n'
    (row,) = read(tmp_path, name, form % ("a" * 20_000_000))
    assert len(row.values["text"]) == 20_000_000
    with pytest.raises(BadInput, match="over 50,000,000 characters on line 2"):
        read(tmp_path, name, form % ("a" * 50_000_000))


def test_quotes_in_a_plain_tsv_are_text(tmp_path):
    rows = read(tmp_path, "a.tsv", 'id\ttext\n1\t"Go," he said\n2\t"unclosed\n3\tlast\n')
    assert [row.values["text"] for row in rows] == ['"Go," he said', '"unclosed', "last"]


def test_nested_columns(tmp_path):
    rows = [{"pair": {"en": "dog", "de": None}, "refs": ["a", "b"]}]
    for name, content in [("a.jsonl", json.dumps(rows[0])), ("a.parquet", as_parquet(rows))]:
        (row,) = read(tmp_path, name, content, ["pair.en", "Pair.DE", "refs.1"])
        assert row.values == {"pair.en": "dog", "Pair.DE": "", "refs.1": "b"}


def test_rows_know_their_lines(tmp_path):
    assert [row.line for row in read(tmp_path, "a.csv", 'x\nid,text\n1,"a\nb"\n\n2,c')] == [3, 6]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "id,caption\n1,a", "no column 'text'. Its columns are: 'id', 'caption'"),
        ("a.csv", "id,text\n1,a, b\n", "3 cells on line 2"),
        ("a.csv", 'id,text\n1,a\n2,"open\n3,c\n', "from line 3"),
        ("a.csv", "id,text,text\n1,a,b", "more than one column 'text'"),
        ("a.csv", CSV.encode("cp1252"), "Save it again as UTF-8"),
        ("a.csv", "", "is empty"),
        ("a.jsonl", LINES + '{"id": ', "line 3"),
        ("a.jsonl", '{"id": 1, "text": ["a"]}', "such as 'text.0'"),
        ("a.jsonl", '{"id": 1, "pair": {"en": "a"}}', "'pair.en'"),
        ("a.json", json.dumps(ROWS)[:-1], "not valid JSON"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
        ("a.parquet", as_parquet(ROWS)[:-9], "not a whole Parquet file"),
        ("a.xlsx", "PK", "Save it as one of"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_a_bad_table_names_its_cause(tmp_path, name, content, words):
    with pytest.raises(BadInput) as error:
        read(tmp_path, name, content)
    assert name in error.value.message
    assert words in error.value.message


PHOTO = b"\xff\xd8\xff"
SPEECH = [{"id": "1", "text": '"Go.'}, {"id": "2", "text": 'Now."'}]


@pytest.mark.parametrize(
    ("bad", "cure", "cured", "text"),
    [
        (("a.csv", "id,text\n1,a, b"), "double quotes", ("a.csv", 'id,text\n1,"a, b"'), "a, b"),
        (
            ("a.tsv", 'id\ttext\n1\t"a" \tb'),
            "with spaces",
            ("a.tsv", 'id\ttext\n1\t"a" b'),
            '"a" b',
        ),
        (("a.csv", 'id,text\n1,"a"b"'), "double the", ("a.csv", 'id,text\n1,"a""b"'), 'a"b'),
        (("a.csv", "id,text,text\n1,a,b"), "Rename", ("a.csv", "id,text,other\n1,a,b"), "a"),
        (("a.csv", CSV.encode("cp1252")), "as UTF-8", ("a.csv", CSV), "café, au lait"),
        (("a.xlsx", "PK"), "one of .json", ("a.json", LINES), "café, au lait"),
        (
            ("a.tsv", 'id\ttext\n1\t"Go.\n2\tNow."\n'),
            "ambiguous from line 2.*CSV or JSON Lines",
            ("a.jsonl", "\n".join(map(json.dumps, SPEECH))),
            '"Go.',
        ),
        (
            ("a.json", json.dumps({"train": ROWS, "test": ROWS})),
            "Keep only one",
            ("a.json", json.dumps({"train": ROWS})),
            "café, au lait",
        ),
        (
            ("a.parquet", as_parquet([{"id": "1", "text": PHOTO}])),
            "not text in column 'text' of row 1.*list their paths",
            ("a.parquet", as_parquet([{"id": "1", "text": b"a.jpg"}])),
            "a.jpg",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_following_a_cure_makes_the_table_readable(tmp_path, bad, cure, cured, text):
    with pytest.raises(BadInput, match=cure):
        read(tmp_path, *bad)
    assert read(tmp_path, *cured)[0].values["text"] == text


def test_the_nested_column_that_is_suggested_holds_text(tmp_path):
    table = as_parquet([{"image": {"bytes": PHOTO, "path": "a.jpg"}}])
    with pytest.raises(BadInput, match=r"such as 'image\.path'"):
        read(tmp_path, "a.parquet", table, ["image"])
    assert read(tmp_path, "a.parquet", table, ["image.path"])[0].values == {"image.path": "a.jpg"}


def test_tables_on_any_storage(location):
    store = open_store(location)
    for name, content in [
        ("a.tsv", CSV.replace(",", "\t", 2).replace("0,", "0\t").encode()),
        ("a.parquet", as_parquet(ROWS)),
    ]:
        store.write(name, content)
        assert [row.values for row in read_table(store, name, ["id", "text"])] == ROWS
    with pytest.raises(BadInput, match="There is no file"):
        list(read_table(store, "absent.csv", ["id"]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_follows_its_byte_order_mark(encoding):
    assert decode_text("café".encode(encoding)) == "café"
