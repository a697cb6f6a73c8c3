"""Whatever happens on the way, the output is whole and holds each sample once."""

import errno
import json
import os
import random
import signal
import subprocess
from collections import Counter
from functools import partial

import pytest
import torch

from stoker_api.protocol import BadInput, ExitCode
from stoker_worker.dataset import Dataset
from stoker_worker.dataset.verify import problems
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.runtime import ownership
from stoker_worker.storage import LocalStore
from support import encode_faults as faults
from support.checks import wait_for
from support.encoding import (
    assert_photos_encoded,
    encode,
    job_spec,
    picture,
    read_report,
    read_rows,
    write_photos,
)
from support.workers import Workers, run_job


@pytest.fixture
def job(pixart, tmp_path):
    return job_spec(pixart, tmp_path / "in", tmp_path / "out")


@pytest.fixture
def assert_whole(pixart_vae, tmp_path):
    def check(ids, output=tmp_path / "out"):
        assert_photos_encoded(output, ids, pixart_vae)
        assert not list(problems(Dataset(str(output))))

    return check


def assert_whole_if_complete(output):
    descriptor = output / "dataset.json"
    if descriptor.exists() and json.loads(descriptor.read_text())["complete"]:
        assert not list(problems(Dataset(str(output))))


def attempt(job, cwd, **options):
    """As under the agent, a rank that dies takes the others with it."""
    with Workers("EncodeJob", job, cwd, uid="job", **options) as workers:
        wait_for(lambda: any(workers.codes) or None not in workers.codes)
        assert set(workers.codes) <= {0, None, -signal.SIGKILL}, workers.log
        return workers if not any(workers.codes) else None


def test_a_small_job_uses_every_worker(job, tmp_path, assert_whole):
    ids = write_photos(tmp_path / "in", 3)
    workers = run_job("EncodeJob", job, tmp_path, ranks=3)
    assert [workers.report(rank)["worked"] for rank in range(3)] == [1, 1, 1]
    assert workers.report()["samples"] == {"written": 3, "reused": 0, "skipped": 0, "failed": 0}
    assert_whole(ids)


@pytest.mark.parametrize("seed", range(int(os.environ.get("STOKER_TEST_SEEDS", 2))))
def test_kills_at_random_points_with_resizes(job, tmp_path, assert_whole, seed):
    draws = random.Random(seed)
    ids = write_photos(tmp_path / "in", 20)
    encode(job)
    ids = ids[3:] + write_photos(tmp_path / "in", 30, start=20)
    for number in range(3):
        (tmp_path / f"in/{number:03}.png").unlink()
    for number in range(1, 40):
        ranks = draws.randint(1, 2)
        kill = partial(
            faults.die_at_change, draws.randrange(ranks), draws.randrange(8, 20 * number)
        )
        if workers := attempt(job, tmp_path, ranks=ranks, attempt=number, setup=kill):
            break
        assert_whole_if_complete(tmp_path / "out")
    assert number > 1
    assert workers.report()["samples"] == {"written": 30, "reused": 17, "skipped": 0, "failed": 0}
    assert_whole(ids)


def test_a_crash_at_every_step_of_publishing(job, tmp_path, assert_whole, monkeypatch):
    ids = write_photos(tmp_path / "in", 3)
    encode(job)
    for steps in range(100):
        (tmp_path / "in" / ids.pop(0)).unlink()
        ids += write_photos(tmp_path / "in", 1, start=3 + steps)
        changes = []

        def crash(key, *_, changes=changes, steps=steps):
            if changes or key.startswith("index-"):
                changes.append(key)
                if len(changes) > steps:
                    raise OSError("crashed")

        with monkeypatch.context() as patch:
            for method in ("write", "move", "delete"):
                faults.before(LocalStore, method, crash, patch.setattr)
            try:
                encode(job)
                break
            except OSError:
                assert_whole_if_complete(tmp_path / "out")
        assert encode(job) == {"reused": 3}
        assert_whole(ids)
    assert 8 < steps < 99


@pytest.mark.parametrize(("method", "key"), [("write", ".rows"), ("create", "parts/")])
def test_a_frozen_worker_wakes_after_its_shard_was_taken_over(
    job, tmp_path, assert_whole, method, key
):
    ids = write_photos(tmp_path / "in", 8)
    freeze = partial(faults.freeze_at, 1, method, key, tmp_path / "frozen")
    with Workers("EncodeJob", job, tmp_path, ranks=2, setup=freeze) as workers:
        wait_for(lambda: workers.codes[0] is not None)
        assert "Taking over shard" in workers.log
        assert_whole(ids)
        workers.signal(signal.SIGCONT)
        assert workers.wait() == [0, 0], workers.log
    assert_whole(ids)
    assert encode(job) == {"reused": 8}
    assert_whole(ids)


@pytest.mark.parametrize(
    ("method", "key"), [("write", "index-"), ("move", ".rows"), ("move", ".descriptor")]
)
def test_a_frozen_owner_cannot_undo_its_successor(
    job, tmp_path, assert_whole, monkeypatch, method, key
):
    monkeypatch.setattr(ownership, "LEASE_SECONDS", 0.1)
    ids = write_photos(tmp_path / "in", 4)
    freeze = partial(faults.freeze_at, 0, method, key, tmp_path / "frozen")
    with Workers("EncodeJob", job, tmp_path, setup=freeze) as frozen:
        wait_for((tmp_path / "frozen").exists)
        (tmp_path / "in" / ids.pop()).unlink()
        ids += write_photos(tmp_path / "in", 2, start=4)
        assert encode(job) == {"reused": 3, "written": 2}
        frozen.signal(signal.SIGCONT)
        assert frozen.wait() == [ExitCode.CRASHED]
    assert_whole(ids)


def test_two_jobs_cannot_write_one_output(job, tmp_path):
    write_photos(tmp_path / "in", 2)
    with Workers("EncodeJob", job, tmp_path, setup=partial(faults.take_seconds, [600])) as first:
        wait_for(lambda: first.report().get("total"))
        with pytest.raises(BadInput, match=f"Another job .*{first.uid}"):
            encode(job)


def test_sigterm_keeps_every_finished_sample(job, tmp_path, assert_whole):
    ids = write_photos(tmp_path / "in", 80)
    with Workers("EncodeJob", job, tmp_path, setup=partial(faults.take_seconds, [0.1])) as workers:
        wait_for(lambda: workers.report().get("done"))
        workers.signal(signal.SIGTERM)
        assert workers.wait() == [ExitCode.INTERRUPTED], workers.log
    worked = workers.report()["worked"]
    assert 0 < worked < 80
    assert encode(job) == {"reused": worked, "written": 80 - worked}
    assert_whole(ids)


def test_a_sample_that_kills_its_worker_costs_only_itself(job, tmp_path, assert_whole):
    ids = write_photos(tmp_path / "in", 12)
    job["maxFailures"] = 1
    poison = partial(faults.die_on_photo, 5)
    tries = (attempt(job, tmp_path, ranks=2, attempt=n, setup=poison) for n in range(1, 7))
    assert next(filter(None, tries)).report()["samples"]["failed"] == 1
    assert "worker died" in read_report(tmp_path / "out")["005.png"]["reason"]
    assert_whole(set(ids) - {"005.png"})


@pytest.mark.parametrize("writes", random.Random(0).sample(range(2, 24), 4))
def test_a_disk_that_fills_at_a_random_write(job, tmp_path, assert_whole, monkeypatch, writes):
    monkeypatch.setattr(ownership, "LEASE_SECONDS", 0.1)
    old = write_photos(tmp_path / "in", 2)
    encode(job)
    new = write_photos(tmp_path / "in", 6, start=2)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        faults.fill_disk_after(writes, patch.setattr)
        encode(job)
    assert_whole(old)
    encode(job)
    assert_whole(old + new)


def test_a_real_disk_that_fills(job, tmp_path, assert_whole):
    def mount(options):
        command = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", tmp_path / "out"]
        return subprocess.run(command, capture_output=True).returncode == 0

    ids = write_photos(tmp_path / "in", 30)
    (tmp_path / "out").mkdir()
    if not mount("size=200k"):
        pytest.skip("needs the right to mount a tmpfs")
    try:
        with pytest.raises(OSError) as failure:
            encode(job, job_uid="job")
        assert failure.value.errno == errno.ENOSPC
        assert not read_rows(tmp_path / "out")
        assert mount("remount,size=10m")
        assert encode(job, job_uid="job", attempt=2) == {"written": 30}
        assert_whole(ids)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path / "out"], check=True)


def test_s3_that_refuses_requests_and_loses_replies(pixart, s3, tmp_path, assert_whole):
    ids = write_photos(f"{s3}/in", 8)
    job = job_spec(pixart, f"{s3}/in", f"{s3}/out")
    with faults.s3_proxy(os.environ["AWS_ENDPOINT_URL"], faults.flaky(0, 0.15)) as proxy:
        workers = run_job("EncodeJob", job, tmp_path, ranks=2, env={"AWS_ENDPOINT_URL": proxy})
    assert workers.report()["samples"]["written"] == 8
    assert_whole(ids, f"{s3}/out")


def test_s3_that_refuses_a_move_or_a_listing(pixart, s3, assert_whole, monkeypatch):
    ids = write_photos(f"{s3}/in", 3)
    job = job_spec(pixart, f"{s3}/in", f"{s3}/out")

    def run_refusing(method, text):
        def decide(command, path):
            return 403 if command == method and text in path else None

        upstream = os.environ["AWS_ENDPOINT_URL"]
        with faults.s3_proxy(upstream, decide) as proxy, monkeypatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", proxy)
            encode(job)

    with pytest.raises(PermissionError):
        run_refusing("PUT", ".parquet")
    with pytest.raises(BadInput, match="incomplete"):
        Dataset(f"{s3}/out")
    assert encode(job) == {"reused": 3}
    with pytest.raises(BadInput, match="cannot be listed"):
        run_refusing("GET", "%2Fin%2F")
    assert_whole(ids, f"{s3}/out")


def test_a_hanging_file_costs_one_sample(pixart, s3, tmp_path, assert_whole, monkeypatch):
    ids = write_photos(f"{s3}/in", 3)
    limits = {"maxFailures": 1, "decoding": {"timeoutSeconds": 3}}

    def hang(method, path):
        return "hang" if path.endswith("001.png") else None

    with faults.s3_proxy(os.environ["AWS_ENDPOINT_URL"], hang) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy)
        counts = encode(job_spec(pixart, f"{s3}/in", tmp_path / "out", **limits))
    assert counts == {"written": 2, "failed": 1}
    assert "timed out" in read_report(tmp_path / "out")["001.png"]["reason"]
    assert_whole([ids[0], ids[2]])


def test_running_out_of_memory_shrinks_the_batch(job, tmp_path, assert_whole, monkeypatch):
    ids = write_photos(tmp_path / "in", 40)
    picture(0, 96, 32).save(tmp_path / "in/wide.png")
    (tmp_path / "in/wide.txt").write_text("too large, even alone")
    refused = Counter()

    def refuse(batch, *_):
        if len(batch) > 2 or (torch.is_tensor(batch) and batch.shape[3] > 32):
            refused[len(batch)] += 1
            raise torch.OutOfMemoryError("CUDA out of memory")

    faults.before(Encoder, "encode_pixels", refuse, monkeypatch.setattr)
    faults.before(Encoder, "encode_captions", refuse, monkeypatch.setattr)
    job |= {"size": {"resolution": 32, "multipleOf": 16}, "maxFailures": 1}
    assert encode(job) == {"written": 40, "failed": 1}
    assert max(refused) > 2
    assert "out of memory" in read_report(tmp_path / "out")["wide.png"]["reason"]
    assert_whole(ids)


@pytest.mark.parametrize("mended_by_fp32", [True, False])
def test_a_result_that_is_not_finite(job, tmp_path, assert_whole, monkeypatch, mended_by_fp32):
    ids = write_photos(tmp_path / "in", 4)
    real, corner = Encoder.encode_pixels, torch.tensor(picture(2).getpixel((0, 0)))

    def overflowing(self, pixels, fp32=False):
        tensors = real(self, pixels, fp32)
        if not (fp32 and mended_by_fp32):
            is_hit = (pixels[:, 0, 0, 0] == corner).all(1).view(-1, 1, 1, 1)
            tensors["vae_latent"] = tensors["vae_latent"].masked_fill(is_hit, torch.nan)
        return tensors

    monkeypatch.setattr(Encoder, "encode_pixels", overflowing)
    encode(job | {"maxFailures": 1})
    if not mended_by_fp32:
        assert "not finite" in read_report(tmp_path / "out")[ids.pop(2)]["reason"]
    assert_whole(ids)
