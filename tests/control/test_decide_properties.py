"""Random histories, seen through stale caches by an operator that may die between two writes."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from stoker_api.protocol import Outcome
from stoker_operator.identity import KUEUE_QUEUE_LABEL
from stoker_operator.observation import State
from support.control_world import TASKS, World, make_job

DISRUPTIONS = ["evict", "vanish", "lose_node", "hang", "resize", "suspend", "new_image", "room"]
FAILURES = ["report", "report", "kill_container"]
OPERATOR = ["settle", "stale", "stale", "die", "move", "move", "run", "run", "wait"]


class History:
    def __init__(self, world):
        self.world = world
        self.past = [world.observe()]
        self.oldest_pods = 0

    def play(self, event, number):
        world = self.world
        names = list(world.pods)
        if hasattr(self, event):
            getattr(self, event)(number)
        elif names:
            getattr(self, f"{event}_pod")(names[number % len(names)], number)
        self.past.append(world.observe())

    def settle(self, _):
        self.world.settle()
        self.oldest_pods = len(self.past)

    def run(self, number):
        self.world.run(number % 20)
        self.oldest_pods = len(self.past)

    def wait(self, number):
        self.world.now += number

    def die(self, _):
        self.world.reconcile(crash=True)
        self.world.vanished.clear()
        self.oldest_pods = len(self.past)

    def stale(self, number):
        """The job may be of any age. The pods' cache lags too, but never goes back."""
        self.oldest_pods = min(self.oldest_pods + number % 2, len(self.past) - 1)
        job = self.past[-1 - number % min(len(self.past), 4)].job
        self.world.reconcile(replace(self.past[self.oldest_pods], job=job))

    def resize(self, number):
        self.world.edit(workers={"nodes": 2 + number % 3})

    def suspend(self, number):
        self.world.edit(suspend=bool(number % 2))

    def new_image(self, number):
        self.world.edit(workers={"image": f"image:{number % 2}"})

    def room(self, number):
        self.world.room = number % 5

    def move_pod(self, name, _):
        if name not in self.world.slow:
            self.world.move(name)

    def evict_pod(self, name, _):
        self.world.evict(name)

    def vanish_pod(self, name, _):
        self.world.remove(name)

    def hang_pod(self, name, _):
        self.world.evict(name)
        self.world.slow.add(name)

    def lose_node_pod(self, name, _):
        if self.world.pods[name].state is State.RUNNING:
            self.world.change(name, node_lost=True)
            self.world.silence(name)

    def report_pod(self, name, number):
        sighting = self.world.sightings.get(self.world.pods[name].uid)
        if sighting and sighting.answering and sighting.report.attempt:
            self.world.report(name, list(Outcome)[number % len(Outcome)])

    def kill_container_pod(self, name, number):
        if self.world.pods[name].state is not State.EXITED:
            self.world.kill_container(name, lingering=bool(number % 2))


@st.composite
def worlds(draw, backoff_limit):
    workers = {"nodes": draw(st.integers(2, 4))}
    mode = draw(st.sampled_from(["fixed", "elastic", "queued"]))
    labels = {KUEUE_QUEUE_LABEL: "q"} if mode == "queued" else None
    if mode == "elastic":
        workers["minNodes"] = draw(st.integers(1, 2))
    task = draw(st.sampled_from(list(TASKS)))
    return World(make_job(task, labels=labels, workers=workers, backoffLimit=draw(backoff_limit)))


def histories(events):
    return st.lists(
        st.tuples(st.sampled_from(events), st.integers(0, 400)), min_size=10, max_size=60
    )


def play(world, events):
    """`World.settle` itself fails on a hot loop."""
    history, ended = History(world), None
    for event in events:
        history.play(*event)
        assert all(len(uids) == 1 for uids in world.places.values())
        if ended:
            assert world.status == ended
        elif world.status and world.status.finished:
            ended = world.status


def heal(world):
    world.room = 100
    world.edit(suspend=False)
    broken = {name for name, pod in world.pods.items() if pod.node_lost or pod.deletion_deadline}
    world.slow &= broken  # these never recover
    return world.run(3600)


@settings(max_examples=300)
@given(worlds(st.integers(0, 4)), histories(OPERATOR * 2 + DISRUPTIONS + FAILURES))
def test_ranks_are_unique_ends_are_final_and_the_job_always_gets_somewhere(world, events):
    play(world, events)

    status = heal(world)
    holding = [pod for pod in world.pods.values() if pod.state is not State.EXITED or pod.lingering]
    if status.finished:
        assert not holding
    else:
        assert (status.phase, status.nodes) == ("Running", world.job.spec.workers.nodes)
        assert {pod.name for pod in holding} <= set(world.members)


@settings(max_examples=200)
@given(worlds(st.just(0)), histories(OPERATOR + DISRUPTIONS))
def test_nothing_that_the_cluster_does_uses_up_the_backoff_limit(world, events):
    play(world, events)

    assert heal(world).reason == "Working"
    for name in world.members:
        world.report(name, Outcome.SUCCEEDED)
    assert world.run().phase == "Succeeded"
