import pytest

from stoker_api.protocol import Handover, Outcome
from stoker_operator.observation import State
from support.control_world import World, make_job


def running(task="seq2seq", nodes=2, **spec):
    world = World(make_job(task, workers={"nodes": nodes}, **spec))
    assert world.run().reason == "Working"
    return world


def handover(world):
    return world.pods[world.members[0]].order.handover


def test_a_crash_restarts_at_once_in_the_same_pods_on_a_new_port():
    world = running()
    members, port = world.members, world.pods[world.members[0]].order.leader_port

    world.report(members[1], Outcome.CRASHED)
    status = world.run()

    assert (status.run.attempt, status.restarts, world.members) == (2, 1, members)
    assert world.pods[members[0]].order.leader_port != port
    assert handover(world) is Handover.KILL


def test_crashes_back_off_and_use_up_the_limit():
    world, pauses = running(nodes=1, backoffLimit=4), []
    for _ in range(4):
        world.report(world.members[0], Outcome.CRASHED)
        pauses.append(max(0, world.run().run.not_before - world.now))
        world.run(60)
    world.report(world.members[0], Outcome.CRASHED)

    status = world.run()
    assert pauses == [0, 2, 4, 8]
    assert (status.phase, status.reason, status.restarts) == ("Failed", "BackoffLimitExceeded", 4)
    assert world.pods[world.members[0]].state is State.EXITED  # kept, for its log


@pytest.mark.parametrize(
    ("task", "figure", "phase"),
    [
        ("seq2seq", "checkpoint_step", "Running"),
        ("seq2seq", "done", "Failed"),
        ("encode", "done", "Running"),
        ("custom", "done", "Running"),
    ],
)
def test_only_lasting_progress_resets_the_count(task, figure, phase):
    world = running(task, backoffLimit=1)
    for step in (10, 20):
        world.show(**{figure: step})
        world.report(world.members[0], Outcome.CRASHED)
        world.run(10)
    assert world.status.phase == phase


def test_reaching_the_same_step_again_is_no_progress():
    world = running("custom", backoffLimit=1)
    for _ in range(2):
        world.show(done=50)
        world.report(world.members[0], Outcome.CRASHED)
        world.run(10)
    assert world.status.phase == "Failed"


def test_the_first_cause_is_awaited_and_named_over_broken_connections():
    world = running(nodes=3)
    first, second, _ = world.members
    world.report(first, Outcome.BROKEN_PEER, "Connection closed by peer")
    assert world.run(5).restarts == 0

    world.kill_container(second, "OOMKilled")
    status = world.run()

    assert (status.last_fault.reason, status.restarts) == ("OOMKilled", 1)
    assert second in status.last_fault.message
    assert second in world.pods  # kept, for its log
    assert second not in world.members


def test_a_broken_connection_to_a_silent_node_is_that_nodes_fault():
    world = running(backoffLimit=0)
    survivor, lost = world.members
    world.report(survivor, Outcome.BROKEN_PEER)
    world.run(30)
    world.silence(lost)

    assert world.run(10).last_fault.reason == "NodeLost"
    assert world.run(400).reason == "Working"
    assert lost not in world.pods


def test_an_eviction_waits_for_the_save_and_replaces_only_that_pod():
    world = running(backoffLimit=0)
    leader, follower = world.members
    world.slow.add(leader)
    world.evict(leader)
    world.run(100)
    assert (world.status.run.attempt, len(world.pods)) == (1, 3)  # the replacement is warming up

    world.slow.clear()
    status = world.run()

    assert (status.run.attempt, world.members[0], handover(world)) == (2, follower, Handover.SAVE)


def test_a_pod_stuck_terminating_is_waited_for_a_bounded_time():
    world = running()
    stuck = world.members[1]
    world.slow.add(stuck)
    world.evict(stuck)

    assert world.run(314).run.attempt == 1
    assert world.run(2).run.attempt == 2
    assert stuck not in world.pods


def test_a_node_is_lost_only_if_both_kubelet_and_agent_are_silent():
    world = running()
    world.change(world.members[0], node_lost=True)
    world.silence(world.members[1])
    assert world.run(1000).restarts == 0

    world.silence(world.members[0])
    assert world.run(5).last_fault.reason == "NodeLost"


def test_a_pod_placed_on_a_dead_node_is_given_up_and_the_node_avoided():
    world = World(make_job(backoffLimit=0))
    (name,) = world.settle().run.pods
    world.change(name, state=State.STARTING, node="dead", unclaimed_since=world.now)
    world.slow.add(name)

    status = world.run(40)
    assert (status.reason, status.run.strikes, name in world.pods) == (
        "Working",
        {"dead": 3},
        False,
    )


def test_a_pod_that_ignores_its_assignment_is_replaced():
    world = running()
    crashed, deaf = world.members
    world.slow.add(deaf)
    world.report(crashed, Outcome.CRASHED)

    assert world.run(600).reason == "Working"
    assert deaf not in world.members


@pytest.mark.parametrize(("hardware", "crashes"), [(False, 3), (True, 1)])
def test_a_node_that_keeps_failing_is_left(hardware, crashes):
    world = running()
    suspect = world.status.run.members[1]
    for _ in range(crashes):
        assert suspect.pod in world.members
        world.report(suspect.pod, Outcome.CRASHED, hardware=hardware)
        world.run(60)

    assert suspect.pod not in world.members
    assert world.status.run.strikes == {suspect.node: 3}


def test_a_stall_has_every_rank_log_its_stacks():
    world = running()
    world.report(world.members[1], Outcome.STALLED, reason="Stalled")
    assert world.run().last_fault.reason == "Stalled"
    assert handover(world) is Handover.DUMP


def test_a_restart_that_a_worker_asks_for_is_free():
    world = running(backoffLimit=0)
    world.report(world.members[0], Outcome.BROKEN_PEER)
    world.report(world.members[1], Outcome.RETRY, reason="OutOfMemory")
    status = world.run()
    assert (status.run.attempt, status.last_fault.reason) == (2, "OutOfMemory")


def test_pods_that_never_start_fail_together_and_are_not_replaced_in_a_tight_loop():
    world = World(make_job(workers={"nodes": 4}, backoffLimit=2))
    times = []
    while not world.settle().finished:
        for name in world.status.run.pods:
            world.kill_container(name)
        times += [world.now] * bool(world.status.run.pods)
        world.settle()
        world.now += 1

    assert [time - times[0] for time in times] == [0, 5, 10]
    assert sum(pod.deletion_deadline is None for pod in world.pods.values()) <= 3 + 4
