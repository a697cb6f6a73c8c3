"""Datasets as other trainers keep them."""

import io
import json
import os
import random
import tarfile
from types import SimpleNamespace

import pytest

from stoker_api.encode import Source
from stoker_api.protocol import BadInput
from stoker_worker.media.location import open_location
from stoker_worker.sources.sample import Sample
from stoker_worker.sources.scan import SourceFindings, scan
from stoker_worker.sources.tar import TarHeaders
from stoker_worker.storage import LocalStore, open_store
from support.checks import relative_error
from support.commands import manifest, stoker
from support.encoding import (
    encode,
    job_spec,
    new_process,
    notes_of,
    png,
    read_report,
    read_rows,
    tensor,
    write_video,
)
from support.layouts import in_every_layout, pairs, parquet_of, put, tar_of

PHOTOS = [(f"{number}.png", png(number), f"photo {number}") for number in range(4)]
A = png(0)


@pytest.fixture
def look(tmp_path):
    """Writes files and scans them: the samples and the records of those left out, by id."""

    def look(files, root=tmp_path / "in", **source):
        put(root, files)
        spec = Source.model_validate({"path": str(root)} | source)
        reading = SimpleNamespace(
            source=spec, streams=[""], takes_video=True, least_references=0, key="key"
        )
        look.findings, output = SourceFindings(), open_store(str(tmp_path / "out"))
        found = scan(reading, output, "job", look.findings, may_write=True)
        return {each.id: each for each in found}

    return look


def bytes_of(file, root):
    with open_location(file.location(open_store(str(root)))) as stream:
        return stream.read()


def tensors_by_caption(output):
    return {
        row["caption"]: [tensor(row), tensor(row, "text_embedding")]
        for row in read_rows(output).values()
    }


def differing(found, expected):
    """Captions whose tensors differ by more than the rounding of another batch size."""
    assert found.keys() == expected.keys()
    return [c for c in found if max(map(relative_error, found[c], expected[c])) > 1e-5]


@pytest.mark.parametrize("seed", range(int(os.environ.get("STOKER_LAYOUT_SEEDS", "1"))))
def test_one_dataset_in_every_layout_encodes_to_equal_tensors(pixart, tmp_path, seed):
    draws = random.Random(seed)
    samples = [
        (
            f"{draws.choice(['', 'é ', 'v1.', 'long' * 30])}{number}.png",
            png(draws.randrange(1000), draws.randint(32, 70), draws.randint(32, 70)),
            f"photo {number} " + draws.choice(["of a cat", '"a", b', "café", "on\ntwo lines"]),
        )
        for number in range(draws.randint(4, 6))
    ]
    results = []
    for number, (layout, files) in enumerate(
        [("folder", pairs(samples)), *in_every_layout(samples, draws)]
    ):
        source, output = tmp_path / f"in{number}", tmp_path / f"out{number}"
        put(source, files)
        spec = job_spec(pixart, source, output, decoding={"processes": 1})
        assert encode(spec) == {"written": len(samples)}
        assert json.loads((output / "dataset.json").read_text())["recipe"]["layout"] == layout
        results.append(tensors_by_caption(output))
        assert "match their sources" in stoker("verify", output, "--deep")
    assert results[0].keys() == {caption for _, _, caption in samples}
    for result in results[1:]:
        assert not differing(result, results[0])


def test_videos_are_read_in_place_from_shards_on_s3(wan, tmp_path, s3):
    write_video(tmp_path / "in/a.mp4", 5)
    clip = (tmp_path / "in/a.mp4").read_bytes()
    put(tmp_path / "in", {"a.txt": "a clip"})
    put(f"{s3}/tar", {"0.tar": tar_of({"a.txt": "a clip", "a.mp4": clip})})
    put(f"{s3}/parquet", {"0.parquet": parquet_of([{"video": clip, "text": "a clip"}])})
    results = []
    for number, source in enumerate([tmp_path / "in", f"{s3}/tar", f"{s3}/parquet"]):
        encode(job_spec(wan, source, tmp_path / f"out{number}", video={"frames": 5}))
        results.append(tensors_by_caption(tmp_path / f"out{number}"))
    assert list(results[0]) == ["a clip"]
    assert differing(results[1], results[0]) == differing(results[2], results[0]) == []


SHARDS = {
    "0.tar": lambda samples: tar_of(pairs(samples)),
    "0.parquet": lambda samples: parquet_of(
        [{"image": {"bytes": data, "path": name}, "text": text} for name, data, text in samples]
    ),
}


@pytest.mark.parametrize("name", SHARDS)
def test_a_rerun_opens_no_shard_and_a_changed_member_redoes_only_its_sample(
    pixart, tmp_path, monkeypatch, name
):
    source, output = tmp_path / "in", tmp_path / "out"
    put(source, {name: SHARDS[name](PHOTOS)})
    spec = job_spec(pixart, source, output, decoding={"processes": 1})
    assert encode(spec) == {"written": 4}
    before, listings = tensors_by_caption(output), os.listdir(output / ".stoker/listings")

    opened, real = [], LocalStore.open
    monkeypatch.setattr(LocalStore, "open", lambda s, key: opened.append(key) or real(s, key))
    assert encode(spec) == {"reused": 4}
    assert opened
    assert name not in opened

    # A larger picture moves every member after it.
    put(source, {name: SHARDS[name]([("0.png", png(9, 64, 64), "photo 0"), *PHOTOS[1:]])})
    assert stoker("verify", output, "--deep", code=1).count("has changed") == 1
    assert encode(spec) == {"written": 1, "reused": 3}
    assert differing(tensors_by_caption(output), before) == ["photo 0"]
    assert len(os.listdir(output / ".stoker/listings")) == len(listings)


def test_a_damaged_shard_is_reported_and_the_rest_are_encoded(pixart, tmp_path):
    whole = tar_of(pairs(PHOTOS))
    put(tmp_path / "in", {"0.tar": whole[: whole.index(PHOTOS[2][1]) + 10], "1.tar": "<html>" * 99})
    spec = job_spec(pixart, tmp_path / "in", tmp_path / "out", maxFailures="100%")
    plan = stoker("plan", manifest(tmp_path, spec))
    assert "read as WebDataset tar shards (0.tar and 1 more)" in plan
    assert not (tmp_path / "out").exists()
    assert encode(spec) == {"written": 2, "failed": 3}
    assert sorted(read_rows(tmp_path / "out")) == ["0.tar/0.png", "0.tar/1.png"]
    report = {name: entry["reason"] for name, entry in read_report(tmp_path / "out").items()}
    assert "cut short" in report["0.tar"]
    assert "cut short" in report["0.tar/2.png"]
    assert "not a plain tar file" in report["1.tar"]


def test_a_tar_cut_anywhere_gives_exactly_its_whole_samples(look):
    whole = tar_of(pairs(PHOTOS))
    with tarfile.open(fileobj=io.BytesIO(whole)) as tar:
        ends = {m.name: m.offset_data + m.size for m in tar}
    for length in range(0, max(ends.values()) + 1, 256):
        found = look({"0.tar": whole[:length]}, caption={"missing": "empty"})
        good = [f"0.tar/{n}.png" for n in range(4) if ends[f"{n}.txt"] <= length]
        assert [name for name, each in found.items() if isinstance(each, Sample)] == good
        assert found["0.tar"].outcome == "failed"


def test_members_after_a_damaged_header_are_found(look):
    data = bytearray(tar_of(pairs(PHOTOS), tarfile.USTAR_FORMAT))
    data[data.index(b"1.png")] ^= 1
    found = look({"0.tar": bytes(data)})
    assert list(found) == ["0.tar/0.png", "0.tar/2.png", "0.tar/3.png", "0.tar"]
    assert "damaged at byte" in found["0.tar"].reason


def test_a_cut_parquet_file_costs_only_itself(look):
    whole = SHARDS["0.parquet"](PHOTOS[:1])
    found = look({"0.parquet": whole[:-20], "1.parquet": whole})
    assert list(found) == ["0.parquet", "1.parquet/image/0.png"]
    assert "cannot be read as Parquet" in found["0.parquet"].reason


@pytest.mark.parametrize("name", SHARDS)
def test_a_storage_error_is_not_taken_for_damage(look, monkeypatch, name):
    def refuse(*_):
        raise OSError("the disk is gone")

    real = LocalStore.open
    monkeypatch.setattr(LocalStore, "open", lambda s, k: refuse() if k == name else real(s, k))
    with pytest.raises(BadInput, match=r"the disk is gone.*Nothing was removed"):
        look({name: SHARDS[name](PHOTOS)})


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_headers_are_read_as_tarfile_reads_them(kind):
    names = ["a", "é/b c.png", "folder/" * 18 + "long.png", os.fsdecode(b"caf\xe9")]
    data = tar_of([(name, os.urandom(512 * n - n % 2)) for n, name in enumerate(names)], kind)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        expected = [(m.name, m.offset_data, m.size, "") for m in tar]
    headers = TarHeaders(io.BytesIO(data), len(data))
    assert list(headers.members()) == expected
    assert not headers.damage


def test_a_members_name_or_link_reaches_nothing_outside_its_shard(look, tmp_path):
    def link(name, kind, target):
        info = tarfile.TarInfo(name)
        info.type, info.linkname = kind, target
        return info

    outside = {"outside.png": png(7), "outside.txt": "not this dataset's"}
    put(tmp_path, outside)
    members = [
        ("../../outside.png", A),
        ("..\\..\\windows.png", A),
        (f"{tmp_path}/outside.png", A),
        link("soft.png", tarfile.SYMTYPE, str(tmp_path / "outside.png")),
        link("hard.png", tarfile.LNKTYPE, "../outside.png"),
        ("a.png", png(1)),
        ("a.png", A),
        link("twin.png", tarfile.LNKTYPE, "a.png"),
    ]
    found = look(
        {"0.tar": tar_of(members)}, caption={"file": "{dir}/{stem}.txt", "missing": "empty"}
    )
    samples = {name: each for name, each in found.items() if isinstance(each, Sample)}
    assert list(samples) == [f"0.tar{tmp_path}/outside.png", "0.tar/a.png", "0.tar/twin.png"]
    for sample in samples.values():
        assert (bytes_of(sample.files[0], tmp_path / "in"), sample.caption_file) == (A, "")
    reasons = [each.reason for name, each in found.items() if name not in samples]
    assert ["leads out" in reason for reason in reasons] == [True, True, False, False]
    assert sorted(os.listdir(tmp_path)) == ["in", "out", *outside]
    assert os.listdir(tmp_path / "in") == ["0.tar"]


def test_a_shard_that_changed_after_planning_is_not_read_at_old_places(look, tmp_path):
    file = look({"0.tar": tar_of(pairs(PHOTOS))})["0.tar/0.png"].files[0]
    put(tmp_path / "in", {"0.tar": tar_of(pairs(PHOTOS[::-1]))})
    with pytest.raises(OSError, match="changed after it was listed"):
        bytes_of(file, tmp_path / "in")


def test_parquet_is_read_by_range(look, tmp_path, monkeypatch):
    rows = [{"image": {"bytes": os.urandom(2**18), "path": None}, "text": "x"} for _ in range(64)]
    data = parquet_of(rows, use_dictionary=False, write_batch_size=1, data_page_size=2**18)
    lengths, real = [], LocalStore.read_range
    monkeypatch.setattr(LocalStore, "read_range", lambda *a: lengths.append(a[3]) or real(*a))
    found = look({"0.parquet": data})
    assert sum(lengths) < len(data) / 50
    for number in [0, 1, 1, 40, 63, 2]:
        file = found[f"0.parquet/image/{number}"].files[0]
        assert bytes_of(file, tmp_path / "in") == rows[number]["image"]["bytes"]
    assert max(lengths) <= 2**20
    assert sum(lengths) < 1.3 * len(data)


def test_parquets_other_media_columns_serve_as_references_and_masks(look, tmp_path):
    cells = {name: {"bytes": png(n), "path": None} for n, name in enumerate(["a", "b", "c"])}
    rows = [cells | {"cap": ["one", "two"]}, cells | {"c": None, "cap": ["one"]}]
    with pytest.raises(BadInput, match=r"a and b and c.*source.file.*layout: parquet"):
        look({"0.parquet": parquet_of(rows)})
    fields = {"references": ["{b}"], "mask": "{c}", "caption": {"column": "cap"}}
    first, second = look({}, layout="parquet", **fields).values()
    files = first.files[0], first.references[0], first.mask
    assert [bytes_of(file, tmp_path / "in") for file in files] == [png(0), png(1), png(2)]
    assert (first.caption, first.per_line) == ("one\ntwo", True)
    assert (second.mask, second.caption, second.per_line) == (None, "one", False)


@pytest.mark.parametrize(
    ("source", "ids"),
    [
        ({"include": ["b.tar"]}, ["b.tar/0.png", "b.tar/1.png"]),
        ({"include": ["*/1.png"]}, ["a.tar/1.png", "b.tar/1.png"]),
        ({"exclude": ["a.tar", "*/0.png"]}, ["b.tar/1.png"]),
    ],
)
def test_patterns_select_shards_or_members(look, source, ids):
    shard = tar_of(pairs(PHOTOS[:2]))
    assert list(look({"a.tar": shard, "b.tar": shard}, **source)) == ids


def test_kohyas_folders_give_repeats(look):
    folders = {"10_zwx cup": 10, "img/5_1girl": 5, "1_cup": 1, "plain": 1, "3_a/deeper": 1}
    folders |= {"2024_trip": 1, "01_intro": 1, "12_05_2024": 1}
    found = look({k: v for each in folders for k, v in pairs(PHOTOS[:1], f"{each}/").items()})
    assert {name: each.repeats for name, each in found.items()} == {
        f"{folder}/0.png": repeats for folder, repeats in folders.items()
    }
    plain = look({}, layout="folder")
    assert {each.repeats for each in plain.values()} == {1}
    changed = [name for name in found if found[name].stamp != plain[name].stamp]
    assert changed == ["10_zwx cup/0.png", "img/5_1girl/0.png"]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("mask", "orphan", "template"),
    [
        ("0-masklabel.png", "9-masklabel.png", None),
        ("masks/0.png", "masks/9.png", "{dir}/masks/{stem}.png"),
        ("0.mask.png", "9.mask.png", "{dir}/{stem}.mask.png"),
    ],
)
def test_a_mask_goes_with_its_sample_and_is_none_itself(
    look, tmp_path, packed, mask, orphan, template
):
    def with_mask(data):
        files = {"0.png": A, "1.png": A, mask: data, orphan: A}
        files = {"0.tar": tar_of(files)} if packed else files
        return look(files, mask=template, caption={"text": "fixed"}).values()

    masked, whole = with_mask(png(5))
    assert (bytes_of(masked.mask, tmp_path / "in"), whole.mask) == (png(5), None)
    assert look.findings.ignored == {"masks": 2}
    again, _ = with_mask(png(6, 40, 40))
    assert again.stamp != masked.stamp


def test_a_tables_paths_start_at_its_own_folder(look):
    table = "file_name,text\na.png,one\ngone.png,two"
    files = {"train/metadata.csv": table, "train/a.png": A, "train/a-masklabel.png": A}
    found = look(files | {"gone.png": A})
    assert list(found) == ["train/a.png", "train/gone.png"]
    assert found["train/gone.png"].reason == "the file does not exist"
    assert look.findings.ignored == {"not in the table": 1}
    # A named table's paths start at source.path first.
    found = look({}, metadata="train/metadata.csv")
    assert list(found) == ["train/a.png", "gone.png"]
    assert found["train/a.png"].mask.path == "train/a-masklabel.png"


@pytest.mark.parametrize("source", [{}, {"metadata": "clips.json"}])
def test_fastvideos_captions_become_lines(look, source):
    caps = {"a.mp4": ["one\nline", "", "two"], "b.mp4": ["only\none"], "c.mp4": "text", "d.mp4": []}
    table = json.dumps([{"path": path, "fps": 16, "cap": cap} for path, cap in caps.items()])
    *samples, blank = look(
        {"clips.json": table} | {f"videos/{path}": A for path in caps}, **source
    ).values()
    assert [(each.caption, each.per_line) for each in samples] == [
        ("one line\ntwo", True),
        ("only\none", False),
        ("text", False),
    ]
    assert (blank.id, blank.outcome) == ("videos/d.mp4", "skipped")


TABLE = {"metadata.csv": "file_name,text\n0.png,another caption"}
TAR = {"backup.tar": tar_of(pairs(PHOTOS))}


@pytest.mark.parametrize(
    ("files", "layouts"),
    [
        (pairs(PHOTOS) | TABLE, ["folder", "imagefolder"]),
        (pairs(PHOTOS) | TAR, ["folder", "webdataset"]),
        (TAR | {"0.parquet": SHARDS["0.parquet"](PHOTOS)}, ["webdataset", "parquet"]),
    ],
)
def test_two_readings_are_refused_until_one_is_chosen(look, files, layouts):
    with pytest.raises(BadInput, match=f", or as .*source.layout: {' or '.join(layouts)}"):
        look(files)
    for layout in layouts:
        assert all(isinstance(each, Sample) for each in look({}, layout=layout).values())
        assert look.findings.layout == layout


@pytest.mark.parametrize(
    "stray",
    [
        {"metadata.csv": "file_name,score\n0.png,5"},
        {"metadata.csv": "file_name,text\nelsewhere.png,a"},
        {"metadata.jsonl": "{broken"},
        {"code.tar": tar_of({"train.py": "pass", "README.txt": "hello"})},
        {"raw.tar": tar_of({"0.png": A})},
        {"scores.parquet": parquet_of([{"file": "0.png"}]), "bad.parquet": "x", "bad.tar": "x"},
    ],
)
def test_a_stray_file_is_no_second_reading(look, stray):
    assert list(look(pairs(PHOTOS) | stray)) == [name for name, _, _ in PHOTOS]


def test_img2datasets_tables_and_a_teaser_do_not_hide_its_shards(look):
    beside = {"0.parquet": parquet_of([{"caption": "x"}]), "0_stats.json": "{}", "teaser.png": A}
    assert len(look(TAR | beside)) == 4
    assert look.findings.ignored == {".parquet": 1, ".json": 1, ".png": 1}


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({"0.tar.gz": "x"}, {}, "Decompress"),
        ({"videos2caption.json": '```\n[{"path": "0.png", "cap": []}]'}, {}, "not valid JSON"),
        ({"0.png": A}, {"layout": "parquet"}, "holds nothing of that kind"),
        (TABLE | {"metadata.jsonl": '{"file_name": "0.png"}'}, {}, "both describe one folder"),
        ({"0.png": A}, {"layout": "folder", "caption": {"column": "a"}}, "has no columns"),
    ],
)
def test_a_mistake_is_named(look, files, source, message):
    with pytest.raises(BadInput, match=message):
        look(files, **source)


def test_an_encoded_folder_keeps_its_rows_beside_a_table_and_a_tar(pixart, tmp_path):
    put(tmp_path / "in", pairs(PHOTOS))
    spec = job_spec(pixart, tmp_path / "in", tmp_path / "out", decoding={"processes": 1})
    encode(spec)
    descriptor = json.loads((tmp_path / "out/dataset.json").read_text())
    del descriptor["recipe"]["layout"]  # which 0.1.1 did not write
    put(tmp_path, {"out/dataset.json": json.dumps(descriptor)})
    put(tmp_path / "in", TABLE | TAR | {"0.caption": "another caption"})
    process = new_process()
    assert encode(spec, process=process) == {"reused": 4}
    assert "1 .tar" in notes_of(process)
