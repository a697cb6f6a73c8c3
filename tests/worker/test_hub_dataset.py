"""The real hub client against a stand-in for the hub's datasets."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from stoker_api.protocol import BadInput
from stoker_worker.runtime.ownership import Ownership
from stoker_worker.runtime.process import Process
from stoker_worker.storage import open_file, open_store
from stoker_worker.storage.pins import pinned
from support.hub_dataset import DATASET, TOKEN

FILES = {
    "README.md": b"about",
    "train/a b#1%20?.png": b"large",
    "train/été.txt": b"small",
    "train/empty.txt": b"",
    "train/deep/c.png": b"deep",
    "train2/d.txt": b"beside",
}


def contents(store, prefix=""):
    return {entry.key: store.read(entry.key) for entry in store.list(prefix)}


def test_files_are_listed_and_read(dataset_hub):
    dataset_hub.push(FILES)
    assert contents(open_store(DATASET)) == FILES
    store = open_store(f"{DATASET}/train/")
    assert contents(store, "deep") == {"deep/c.png": b"deep"}
    entries = list(store.list())
    assert len(entries) == 4
    for entry in entries:
        assert store.stat(entry.key) == entry
        folder, name = open_file(store.locate(entry.key))
        assert folder.open(name).read() == FILES[f"train/{entry.key}"]
    assert store.stat("absent") is None
    assert contents(store, "absent") == {}
    assert store.read("../README.md") == b"about"
    with pytest.raises(FileNotFoundError, match="outside"):
        store.read("../../main/README.md")


@pytest.mark.parametrize(
    ("branch", "written"), [("v1", "v1"), ("refs/convert/parquet",) * 2, ("a/b", "a%2Fb")]
)
def test_a_revision_is_chosen(dataset_hub, branch, written):
    dataset_hub.push(FILES)
    dataset_hub.push({"train/other.txt": b"other"}, branch)
    assert contents(open_store(f"{DATASET}@{written}/train")) == {"other.txt": b"other"}


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_range_is_read_alone(dataset_hub, serves_ranges):
    data = random.Random(0).randbytes(5 * 2**20)
    dataset_hub.push({"shard.bin": data})
    dataset_hub.serves_ranges = serves_ranges
    with open_store(DATASET).open("shard.bin") as stream:
        stream.seek(3_000_000)
        assert stream.read(100) == data[3_000_000:3_000_100]
    assert dataset_hub.sent == (2**20 if serves_ranges else len(data))


def test_a_listing_that_breaks_off_is_an_error(dataset_hub):
    dataset_hub.push(FILES)
    dataset_hub.refusals = [None, 404]
    with pytest.raises(OSError, match=DATASET):
        list(open_store(DATASET).list())


def test_a_busy_hub_is_asked_again(dataset_hub):
    dataset_hub.push(FILES)
    dataset_hub.refusals = [503]
    assert open_store(DATASET).read("README.md") == b"about"


def test_a_gated_dataset_needs_its_token(dataset_hub, monkeypatch, tmp_path):
    dataset_hub.push(FILES)
    dataset_hub.token = TOKEN
    output = open_store(str(tmp_path))
    assert contents(open_store(pinned(DATASET, output, "a"))) == FILES
    monkeypatch.setenv("HF_TOKEN", "another-token")
    with pytest.raises(PermissionError, match=r"gated.*HF_TOKEN"):
        open_store(DATASET).open("README.md")
    with pytest.raises(BadInput, match=r"gated.*HF_TOKEN"):
        pinned(DATASET, output, "b")


def test_a_job_keeps_its_commit(dataset_hub, tmp_path):
    output, first = open_store(str(tmp_path)), dataset_hub.push(FILES)
    with ThreadPoolExecutor(4) as ranks:
        seen = set(ranks.map(lambda _: pinned(f"{DATASET}/train", output, "a"), range(4)))
    assert seen == {f"{DATASET}@{first}/train"}
    second = dataset_hub.push({"new.txt": b""})
    assert pinned(f"{DATASET}@main/train2", output, "a") == f"{DATASET}@{first}/train2"
    assert pinned(DATASET, output, "b") == f"{DATASET}@{second}"


@pytest.mark.parametrize(
    ("url", "cure"),
    [
        ("hf://owner/data", "hf://datasets/OWNER/NAME"),
        ("hf://datasets/owner/absent", "no public dataset.*HF_TOKEN"),
        (f"{DATASET}@absent", "revision"),
    ],
)
def test_a_wrong_address_is_named_before_anything_is_written(dataset_hub, tmp_path, url, cure):
    with pytest.raises(BadInput, match=cure):
        pinned(url, open_store(str(tmp_path)), "job")
    assert not list(tmp_path.iterdir())


def test_offline_mode_is_named(dataset_hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(BadInput, match="HF_HUB_OFFLINE"):
        pinned(DATASET, open_store(str(tmp_path)), "job")


def test_the_hub_is_no_output(dataset_hub):
    owner = Ownership(open_store(DATASET), Process(job_uid="job", device=None))
    with pytest.raises(BadInput, match="cannot be an output"), owner:
        pass
