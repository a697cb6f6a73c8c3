"""One owner at a time for an output.

Takeovers, commits and releases are entries in one numbered sequence, each created if absent. An
owner always writes the number after its own last one, so once another process has taken that
number, nothing that the old owner commits can land, however long it was frozen.
"""

import json
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

from stoker_api.protocol import BadInput, Phase
from stoker_worker.runtime.process import Process
from stoker_worker.storage import STATE_FOLDER, Store, writing_output

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 2.0
# An owner that is silent for this long is replaced. Being wrong costs it time, never data.
LEASE_SECONDS = 15.0

_SEQUENCE = f"{STATE_FOLDER}/sequence"
_HEARTBEATS = f"{STATE_FOLDER}/heartbeats"
_STOPPING = b"stopping"


class OwnershipLost(Exception):
    """Another process has taken the output over."""


class Owner(NamedTuple):
    term: int  # the number of the entry by which it took over
    job_uid: str
    attempt: int


def current_owner(output: Store) -> Owner | None:
    """Who took the output last, unless they released it. They may have died since."""
    return _owner_at(output, _last_number(output))


def commits(output: Store) -> Iterator[dict[str, Any]]:
    """What every owner has committed, newest first."""
    for number in range(_last_number(output), 0, -1):
        entry = _read(output, number)
        if entry["action"] == "commit":
            yield entry["record"]


class Ownership:
    """Held for the length of a `with` block: `with Ownership(output, process) as ownership`.

    A later attempt of the same job takes over at once. Another job waits for a dead or stopping
    owner, and is refused by a working one.
    """

    owner: Owner

    def __init__(self, output: Store, process: Process) -> None:
        self.output = output
        self._process = process
        self._last = 0
        self._lock = threading.Lock()
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> Self:
        with writing_output(self.output):
            self._require_atomic_creation()
            while not self._try_to_take_over():
                pass
            self.output.delete_tree(_HEARTBEATS)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join(HEARTBEAT_SECONDS)
        with suppress(OSError), self._lock:  # then the next owner waits for the lease instead
            self._append("release")

    def commit(self, record: dict[str, Any]) -> int:
        """Add a record to the sequence and return its number, or raise OwnershipLost."""
        with self._lock:
            if not self._append("commit", record):
                raise self._lost()
            return self._last

    def check(self) -> None:
        """Call this before changing what readers see, such as pruning or exporting."""
        with self._lock:
            if not self._catch_up():
                raise self._lost()

    def _append(self, action: str, record: dict[str, Any] | None = None) -> bool:
        entry = {"action": action, "owner": self.owner._asdict(), "record": record}
        data = json.dumps(entry | {"token": uuid.uuid4().hex}).encode()
        while not self.output.create(_key(self._last + 1), data):
            # A retried request can collide with its own first try.
            if self.output.read(_key(self._last + 1)) == data:
                break
            if action == "own" or not self._catch_up():
                return False
        self._last += 1
        return True

    def _catch_up(self) -> bool:
        """Pass over our own entries whose writes reported an error but landed. False if ousted."""
        while self.output.exists(_key(self._last + 1)):
            if Owner(**_read(self.output, self._last + 1)["owner"]) != self.owner:
                return False
            self._last += 1
        return True

    def _try_to_take_over(self) -> bool:
        job_uid, attempt = self._process.job_uid, self._process.attempt
        self._last = _last_number(self.output)
        holder = _owner_at(self.output, self._last)
        if self._last and _is_newer_attempt(_read(self.output, self._last), job_uid, attempt):
            raise self._lost()
        if holder and holder.job_uid != job_uid and not self._wait_until_silent(holder):
            return False
        self.owner = Owner(self._last + 1, job_uid, attempt)
        return self._append("own")

    def _wait_until_silent(self, holder: Owner) -> bool:
        """True once the holder's lease has run out; False if it let go, or was replaced, first."""
        detail = f"Waiting for the previous owner of {self.output.url} to let go"
        log.info("%s", detail)
        self._process.reporter.phase(Phase.WAIT, detail)
        heard = self._heartbeat_of(holder)
        heard_at, working_beats = time.monotonic(), 0
        while time.monotonic() - heard_at < LEASE_SECONDS:
            self._process.pause(HEARTBEAT_SECONDS / 4)
            if current_owner(self.output) != holder:
                return False
            if (heartbeat := self._heartbeat_of(holder)) != heard:
                heard, heard_at = heartbeat, time.monotonic()
                self._process.reporter.beat()
                working_beats += not heartbeat.endswith(_STOPPING)
            # A few beats' patience: a job that was just deleted has yet to get its SIGTERM.
            if working_beats > 3:
                raise BadInput(
                    "OutputBusy",
                    f"Another job (uid {holder.job_uid}) is writing to {self.output.url}. "
                    "Wait for it to end, or choose another output.path.",
                )
        return True

    def _heartbeat_of(self, holder: Owner) -> bytes:
        with suppress(FileNotFoundError):
            return self.output.read(f"{_HEARTBEATS}/{holder.term}")
        return b""

    def _keep_beating(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            state = _STOPPING if self._process.stop.is_set() else b"working"
            with suppress(OSError):
                beat = b"%d %s" % (time.monotonic_ns(), state)
                self.output.write(f"{_HEARTBEATS}/{self.owner.term}", beat)

    def _require_atomic_creation(self) -> None:
        probe = f"{STATE_FOLDER}/probe"
        if self.output.create(probe, b"") and self.output.create(probe, b""):
            raise BadInput(
                "StorageNotAtomic",
                f"The storage at {self.output.url} ignores conditional writes (If-None-Match), so "
                "two jobs could damage each other's output. Upgrade it, or use a volume.",
            )

    def _lost(self) -> OwnershipLost:
        return OwnershipLost(f"Another process has taken over {self.output.url}")


def _key(number: int) -> str:
    return f"{_SEQUENCE}/{number:09d}.json"


def _read(output: Store, number: int) -> dict[str, Any]:
    """An entry is written whole, so one that is missing or damaged was spoilt from outside. It
    reads as a release: whoever owned the output then is ousted by the next entry in any case."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        entry = json.loads(output.read(_key(number)))
        return {"action": entry["action"], "owner": entry["owner"], "record": entry["record"]}
    return {"action": "release", "owner": Owner(number, "", 0)._asdict()}


def _last_number(output: Store) -> int:
    names = (entry.key.rpartition("/")[2].removesuffix(".json") for entry in output.list(_SEQUENCE))
    return max((int(name) for name in names if name.isdigit()), default=0)


def _owner_at(output: Store, number: int) -> Owner | None:
    if number == 0:
        return None
    entry = _read(output, number)
    return None if entry["action"] == "release" else Owner(**entry["owner"])


def _is_newer_attempt(entry: dict[str, Any], job_uid: str, attempt: int) -> bool:
    owner = Owner(**entry["owner"])
    return owner.job_uid == job_uid and owner.attempt > attempt
