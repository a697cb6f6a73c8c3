"""An EncodeJob changes no byte that it did not write, and never ends with less than it found."""

import json
import pickle
import random
import shutil

import pytest

from stoker_api.protocol import BadInput
from support.commands import stoker
from support.encoding import assert_photos_encoded, encode, job_spec, read_rows, write_photos
from support.outputs import contents, damage_some, put

COUNT = 8
OURS = "0123456789abcdef"
# The user's own files, under names like Stoker's. The first ones never stand in a job's way.
HARMLESS = [
    "index-mine.jsonl.gz",
    f"index-{OURS}.jsonl.gz",
    f"empty-caption-{OURS * 2}.safetensors",
    "map_style_cache/file_info.pkl",
    "mine/map_style_cache/list.txt",
    "combined_parquet_dataset/map_style_cache/mine.txt",
    "combined_parquet_dataset/README.md",
]
IN_THE_WAY = [
    "report.jsonl",
    "dataset.json",
    f"combined_parquet_dataset/part-{OURS}-{OURS}.parquet",
]


@pytest.fixture(scope="module")
def earlier(pixart, tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    write_photos(folder / "in", COUNT)
    encode(job_spec(pixart, folder / "in", folder / "out"))
    return folder


def outcome(spec):
    try:
        encode(spec)
    except BadInput as error:
        return error.reason
    return "Succeeded"


@pytest.mark.parametrize("seed", range(16))
def test_foreign_files_are_never_changed(pixart, pixart_vae, earlier, tmp_path, seed):
    dice, output = random.Random(seed), tmp_path / "out"
    if seed % 2:
        shutil.copytree(earlier, tmp_path, dirs_exist_ok=True)
    ids = write_photos(tmp_path / "in", COUNT + 1)
    obstacles = dice.sample(IN_THE_WAY, seed // 2 % 2)
    theirs = put(output, dice.sample(HARMLESS, 3) + obstacles)
    found = contents(output)
    reason = outcome(job_spec(pixart, tmp_path / "in", output))
    if obstacles:
        assert reason in ("OutputNotEmpty", "DatasetDamaged")
        assert contents(output) == found
    else:
        assert_photos_encoded(output, ids, pixart_vae)
        assert contents(output).items() >= theirs.items()


@pytest.mark.parametrize("seed", range(30))
def test_a_damaged_output_never_loses_more(pixart, pixart_vae, earlier, tmp_path, seed):
    dice, output = random.Random(seed), tmp_path / "out"
    shutil.copytree(earlier, tmp_path, dirs_exist_ok=True)
    patterns = ["index-*", "dataset.json", "report.jsonl", "empty-*", "*/*.parquet", ".stoker"]
    damage_some(dice, output, [*patterns, ".stoker/sequence/*"])
    is_half_mounted = seed % 3 == 0
    for photo in sorted((tmp_path / "in").glob("*.png"))[1:] if is_half_mounted else ():
        photo.unlink()
    found = contents(output)
    reason = outcome(job_spec(pixart, tmp_path / "in", output))
    if reason == "Succeeded":
        assert not is_half_mounted
        assert_photos_encoded(output, [f"{n:03}.png" for n in range(COUNT)], pixart_vae)
        assert "are whole" in stoker("verify", output)
    else:
        assert reason in ("OutputNotEmpty", "DatasetDamaged", "TooManyRemovals")
        assert contents(output) == found


def test_fastvideos_list_of_this_dataset_goes_wherever_it_lies(pixart, earlier, tmp_path):
    shutil.copytree(earlier, tmp_path, dirs_exist_ok=True)
    cache = tmp_path / "out/map_style_cache/file_info.pkl"
    cache.parent.mkdir()
    cache.write_bytes(pickle.dumps([str(file) for file in tmp_path.glob("out/*/*.parquet")]))
    encode(job_spec(pixart, tmp_path / "in", tmp_path / "out"))
    assert not cache.parent.exists()


def test_the_report_is_not_replaced_while_it_is_the_jobs_table(pixart, tmp_path):
    write_photos(tmp_path / "in", 2)
    (tmp_path / "in/001.txt").unlink()
    encode(job_spec(pixart, tmp_path / "in", tmp_path / "out"))
    table = tmp_path / "out/report.jsonl"
    source = {"path": tmp_path / "in", "metadata": str(table), "caption": {"text": "a photo"}}
    with pytest.raises(BadInput, match=r"this job's source\.metadata"):
        encode(job_spec(pixart, source, tmp_path / "out", allowRemovals=True))
    assert json.loads(table.read_text())["id"] == "001.png"
    assert list(read_rows(tmp_path / "out")) == ["000.png"]
