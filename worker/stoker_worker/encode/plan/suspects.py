"""Finding a sample that kills its worker, without blaming one that was merely there.

The samples of abandoned shards are suspects in the next attempt. A suspect goes to the device
alone, with a mark in storage for as long as it is there, so a mark that outlives its attempt is a
strike. Those with a strike go last, one after another, where no other sample can bring them down.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from stoker_worker.dataset.index import key_of
from stoker_worker.encode.ledger import PLANS, RUNS, Ledger
from stoker_worker.encode.plan.inventory import Inventory
from stoker_worker.encode.plan.plan import Plan
from stoker_worker.runtime.process import Process
from stoker_worker.sources.sample import Excluded, Sample
from stoker_worker.storage import Store

_STRIKES_TO_FAIL = 3


class Suspects:
    """As the leader finds them while it plans."""

    def __init__(self, inventory: Inventory, plan: Plan, process: Process) -> None:
        self._plan = plan
        self._ids: set[str] = set()
        self.struck: list[Sample] = []
        for key in inventory.sizes:
            if key.startswith(f"{PLANS}/{process.job_uid}-"):
                ledger = Ledger(inventory.output, inventory.output.read(key))
                for shard in () if ledger.is_over() else ledger.abandoned():
                    self._ids.update(sample.id for sample in ledger.samples(shard) or ())
        folder = _marks(process)
        strikes = Counter(key.split("/")[-2] for key in inventory.sizes if key.startswith(folder))
        failed = []
        for sample in plan.samples() if strikes else ():
            if (count := strikes[key_of(sample.id)]) >= _STRIKES_TO_FAIL:
                reason = f"its worker died {count} times while encoding it"
                problem = Excluded("failed", sample.files[0].path, reason)
                failed.append(problem.record(sample.id, sample.stamp, process.job_uid))
            elif count:
                self.struck.append(sample._replace(suspect=True))
        plan.settle(failed)

    def samples(self) -> Iterator[Sample]:
        """All that are to do, with the struck ones last."""
        struck = {sample.id for sample in self.struck}
        for sample in self._plan.samples():
            if sample.id not in struck:
                yield sample._replace(suspect=True) if sample.id in self._ids else sample
        yield from self.struck


@contextmanager
def marked(output: Store, process: Process, sample_id: str) -> Iterator[None]:
    """An error in Python leaves no strike: it names its own cause."""
    key = f"{_marks(process)}{key_of(sample_id)}/{process.attempt}"
    output.write(key, b"")
    try:
        yield
    finally:
        output.delete(key)


def _marks(process: Process) -> str:
    return f"{RUNS}/strikes-{process.job_uid}/"
