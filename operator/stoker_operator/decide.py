"""The one pure function from what is seen to what is done, for both kinds and both runtimes."""

from stoker_operator import datasets, failures, lifecycle, membership, status
from stoker_operator.actions import Decision
from stoker_operator.draft import Draft
from stoker_operator.observation import Observation


def decide(seen: Observation, now: float) -> Decision:
    draft = Draft(seen, now)
    if not draft.status.finished:
        _advance(draft)
        status.summarise(draft)
    if draft.status.finished:
        lifecycle.wind_down(draft)
    membership.remove_unwanted(draft)
    return draft.decision()


def _advance(draft: Draft) -> None:
    status.take_report(draft)
    datasets.record(draft)
    # Each of these says whether it has settled the matter for now.
    for step in (
        lifecycle.refuse_lost_output,
        lifecycle.succeed,
        lifecycle.suspend,
        lifecycle.refuse_elastic_queue,
        failures.handle,
        lifecycle.enforce_deadline,
        datasets.wait,
    ):
        if step(draft):
            return
    membership.keep_pods(draft)
    membership.keep_attempt(draft)
    lifecycle.start_clock(draft)
    status.describe(draft)
