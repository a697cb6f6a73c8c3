import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker_api.protocol import BadInput
from stoker_worker.storage import bucket as bucket_module
from stoker_worker.storage import open_file, open_store, writing_output
from support.s3 import BUCKET, STAND_IN_PAGE


@pytest.fixture
def store(location):
    return open_store(location)


def keys(store, prefix=""):
    return sorted(entry.key for entry in store.list(prefix))


@pytest.mark.parametrize("key", ["a/b.txt", "take#1.mp4", "a b%20+c?.jpg", "été/[1]*~.png"])
def test_a_file_keeps_its_name_and_bytes(store, key):
    store.write(key, b"content")
    assert keys(store) == [key]
    assert list(store.list()) == [store.stat(key)]
    folder, name = open_file(store.locate(key))
    assert folder.read(name) == b"content"
    store.move(key, f"moved/{key}")
    assert keys(store) == [f"moved/{key}"]


def test_missing_files(store):
    assert store.stat("absent") is None
    assert keys(store, "absent") == []
    store.delete("absent")
    store.delete_tree("absent")
    for read in (store.read, store.open):
        with pytest.raises(FileNotFoundError):
            read("absent")


def test_a_prefix_is_a_whole_folder_name(store):
    for key in ("step-1/a", "step-1/deep/b", "step-10/c"):
        store.write(key, b"")
    assert keys(store, "step-1") == ["step-1/a", "step-1/deep/b"]
    assert keys(store.child("step-1")) == ["a", "deep/b"]
    store.delete_tree("step-1")
    assert keys(store) == ["step-10/c"]


def test_one_of_many_racers_creates_a_file(store):
    with ThreadPoolExecutor(4) as pool:
        for key in "ab":
            won = list(pool.map(store.create, [key] * 4, [bytes([racer]) for racer in range(4)]))
            assert won.count(True) == 1
            assert store.read(key) == bytes([won.index(True)])


def test_chunks_are_joined_and_can_be_read_at_random(store):
    seeded = random.Random(0)
    data = seeded.randbytes(3 * 2**20)
    store.write("file", (memoryview(data)[start : start + 2**20] for start in (0, 2**20, 2**21)))
    with store.open("file") as stream:
        for _ in range(10):
            start, length = seeded.randrange(len(data)), seeded.randrange(2**21)
            stream.seek(start)
            assert stream.read(length) == data[start : start + length]
            assert store.read_range("file", start, length) == data[start : start + length]
        assert stream.seek(-5, os.SEEK_END) == len(data) - 5
        assert stream.read() == data[-5:]


def test_a_failed_write_keeps_the_old_file(store):
    def chunks():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    store.write("file", b"old")
    with pytest.raises(OSError, match="No space"):
        store.write("file", chunks())
    assert keys(store) == ["file"]
    assert store.read("file") == b"old"


def test_listing_follows_links_but_not_loops(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/a.jpg").touch()
    root = tmp_path / "root"
    root.mkdir()
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "loop").symlink_to(root)
    (root / "broken.jpg").symlink_to(tmp_path / "absent")
    latin1 = os.fsdecode(b"caf\xe9.jpg")
    (root / latin1).touch()
    assert keys(open_store(str(root))) == ["broken.jpg", latin1, "linked/a.jpg"]


def test_a_file_system_without_hard_links_is_refused(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "link", link)
    with pytest.raises(BadInput, match="hard links"):
        open_store(str(tmp_path)).create("file", b"")


def test_wrong_keys_are_an_error_and_not_an_empty_listing(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    store = open_store(s3)
    with pytest.raises(PermissionError):
        keys(store)
    with pytest.raises(BadInput, match="AWS_") as refusal, writing_output(store):
        store.write("file", b"")
    assert "a-wrong-secret" not in refusal.value.message


def test_a_conflict_on_s3_does_not_mean_that_the_file_exists(amazon, monkeypatch):
    store = open_store(f"s3://{BUCKET}/data")
    amazon.conflicts = 2
    assert store.create("file", b"first")
    amazon.conflicts = 1
    assert not store.create("file", b"second")
    assert store.read("file") == b"first"

    monkeypatch.setattr(bucket_module, "_CONFLICT_WAITS", (0, 0))
    amazon.conflicts = 3
    with pytest.raises(OSError, match="409"):
        store.create("other", b"")


@pytest.mark.parametrize(
    "invalid", [["05//a.jpg"], ["/a.jpg", "12/../a.jpg", "12\tb.jpg", "zz//z.jpg"]]
)
def test_a_key_that_cannot_be_asked_for_costs_only_itself(invalid, amazon, monkeypatch):
    monkeypatch.setattr(bucket_module, "_PAGE_KEYS", STAND_IN_PAGE, raising=False)
    store = open_store(f"s3://{BUCKET}/data")
    amazon.objects = {f"data/{n:02} é#.jpg": b"x" * (n + 1) for n in range(40)} | {"other": b"x"}
    good = list(store.list())
    amazon.objects |= {f"data/{key}": b"photo" for key in invalid} | {"data/20//": b""}

    assert sorted(store.list()) == sorted([*good, *((key, 0, "") for key in invalid)])
    assert amazon.heads < len(good)
    assert store.stat(invalid[0]) is None
    with pytest.raises(FileNotFoundError, match="a key cannot hold"):
        store.open(invalid[0])


def test_an_output_under_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    store = open_store(str(tmp_path / "file/output"))
    with pytest.raises(BadInput, match="cannot be written"), writing_output(store):
        store.write("a", b"")


@pytest.mark.parametrize("url", ["ftp://bucket/data", "gs://", "az://data@account/photos"])
def test_other_addresses_are_refused(url):
    with pytest.raises(BadInput, match=url):
        open_store(url)


def test_a_path_in_another_cloud_is_absolute(tmp_path):
    for url in ("s3://a/b", "gs://a/b", "az://a/b"):
        assert open_store(str(tmp_path)).resolve(url) == url


@pytest.mark.parametrize(
    ("cloud", "name", "value"),
    [
        ("az", "AZURE_STORAGE_ACCOUNT_KEY", "d3Jvbmcta2V5"),
        ("gs", "GOOGLE_BEARER_TOKEN", "wrong-token"),
    ],
)
def test_wrong_keys_name_their_cloud(cloud, name, value, request, monkeypatch):
    url = request.getfixturevalue(cloud)
    monkeypatch.setenv(name, value)
    store = open_store(url)
    with pytest.raises(PermissionError):
        keys(store)
    cure = name.partition("_")[0] + r"_\* keys"
    with pytest.raises(BadInput, match=cure) as refusal, writing_output(store):
        store.create("file", b"")
    assert value not in refusal.value.message


def test_azure_needs_its_account_named(az, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")
    with pytest.raises(BadInput, match="AZURE_STORAGE_ACCOUNT_NAME"):
        open_store(az)


def test_a_move_on_azure_keeps_the_source_until_the_copy_is_whole(az, monkeypatch):
    store = open_store(az)
    store.write("source", b"content")

    class SlowCopies:
        def copy(self, source, target, overwrite):
            client.put(target, b"")

        def __getattr__(self, name):
            return getattr(client, name)

    client, store._client = store._client, SlowCopies()
    monkeypatch.setattr(bucket_module, "_COPY_WAITS", (0, 0))
    with pytest.raises(TimeoutError):
        store.move("source", "target")
    assert store.read("source") == b"content"


def test_a_tree_is_deleted_though_another_process_deletes_a_part(location, monkeypatch):
    store = open_store(location)
    for number in range(6):
        store.write(f"tree/{number}", b"x")
    listing = store.list

    def outdated(prefix):
        entries = list(listing(prefix))
        store.delete("tree/0")
        return entries

    monkeypatch.setattr(store, "list", outdated)
    store.delete_tree("tree")
    assert not list(listing())


def test_a_key_that_cannot_be_asked_for_is_named_where_it_fails_the_listing(google, gs):
    google.objects["data/a//b.jpg"] = b"photo"
    with pytest.raises(OSError, match=r"a//b\.jpg.*Rename"):
        keys(open_store(gs))
