"""Seeded faults of every kind, under both kinds of job, change nothing in their results.

STOKER_CHAOS_FAULTS and STOKER_CHAOS_SEED make a longer or another run.
"""

import itertools
import os
import random
import time

import pytest

from support.checks import relative_error
from support.cluster import faults
from support.cluster.workloads import encode_job, read_steps, seq2seq_job
from support.encoding import read_rows, tensor

SEED = int(os.environ.get("STOKER_CHAOS_SEED", "0"))
FAULTS = int(os.environ.get("STOKER_CHAOS_FAULTS", "0"))  # by default, one of each
# A long run takes long jobs, or most of its time would go to starting new ones.
PHOTOS = STEPS = 1500 if FAULTS else 300
# Faults follow each other faster than a job would put up with by default.
SETTINGS = {"workers": {"nodes": 2}, "backoffLimit": 20, "stallTimeoutSeconds": 20}
LEADER, FOLLOWER, EITHER = [0], [1], [0, 1]
ANYWHERE = [
    (faults.kill_process, EITHER),
    (faults.freeze_process, EITHER),
    (faults.kill_pod, LEADER),
    (faults.evict_pod, FOLLOWER),
    (faults.kill_operator, EITHER),
]
ON_OUR_OWN_CLUSTER = [(faults.restart_api_server, EITHER), (faults.cut_off_node, EITHER)]


class Subject:
    """One kind of job, run again and again for as long as there are faults to deal."""

    def __init__(self, namespace):
        self.namespace = namespace
        self.runs = 0
        self.expected = None
        self.start()

    def working_pods(self):
        """Checks the job if it has ended, and starts the next."""
        for _ in range(3):
            if pods := self.job.wait_until_working():
                return pods
            self.finish()
            self.start()
        pytest.fail(f"{self.job.reference} ends before a fault can reach it")

    def attempt(self):
        return self.job.status()["run"]["attempt"]

    def finish(self):
        """The first run, which is left alone, sets what is expected of the others."""
        self.job.wait_for_phase("Succeeded", timeout=600)
        result = self.read(self.namespace.data / self.job.get()["spec"]["output"]["path"])
        if self.expected is None:
            self.expected = result
        self.check(result)
        self.job.delete()

    def start(self):
        self.job = self.namespace.apply(self.manifest(f"chaos-{self.runs}"))
        self.runs += 1


class Encoding(Subject):
    read = staticmethod(read_rows)

    def manifest(self, name):
        return encode_job(self.namespace, name, PHOTOS, 256, **SETTINGS)

    def check(self, rows):
        assert rows.keys() == {f"{number:03}.png" for number in range(PHOTOS)}
        for name, column in itertools.product(rows, ["vae_latent", "text_embedding"]):
            found, expected = tensor(rows[name], column), tensor(self.expected[name], column)
            assert relative_error(found, expected) < 1e-5, (name, column)


class Training(Subject):
    def manifest(self, name):
        return seq2seq_job(self.namespace, name, STEPS, checkpoint={"everySteps": 7}, **SETTINGS)

    def read(self, output):
        steps = [(step["step"], step["loss"], step["gradNorm"]) for step in read_steps(output)]
        return steps, (output / "model/model.safetensors").read_bytes()

    def check(self, result):
        steps, weights = result
        assert [step for step, *_ in steps] == list(range(1, STEPS + 1))
        assert steps == self.expected[0]
        identical = weights == self.expected[1]  # pytest would take minutes to show the difference
        assert identical


def strike(fault, ranks, subjects, draws):
    """Deals one fault and waits for recovery. Returns the subjects that it missed."""
    pods = [each.working_pods()[draws.choice(ranks)] for each in subjects]
    victims = [(each.job, pod) for each, pod in zip(subjects, pods, strict=True)]
    attempts = [each.attempt() for each in subjects]
    time.sleep(draws.random() / 2)
    with fault(victims):
        for each, attempt in zip(subjects, attempts, strict=True):
            each.job.wait_until_working(after_attempt=attempt)
    unmoved = [each for each, old in zip(subjects, attempts, strict=True) if each.attempt() == old]
    # Encoders take over the shards of one that has gone quiet, and may finish with no restart.
    excused = Encoding if fault in (faults.cut_off_node, faults.freeze_process) else ()
    return [each for each in unmoved if not isinstance(each, excused)]


@pytest.mark.timeout(1500 + 180 * FAULTS)
def test_chaos_changes_no_result(namespace):
    subjects = [Training(namespace), Encoding(namespace)]
    for subject in subjects:
        subject.finish()
    for subject in subjects:
        subject.start()

    draws = random.Random(SEED)
    # As in life, a long run meets fewer faults of the cluster than of a process or a pod.
    deck = ANYWHERE * (2 if FAULTS else 1) + (ON_OUR_OWN_CLUSTER if namespace.cluster.local else [])
    rounds = itertools.chain.from_iterable(draws.sample(deck, len(deck)) for _ in itertools.count())
    for number, (fault, ranks) in enumerate(itertools.islice(rounds, FAULTS or len(deck)), start=1):
        started, missed = time.monotonic(), subjects
        for _ in range(4):  # A job may end just before the fault reaches it.
            if not (missed := strike(fault, ranks, missed, draws)):
                break
        assert not missed, f"{fault.__name__} never restarted {missed[0].job.reference}"
        print(f"fault {number}: {fault.__name__}, {time.monotonic() - started:.0f} s", flush=True)

    for subject in subjects:
        subject.finish()
