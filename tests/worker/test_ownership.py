import threading

import pytest

from stoker_api.protocol import BadInput
from stoker_worker.runtime import ownership
from stoker_worker.runtime.ownership import Ownership, OwnershipLost, commits, current_owner
from stoker_worker.runtime.process import Process
from stoker_worker.storage import open_store


@pytest.fixture
def output(location, monkeypatch):
    monkeypatch.setattr(ownership, "HEARTBEAT_SECONDS", 0.05)
    return open_store(location)


def process(job, attempt=1):
    return Process(job_uid=job, attempt=attempt, device=None)


def test_commits_outlive_their_owners(output):
    for job in ("a", "b"):
        with Ownership(output, process(job)) as held:
            assert current_owner(output).job_uid == job
            held.commit({"by": job})
    assert current_owner(output) is None
    assert list(commits(output)) == [{"by": "b"}, {"by": "a"}]


def test_a_later_attempt_defeats_an_earlier_one(output):
    with Ownership(output, process("a", 1)) as old, Ownership(output, process("a", 2)) as new:
        with pytest.raises(OwnershipLost):
            old.commit({"late": True})
        with pytest.raises(OwnershipLost):
            old.check()
        new.commit({"late": False})
    with pytest.raises(OwnershipLost), Ownership(output, process("a", 1)):
        pass
    assert list(commits(output)) == [{"late": False}]


def test_a_working_owner_refuses_another_job(output):
    with Ownership(output, process("a")) as held:
        with pytest.raises(BadInput, match="Another job"), Ownership(output, process("b")):
            pass
        held.check()


def test_a_silent_owner_is_replaced_and_cannot_commit(output, monkeypatch):
    monkeypatch.setattr(ownership, "LEASE_SECONDS", 0.2)
    monkeypatch.setattr(Ownership, "_keep_beating", lambda _: None)
    with Ownership(output, process("a")) as frozen, Ownership(output, process("b")):
        with pytest.raises(OwnershipLost):
            frozen.commit({})
        assert current_owner(output).job_uid == "b"


def test_a_stopping_owner_may_finish_its_save(output):
    stopping, seen = process("a"), []
    stopping.stop.set()

    def succeed():
        with Ownership(output, process("b")):
            seen.extend(commits(output))

    successor = threading.Thread(target=succeed)
    with Ownership(output, stopping) as held:
        successor.start()
        successor.join(0.5)
        held.commit({"saved": True})
    successor.join()
    assert seen == [{"saved": True}]


def test_a_commit_that_landed_despite_an_error_does_not_oust_its_owner(output, monkeypatch):
    create = output.create

    def create_and_lose_the_reply(key, data):
        create(key, data)
        raise OSError("timed out")

    with Ownership(output, process("a")) as held:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="timed out"):
            patch.setattr(output, "create", create_and_lose_the_reply)
            held.commit({"step": 1})
        held.commit({"step": 2})
    assert list(commits(output)) == [{"step": 2}, {"step": 1}]


def test_storage_that_overwrites_on_create_is_refused(output, monkeypatch):
    monkeypatch.setattr(output, "create", lambda key, data: output.write(key, data) or True)
    with pytest.raises(BadInput, match="conditional writes"), Ownership(output, process("a")):
        pass
