"""Tells faults apart, finds the first cause among them, and charges it to the job or not."""

from dataclasses import dataclass, replace
from enum import IntEnum

from stoker_api.protocol import Assignment, Handover, Outcome, Report
from stoker_api.status import LastFault, Member
from stoker_operator.draft import Draft, sentences, timestamp
from stoker_operator.observation import Pod, State

STRIKES_TO_AVOID = 3
_MOST_NODES_REMEMBERED = 32
_PAUSE_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 300
_SPARE_PAUSE_SECONDS = 30
_UNANSWERED_SECONDS = 180
# Longer than it takes to notice that an agent has gone silent.
_PEER_WAIT_SECONDS = 45
_INTERRUPTION_WAIT_SECONDS = 2


class Blame(IntEnum):
    """In order of precedence: each kind of fault can bring about those below it."""

    INPUT = 1
    CLUSTER = 2
    JOB = 3
    STALL = 4
    SIGNAL = 5
    PEER = 6


@dataclass(frozen=True)
class Fault:
    blame: Blame
    reason: str
    message: str
    pod: str
    node: str
    time: float = 0
    strikes: int = 0  # against the node

    @property
    def counts(self) -> bool:
        return self.blame in (Blame.JOB, Blame.STALL, Blame.PEER)


_BLAMES = {
    Outcome.BAD_INPUT: Blame.INPUT,
    Outcome.RETRY: Blame.CLUSTER,
    Outcome.CRASHED: Blame.JOB,
    Outcome.STUCK: Blame.JOB,
    Outcome.STALLED: Blame.STALL,
    Outcome.BROKEN_PEER: Blame.PEER,
}


def handle(draft: Draft) -> bool:
    """Whether the job has failed."""
    if draft.run.active and (fault := _first_cause(draft)):
        draft.end_attempt(Handover.DUMP if fault.blame is Blame.STALL else Handover.KILL)
        _charge(draft, fault, at_least=0)
    if not draft.status.finished:
        _drop_lost_pods(draft)
    return draft.status.finished


def _first_cause(draft: Draft) -> Fault | None:
    members = draft.run.members
    faults = [fault for member in members if (fault := _member_fault(draft, member))]
    if not faults:
        return None
    first = min(faults, key=lambda fault: (fault.blame, fault.time))
    if first.blame < Blame.STALL:
        return first
    # These are what a fault elsewhere looks like from here. Let that one show itself.
    unheard = [member for member in members if draft.outcome_of(member) is None]
    if silent := next((member for member in unheard if draft.is_silent(member.uid)), None):
        return _node_lost(silent.pod, silent.node, "stopped answering")
    wait = {
        Blame.SIGNAL: _INTERRUPTION_WAIT_SECONDS,
        Blame.PEER: _PEER_WAIT_SECONDS if unheard else 0,
    }.get(first.blame, 0)
    uid = next(member.uid for member in members if member.pod == first.pod)
    return first if not wait or draft.has_passed(draft.seen.sightings[uid].since + wait) else None


def _member_fault(draft: Draft, member: Member) -> Fault | None:
    pod, report = draft.pod_of(member), draft.report_of(member)
    outcome = report.outcome if report else None
    if outcome is Outcome.SUCCEEDED:
        return None
    reported = _reported_fault(member, report) if report and outcome else None
    if reported and reported.blame is Blame.INPUT:
        return reported
    if pod is None:
        return _cluster_fault(member.pod, member.node, "PodDeleted", "was deleted")
    lost = _pod_fault(draft, pod)
    if lost and reported and reported.blame is lost.blame is Blame.JOB:
        return reported  # the agent knows more than the kubelet
    if report is None:
        return lost or _unanswered(draft, pod)
    return lost or reported or (_left_behind(draft, pod) if report.idle else None)


def _left_behind(draft: Draft, pod: Pod) -> Fault | None:
    """A script's pod may be idle for as long as the leader works, but not for long after that."""
    leader, limit = draft.run.members[0], draft.spec.stall_timeout_seconds
    if not limit or draft.outcome_of(leader) is not Outcome.SUCCEEDED:
        return None
    if not draft.has_passed(draft.seen.sightings[leader.uid].since + limit):
        return None
    message = (
        f"Pod {pod.name} on node {pod.node} showed no progress for {limit} s after rank 0 had "
        "finished"
    )
    return Fault(Blame.STALL, "Stalled", message, pod.name, pod.node)


def _reported_fault(member: Member, report: Report) -> Fault:
    failure = report.failure
    if failure is None or report.outcome not in _BLAMES:
        fault = _cluster_fault(member.pod, member.node, "Interrupted", "was told to stop")
        return replace(fault, blame=Blame.SIGNAL)
    blame = _BLAMES[report.outcome]
    place = f"Rank {failure.rank} on node {member.node} (pod {member.pod}): "
    message = failure.message if blame is Blame.INPUT else place + failure.message
    damning = failure.hardware or report.outcome is Outcome.STUCK
    strikes = STRIKES_TO_AVOID if damning else int(failure.reason == "Crashed")
    return Fault(blame, failure.reason, message, member.pod, member.node, failure.time, strikes)


def _pod_fault(draft: Draft, pod: Pod) -> Fault | None:
    if draft.is_cut_off(pod):
        return _node_lost(pod.name, pod.node, "is lost with its node")
    if pod.disruption and (pod.deletion_deadline is not None or pod.state is State.EXITED):
        rejected = pod.disruption == "Rejected"
        detail = f": {pod.problem.message}" if rejected and pod.problem else ""
        what = f"was {pod.disruption.lower()}{detail}"
        return _cluster_fault(pod.name, pod.node, pod.disruption, what, strikes=int(rejected))
    if pod.deletion_deadline is not None:
        return _cluster_fault(pod.name, pod.node, "PodDeleted", "was deleted")
    if pod.state is not State.EXITED:
        return None
    reason, detail = pod.problem or ("Crashed", "it exited")
    message = f"Pod {pod.name} on node {pod.node}: {detail}"
    strikes = int(reason == "Crashed")
    return Fault(Blame.JOB, reason, message, pod.name, pod.node, pod.exit_time, strikes)


def _unanswered(draft: Draft, pod: Pod) -> Fault | None:
    """A pod that does not take up its assignment keeps all the others waiting."""
    run, sightings = draft.run, draft.seen.sightings
    ordered = isinstance(pod.order, Assignment) and pod.order.attempt == run.attempt
    # If none answers, a network policy may be keeping us from healthy pods.
    reachable = any(one.uid in sightings and sightings[one.uid].answering for one in run.members)
    if not ordered or not reachable or pod.uid not in sightings:
        return None
    saving = draft.spec.termination_grace_period_seconds if run.handover == "save" else 0
    since = max(run.attempt_time, sightings[pod.uid].since)
    if not draft.has_passed(since + saving + _UNANSWERED_SECONDS):
        return None
    return _node_lost(pod.name, pod.node, "ignores its assignment")


def _node_lost(pod: str, node: str, what: str) -> Fault:
    return _cluster_fault(pod, node, "NodeLost", what, STRIKES_TO_AVOID)


def _cluster_fault(pod: str, node: str, reason: str, what: str, strikes: int = 0) -> Fault:
    message = f"Pod {pod}{f' on node {node}' if node else ''} {what}"
    return Fault(Blame.CLUSTER, reason, message, pod, node, strikes=strikes)


def _charge(draft: Draft, fault: Fault, at_least: float) -> None:
    run, status = draft.run, draft.status
    if fault.blame is Blame.INPUT:
        draft.finish("Failed", fault.reason, fault.message)
        return
    status.last_fault = LastFault(
        reason=fault.reason, message=fault.message, time=timestamp(draft.now)
    )
    run.failures += fault.counts
    if fault.counts and run.failures > draft.spec.backoff_limit:
        limit = f"The job has used its backoffLimit of {draft.spec.backoff_limit}"
        draft.finish("Failed", "BackoffLimitExceeded", sentences([fault.message, limit]))
        return
    status.restarts += 1
    pause = max(at_least, _back_off(run.failures) if fault.counts else 0)
    run.not_before = draft.now + pause if pause else 0
    if pause:
        message = sentences([fault.message, f"Trying again after {pause:.0f} s"])
        draft.say("Running" if run.attempt else "Pending", "BackOff", message)
    if _strike(draft, fault) or fault.reason == "NodeLost":
        draft.give_up([fault.pod])


def _back_off(failures: int) -> float:
    """The first crash restarts at once."""
    return 0 if failures < 2 else min(2 ** min(failures - 1, 16), _LONGEST_PAUSE_SECONDS)


def _strike(draft: Draft, fault: Fault) -> bool:
    """Whether this fault is the one that makes the job avoid its node."""
    if not fault.strikes or not fault.node or draft.seen.is_local:
        return False
    strikes = draft.run.strikes
    before = strikes.pop(fault.node, 0)
    while len(strikes) >= _MOST_NODES_REMEMBERED:
        del strikes[min(strikes, key=strikes.__getitem__)]
    strikes[fault.node] = before + fault.strikes
    return before < STRIKES_TO_AVOID <= strikes[fault.node]


def _drop_lost_pods(draft: Draft) -> None:
    run = draft.run
    members = {member.pod: member for member in run.members}
    for name in list(run.pods):
        pod, member = draft.pods.get(name), members.get(name)
        if member and run.active:
            continue
        if member:  # its attempt's end has been charged already
            if pod is None or pod.uid != member.uid or pod.node_lost or _pod_fault(draft, pod):
                draft.give_up([name])
        elif pod is None:
            if name in draft.seen.vanished:
                _lose_unused(draft, _cluster_fault(name, "", "PodDeleted", "was deleted"))
        elif fault := _pod_fault(draft, pod):
            _lose_unused(draft, fault)
        if draft.status.finished:
            return


def _lose_unused(draft: Draft, fault: Fault) -> None:
    """Always pause, or pods that never start would be replaced in a tight loop."""
    draft.give_up([fault.pod])
    if draft.run.active:
        _strike(draft, fault)
        draft.run.not_before = draft.now + _SPARE_PAUSE_SECONDS
    elif draft.now >= draft.run.not_before:  # pods that fail together are one failure
        _charge(draft, fault, at_least=_PAUSE_SECONDS)
