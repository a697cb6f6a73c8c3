"""What was left out, altered or not done is in the job's message."""

import json

import pytest

from stoker_agent import termination
from stoker_api import protocol
from stoker_api.protocol import NOTES_CUT, Failure, Figures, Outcome, Report
from stoker_operator.kube.pod_status import last_words
from stoker_operator.observation import Sighting
from stoker_operator.scrape import parse_report
from support.control_world import World, make_job

NOTES = ("3 clips were too short", "2 photos were enlarged.")
SAID = "3 clips were too short. 2 photos were enlarged."


def noting(*notes, **spec):
    world = World(make_job(workers={"nodes": 2}, **spec))
    world.run()
    world.note(*notes)
    return world


@pytest.fixture
def through_the_kubelet(tmp_path, monkeypatch):
    def pass_on(report, room=4096):
        monkeypatch.setenv(protocol.TERMINATION_LOG_ENV, str(tmp_path / "log"))
        monkeypatch.setenv(protocol.TERMINATION_BYTES_ENV, str(room))
        termination.leave(report)
        message = (tmp_path / "log").read_bytes()[:room].decode(errors="replace")
        container = {"name": "worker", "state": {"terminated": {"message": message}}}
        return last_words({"status": {"containerStatuses": [container]}})

    return pass_on


def test_notes_follow_the_activity_and_then_the_output():
    world = noting(*NOTES)
    assert world.run().message == f"Training (2 nodes). {SAID}"

    world.report(world.members[0], Outcome.SUCCEEDED)
    assert world.run().message == f"The output is in out. {SAID}"


@pytest.mark.parametrize("outcome", [Outcome.BAD_INPUT, Outcome.CRASHED])
def test_notes_follow_the_cause_of_another_pods_failure(outcome):
    world = noting(*NOTES, backoffLimit=0)
    world.report(world.members[1], outcome, "It broke")

    message = world.run().message
    assert world.status.phase == "Failed"
    assert message.index("It broke") < message.index(SAID)


def test_a_job_past_its_deadline_gives_its_notes_once():
    status = noting(*NOTES, activeDeadlineSeconds=5).run(10)
    assert (status.reason, status.message.count(SAID)) == ("DeadlineExceeded", 1)


def test_notes_end_with_their_attempt():
    world = noting(*NOTES)
    world.report(world.members[1], Outcome.CRASHED)
    assert "clips" not in world.settle().message
    assert "clips" not in world.run().message


def test_too_many_notes_are_cut_between_notes_and_the_message_says_so():
    world = noting(*(f"Note {number} {'x' * 300} ends" for number in range(50)))
    world.report(world.members[0], Outcome.SUCCEEDED)

    message = world.run().message
    assert 3500 < len(message) <= 4000
    assert message.endswith(f" ends. {NOTES_CUT}")


def test_an_operator_that_reads_only_the_termination_message_has_every_note(through_the_kubelet):
    notes = tuple(f"Note {number}: {'café ' * 35}ends." for number in range(8))
    world = noting()
    leader = world.status.run.members[0]
    figures = Figures(done=9, total=9, scores={f"score-{n}": 1 / 3 for n in range(16)})
    report = Report(leader.pod, 1, "Saving", Outcome.SUCCEEDED, None, figures, notes)

    world.sightings[leader.uid] = Sighting(through_the_kubelet(report), world.now)

    assert world.run().message == " ".join(["The output is in out.", *notes])


@pytest.mark.parametrize("room", [4096, 2048, 1024])
@pytest.mark.parametrize("letter", ["a", "猫", "🐈", '"', "\x01"])
def test_the_outcome_survives_the_kubelets_limit_whatever_the_text(
    through_the_kubelet, letter, room
):
    notes = tuple(f"{number}{letter * 370}" for number in range(8))
    figures = Figures(done=9, scores={f"{n}{letter * 38}": 1 / 3 for n in range(16)})
    failure = Failure("Crashed", "ValueError: " + letter * 1000, 0, 1.0)
    report = Report("pod", 1, letter * 200, Outcome.CRASHED, failure, figures, notes)

    read = through_the_kubelet(report, room)

    assert (read.outcome, read.figures.done) == (Outcome.CRASHED, 9)
    assert read.failure.message.startswith("ValueError: ")
    assert read.notes == (*notes[: len(read.notes) - 1], NOTES_CUT)


def test_reports_of_older_and_newer_agents_are_read():
    older = {"pod": "pod", "attempt": 1, "activity": "", "outcome": "succeeded"}
    expected = Report("pod", 1, outcome=Outcome.SUCCEEDED)
    assert parse_report(json.dumps(older)) == expected
    assert parse_report(json.dumps(older | {"from_a_newer_agent": []})) == expected


def test_a_loss_that_is_not_finite_replaces_the_last_one_until_it_is_finite_again():
    world = noting()
    world.show(loss=0.5, scores={"loss": 0.7, "chrf": 40})
    world.run()

    world.show(loss=float("nan"), scores={"loss": float("inf")})
    assert world.run().metrics == {"chrf": 40}
    assert "not finite: loss is nan, evalLoss is inf." in world.status.message

    world.show(loss=0.4)
    assert (world.run().metrics["loss"], world.status.message) == (0.4, "Training (2 nodes)")
