import pytest

from stoker_api.protocol import Handover, Outcome
from stoker_operator.identity import KUEUE_QUEUE_LABEL
from stoker_operator.observation import State
from support.control_world import World, make_job


def test_an_elastic_job_starts_with_what_it_gets_and_grows_by_saving_first():
    world = World(make_job(workers={"nodes": 4, "minNodes": 2}), room=1)
    assert world.run(30).reason == "Unschedulable"

    world.room = 2
    status = world.run(10)
    assert (status.reason, status.nodes) == ("Undersized", 2)
    small = world.members

    world.room = 4
    status = world.run()
    assert (status.reason, status.restarts, world.members[:2]) == ("Working", 0, small)
    assert world.pods[small[0]].order.handover is Handover.SAVE


@pytest.mark.parametrize("task", ["encode", "seq2seq"])
def test_editing_nodes_keeps_the_job_working_until_the_new_pods_are_there(task):
    world = World(make_job(task, workers={"nodes": 2}), room=2)
    world.run()
    first = world.members

    world.edit(workers={"nodes": 3})
    assert (world.run(1000).run.attempt, world.status.nodes) == (1, 2)
    world.room = 3
    assert world.run().nodes == 3
    world.edit(workers={"nodes": 1})
    assert (world.run().restarts, world.members, list(world.pods)) == (0, first[:1], first[:1])


def test_a_new_image_replaces_the_pods_and_more_steps_only_the_processes():
    world = World(make_job())
    world.run()
    first = world.members

    world.edit(backoff_limit=9)
    assert world.run().run.attempt == 1
    world.edit(training=world.job.spec.training.model_copy(update={"steps": 77}))
    assert (world.run().run.attempt, world.members) == (2, first)
    world.edit(workers={"image": "other"})
    assert (world.run().run.attempt, world.status.restarts) == (3, 0)
    assert first[0] not in world.pods


def ended_beside_a_deaf_pod(outcome):
    world = World(make_job(workers={"nodes": 2}))
    world.run()
    quick, deaf = world.members
    world.slow.add(deaf)
    world.report(quick, outcome)
    return world, quick, deaf


def test_an_assignment_is_sent_again_until_the_agent_takes_it_up():
    world, quick, deaf = ended_beside_a_deaf_pod(Outcome.CRASHED)
    started = world.now

    def last_sent():
        return [world.pods[name].order_time - started for name in (quick, deaf)]

    assert (world.run(3).run.attempt, last_sent()) == (2, [0, 2])
    world.slow.clear()
    world.run(100)
    assert last_sent() == [0, 2]


def test_a_dismissal_is_sent_again_ever_more_rarely_until_the_pod_exits():
    world, quick, deaf = ended_beside_a_deaf_pod(Outcome.SUCCEEDED)
    ended, sent = world.now, {quick: set(), deaf: set()}

    for _ in range(20):
        world.run(1)
        for name, times in sent.items():
            times.add(world.pods[name].order_time - ended)

    assert sent == {quick: {0}, deaf: {0, 2, 5, 9.5, 16.25}}


def test_two_jobs_with_half_their_nodes_each_do_not_hold_them_for_ever():
    worlds = [World(make_job(name=name, workers={"nodes": 4}), room=2) for name in "ab"]
    for world in worlds:
        world.run()
    for _ in range(120):
        for world, other in (worlds, worlds[::-1]):
            world.room = 4 - sum(bool(pod.node) for pod in other.pods.values())
            world.run(1)

    assert sorted(world.status.nodes for world in worlds) == [0, 4]


def test_suspending_frees_the_pods_before_it_says_so_and_resets_the_deadline():
    world = World(make_job(activeDeadlineSeconds=100))
    world.run(90)
    world.slow.update(world.members)
    world.edit(suspend=True)
    assert (world.run(50).phase, world.status.reason) == ("Running", "Suspending")
    world.slow.clear()
    assert (world.run(1000).phase, world.pods) == ("Suspended", {})

    world.edit(suspend=False)
    assert (world.run(100).phase, world.status.restarts) == ("Running", 0)
    assert [(one.type, one.status) for one in world.status.conditions] == [("Suspended", "False")]
    assert world.run(2).reason == "DeadlineExceeded"
    assert world.pods[world.members[0]].order.handover is Handover.SAVE


def test_a_script_succeeds_when_every_node_has_and_goes_after_its_ttl():
    world = World(make_job("custom", workers={"nodes": 2}, ttlSecondsAfterFinished=60))
    world.run()
    first, second = world.members
    world.report(first, Outcome.SUCCEEDED)
    world.change(first, state=State.EXITED)  # tired of waiting
    assert world.run(500).phase == "Running"

    world.report(second, Outcome.SUCCEEDED)
    assert (world.run(59).phase, world.deleted) == ("Succeeded", False)
    world.run(2)
    assert world.deleted


def test_a_kueue_replacement_waits_until_the_old_pod_has_given_up_its_place():
    world = World(make_job(labels={KUEUE_QUEUE_LABEL: "q"}, workers={"nodes": 2}))
    group = world.run().run.group
    world.slow.add(world.members[1])
    world.evict(world.members[1])
    world.run(100)
    assert len(world.pods) == 2

    world.slow.clear()
    assert (world.run().nodes, world.status.run.group) == (2, group)
    world.edit(suspend=True)
    world.run()
    world.edit(suspend=False)
    assert world.run().run.group != group
