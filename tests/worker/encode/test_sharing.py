"""How a plan is cut, and what taking a shard costs."""

import itertools
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stoker_worker.encode.ledger import Ledger
from stoker_worker.encode.plan.plan import shard_sizes
from stoker_worker.runtime.process import Process
from stoker_worker.sources.sample import Sample
from stoker_worker.storage import LocalStore
from support import encode_faults as faults
from support.encoding import encode, job_spec, write_photos


@given(st.integers(0, 20_000), st.integers(1, 200), st.integers(1, 10**10))
def test_shards_cover_the_samples_and_shrink(samples, workers, sample_bytes):
    sizes = shard_sizes(samples, workers, sample_bytes)
    assert sum(sizes) == samples
    assert sizes == sorted(sizes, reverse=True)
    assert len(sizes) >= min(samples, workers)
    assert all(size == 1 or size * sample_bytes <= 2**28 for size in sizes)


@given(st.integers(200, 5000))
def test_with_one_worker_five_times_slower_all_finish_together(samples):
    seconds, free_at = [1, 1, 1, 5], [0, 0, 0, 0]
    for size in shard_sizes(samples, 4, 1):
        worker = free_at.index(min(free_at))
        free_at[worker] += size * seconds[worker]
    assert max(free_at) <= 1.1 * samples / 3.2


@pytest.fixture
def requests(monkeypatch):
    counts = Counter()
    for method in ("open", "write", "create", "stat", "list", "move", "delete"):
        faults.before(
            LocalStore, method, lambda *_, m=method: counts.update([m]), monkeypatch.setattr
        )
    return counts


def test_a_claim_costs_as_much_among_many_shards_as_among_few(tmp_path, requests):
    def cost_of_a_claim(shards, workers=12):
        samples = (Sample(str(number), "", []) for number in itertools.count())
        process, output = Process("job", torch.device("cpu")), LocalStore(tmp_path / str(shards))
        ledger = Ledger.publish(process, output, "", [1] * shards, samples)
        cursors = [0] * workers
        for expected in range(shards):
            requests.clear()
            shard = ledger.claim_next(cursors[expected % workers])
            cursors[expected % workers] = shard + 1
            assert ledger.samples(shard)[0].id == str(expected)
            yield requests.total()
        assert ledger.claim_next(0) is None

    assert max(cost_of_a_claim(40)) == max(cost_of_a_claim(200)) <= 14


def test_a_job_lists_storage_no_more_often_for_more_shards(pixart, tmp_path, requests):
    listings = []
    for count in (2, 32):
        write_photos(tmp_path / f"in{count}", count)
        requests.clear()
        encode(job_spec(pixart, tmp_path / f"in{count}", tmp_path / f"out{count}"))
        listings.append(requests["list"])
    assert listings[0] == listings[1]
