"""A cluster in memory, with a clock of its own, for playing histories against `decide`."""

import itertools
from dataclasses import replace

from stoker_api.jobs import KINDS
from stoker_api.protocol import Assignment, Dismissal, Failure, Figures, Outcome, Report
from stoker_operator import identity
from stoker_operator.actions import CreatePods, DeleteJob, DeletePod, HaltPod, Order
from stoker_operator.decide import decide
from stoker_operator.observation import Observation, Pod, Problem, Sighting, State

TASKS = {
    "custom": ("TrainJob", {"custom": {"command": ["python", "train.py"]}}),
    "seq2seq": ("TrainJob", {"seq2seq": {"model": "m", "train": "t"}, "output": {"path": "out"}}),
    "encode": (
        "EncodeJob",
        {
            "source": {"path": "in"},
            "model": {"path": "m"},
            "size": {"resolution": 256},
            "output": {"path": "out"},
        },
    ),
}


def make_job(task="seq2seq", name="job", labels=None, **spec):
    kind, base = TASKS[task]
    metadata = {"name": name, "namespace": "team", "uid": f"uid-{name}", "labels": labels}
    return KINDS[kind].model_validate({"metadata": metadata, "spec": base | spec})


class World:
    """Pods start, take orders and leave when `run` gives them time. Tests cause the faults."""

    def __init__(self, job, room=100):
        self.job = job
        self.room = room  # how many pods the cluster can place
        self.now = 1_000_000.0
        self.pods = {}
        self.sightings = {}
        self.vanished = set()
        self.extra = {}  # further fields of the observation
        self.places = {}  # (attempt, rank) -> every uid that was given it
        self.slow = set()  # names of pods that neither start nor stop
        self.deleted = False
        self.wake_time = None
        self._uids = itertools.count()

    @property
    def status(self):
        return self.job.status

    @property
    def members(self):
        return [member.pod for member in self.status.run.members]

    def observe(self):
        pods, vanished = list(self.pods.values()), frozenset(self.vanished)
        return Observation(self.job, pods, dict(self.sightings), vanished, **self.extra)

    def reconcile(self, seen=None, crash=False):
        """One pass of the loop. Returns whether it did anything."""
        seen = seen or self.observe()
        decision = decide(seen, self.now)
        self.wake_time = decision.wake_time
        changed = decision.status != seen.job.status
        if changed and seen.job is not self.job:
            return True  # the precondition fails
        if changed:
            self.job = self.job.model_copy(update={"status": decision.status})
        for action in [] if crash else decision.actions:
            self._apply(seen.job, action)
        return changed or bool(decision.actions)

    def settle(self):
        for _ in range(8):
            if self.deleted or not self.reconcile():
                assert self.deleted or self.wake_time is None or self.wake_time > self.now
                return self.status
        raise AssertionError(f"a hot loop: {decide(self.observe(), self.now)}")

    def run(self, seconds=0):
        """The operator acts only on a change or at the time that it asked for."""
        end = self.now + seconds
        while True:
            self.settle()
            if self.let_pods_move():
                continue
            if self.deleted or self.wake_time is None or self.wake_time > end:
                self.now = end
                return self.status
            self.now = self.wake_time

    def let_pods_move(self):
        before = dict(self.pods), dict(self.sightings)
        for name in [name for name in self.pods if name not in self.slow]:
            self.move(name)
        return before != (self.pods, self.sightings)

    def move(self, name):
        pod = self.pods[name]
        report = getattr(self.sightings.get(pod.uid), "report", None)
        if pod.deletion_deadline is not None:
            if report and report.attempt and not report.outcome:
                self.report(name, Outcome.SAVED)
            self.remove(name)
        elif pod.state is State.UNSCHEDULED:
            self._schedule(pod)
        elif pod.state is State.STARTING:
            self.change(name, state=State.RUNNING, ip=f"10.0.0.{pod.serial}")
            self.sightings[pod.uid] = Sighting(Report(name), self.now)
        elif pod.state is State.RUNNING and isinstance(pod.order, Dismissal):
            self.change(name, state=State.EXITED, exit_time=self.now)
        elif pod.state is State.RUNNING and pod.order and report.attempt < pod.order.attempt:
            self.sightings[pod.uid] = Sighting(
                Report(name, pod.order.attempt, "Training"), self.now
            )

    def change(self, name, **fields):
        self.pods[name] = replace(self.pods[name], **fields)

    def remove(self, name):
        del self.pods[name]
        self.vanished.add(name)

    def edit(self, **fields):
        workers = self.job.spec.workers.model_copy(update=fields.pop("workers", {}))
        spec = self.job.spec.model_copy(update=fields | {"workers": workers})
        self.job = self.job.model_copy(update={"spec": spec})

    def report(self, name, outcome, message="ValueError: no", reason="Crashed", hardware=False):
        uid = self.pods[name].uid
        calm = outcome in (Outcome.SUCCEEDED, Outcome.SAVED, Outcome.INTERRUPTED)
        failure = None if calm else Failure(reason, message, 7, self.now, hardware)
        old = self.sightings[uid]
        report = replace(old.report, outcome=outcome, failure=failure, figures=old.figures)
        self.sightings[uid] = Sighting(report, self.now)

    def show(self, **figures):
        uid = self.status.run.members[0].uid
        self.sightings[uid] = replace(self.sightings[uid], figures=Figures(**figures))

    def note(self, *notes):
        uid = self.status.run.members[0].uid
        report = replace(self.sightings[uid].report, notes=notes)
        self.sightings[uid] = replace(self.sightings[uid], report=report)

    def evict(self, name, disruption="Evicted"):
        self.change(name, disruption=disruption, deletion_deadline=self.now + 300)

    def kill_container(self, name, reason="Crashed", **fields):
        problem = Problem(reason, reason)
        self.change(name, state=State.EXITED, problem=problem, exit_time=self.now, **fields)

    def silence(self, name):
        uid = self.pods[name].uid
        self.sightings[uid] = replace(self.sightings[uid], answering=False, since=self.now)
        self.slow.add(name)

    def _schedule(self, pod):
        placed = sum(bool(one.node) and one.state is not State.EXITED for one in self.pods.values())
        if placed < self.room:
            self.change(pod.name, state=State.STARTING, node=f"node-{pod.serial}", problem=None)
        else:
            self.change(pod.name, problem=Problem("Unschedulable", "no room"))

    def _apply(self, job, action):
        if isinstance(action, DeleteJob):
            self.deleted = True
        elif isinstance(action, CreatePods):
            template = identity.template_digest(job)
            for name in action.names:
                uid = f"uid-{next(self._uids)}"
                self.pods.setdefault(name, Pod(name, uid, template, State.UNSCHEDULED))
        elif (pod := self.pods.get(action.pod.name)) and pod.uid == action.pod.uid:
            self._apply_to_pod(pod, action)

    def _apply_to_pod(self, pod, action):
        match action:
            case Order(_, order):
                self.change(pod.name, order=order, order_time=self.now)
                if isinstance(order, Assignment):
                    self.places.setdefault((order.attempt, order.node_rank), set()).add(pod.uid)
            case HaltPod():
                self.change(pod.name, halted=True, lingering=False)
            case DeletePod(_, force) if force or not pod.node:
                self.remove(pod.name)
            case DeletePod():
                self.change(pod.name, deletion_deadline=pod.deletion_deadline or self.now + 300)
