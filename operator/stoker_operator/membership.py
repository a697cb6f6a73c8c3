"""Which pods the job has, and which of them form the attempt."""

from stoker_api.jobs import EncodeJob
from stoker_api.protocol import Assignment, Handover, Outcome
from stoker_api.status import Member
from stoker_operator import identity
from stoker_operator.actions import CreatePods, DeletePod, HaltPod, Order
from stoker_operator.draft import Draft
from stoker_operator.observation import Pod, Problem, State

RENDEZVOUS_PORTS = 16  # a pod that outlived its attempt finds nobody on the port that it knows
_OVERDUE_SECONDS = 15  # beyond a pod's grace period
_FAILED_PODS_KEPT = 3
_SIDECAR_SECONDS = 10  # for a log shipper to finish
_STARTING_WAIT_SECONDS = 30
_BLOCKED_WAIT_SECONDS = 5
_HOLD_SECONDS = 45
_YIELD_SECONDS = 15
_REMINDER_SECONDS = 2


def keep_pods(draft: Draft) -> None:
    """Want `nodes` pods of the present spec, and create those that are missing."""
    run, template = draft.run, identity.template_digest(draft.job)
    draft.give_up([pod.name for pod in draft.wanted if pod.template != template])
    _shrink(draft)
    _yield_partial_gang(draft)
    if not draft.has_passed(run.not_before):
        return
    if len(run.pods) < draft.spec.workers.nodes and _group_has_room(draft):
        prefix = identity.prefix(draft.job)
        if not run.pods and identity.kueue_queue(draft.job):
            run.group = f"{prefix}-{run.serial + 1}"
        while len(run.pods) < draft.spec.workers.nodes:
            run.serial += 1
            run.pods.append(f"{prefix}-{run.serial}")
    taken = {*draft.pods, *(member.pod for member in run.members)}
    if missing := tuple(name for name in run.pods if name not in taken):
        draft.actions.append(CreatePods(missing))


def keep_attempt(draft: Draft) -> None:
    """Start an attempt when one is due, and tell each member its place."""
    run, content = draft.run, identity.content_digest(draft.job)
    if run.content != content:
        draft.end_attempt(Handover.SAVE)
    ready = [pod for pod in draft.wanted if _is_ready(pod)]
    if _is_time_to_start(draft, ready):
        draft.end_attempt(Handover.SAVE)
        _start(draft, ready, content)
    port = draft.spec.workers.ports.rendezvous + (run.attempt - 1) % RENDEZVOUS_PORTS
    for rank, member in enumerate(run.members if run.active else []):
        pod = draft.pod_of(member)
        if pod is None or not (_awaits(pod, run.attempt) or _needs_reminder(draft, pod)):
            continue
        handover = Handover(run.handover)
        place = Assignment(run.attempt, rank, len(run.members), run.leader_ip, port, handover)
        draft.actions.append(Order(pod, place))


def remove_unwanted(draft: Draft) -> None:
    unwanted = sorted(draft.unwanted, key=lambda pod: pod.serial)
    failed = [pod for pod in unwanted if _has_failed(pod) and pod.deletion_deadline is None]
    kept = {pod.name for pod in failed[-_FAILED_PODS_KEPT:]}
    for pod in unwanted:
        (keep_for_logs if pod.name in kept else remove)(draft, pod)


def keep_for_logs(draft: Draft, pod: Pod) -> None:
    if pod.lingering and not pod.halted and draft.has_passed(pod.exit_time + _SIDECAR_SECONDS):
        draft.actions.append(HaltPod(pod))


def remove(draft: Draft, pod: Pod) -> None:
    if _is_overdue(draft, pod):
        if not pod.force_deleted:
            draft.actions.append(DeletePod(pod, force=True))
    elif pod.deletion_deadline is None:
        draft.actions.append(DeletePod(pod))


def leaving(draft: Draft) -> list[Pod]:
    """Pods that were given up, and may still be saving."""
    running = (pod for pod in draft.unwanted if pod.state is State.RUNNING and pod.order)
    return [pod for pod in running if not _is_overdue(draft, pod)]


def blockage(draft: Draft) -> Problem | None:
    """Why a wanted pod will not come by itself."""
    if draft.seen.refusal and len(draft.wanted) < len(draft.run.pods):
        return draft.seen.refusal
    for pod in draft.wanted:
        if pod.problem and pod.state is not State.EXITED:
            return Problem(pod.problem.reason, f"Pod {pod.name}: {pod.problem.message}")
    return None


def is_time_to_repeat_order(draft: Draft, pod: Pod, first_due: float) -> bool:
    """A kubelet can miss a change of annotations, and then looks again only after a minute."""
    if pod.order_time is None:
        return False
    # Ever more rarely, since the agent may just be saving the last attempt.
    waited = max(0, pod.order_time - first_due)
    return draft.has_passed(pod.order_time + _REMINDER_SECONDS + waited / 2)


def _fewest_nodes(draft: Draft) -> int:
    workers = draft.spec.workers
    return workers.nodes if identity.kueue_queue(draft.job) else workers.min_nodes or workers.nodes


def _is_ready(pod: Pod) -> bool:
    return pod.state is State.RUNNING and bool(pod.ip) and not pod.node_lost


def _awaits(pod: Pod, attempt: int) -> bool:
    return pod.order is None or (isinstance(pod.order, Assignment) and pod.order.attempt < attempt)


def _needs_reminder(draft: Draft, pod: Pod) -> bool:
    run, sighting = draft.run, draft.seen.sightings.get(pod.uid)
    if sighting is None or not sighting.answering:
        return False
    is_current = isinstance(pod.order, Assignment) and pod.order.attempt == run.attempt
    if not is_current or sighting.report is None or sighting.report.attempt >= run.attempt:
        return False
    return is_time_to_repeat_order(draft, pod, run.attempt_time)


def _has_failed(pod: Pod) -> bool:
    return pod.state is State.EXITED and pod.problem is not None


def _is_overdue(draft: Draft, pod: Pod) -> bool:
    if draft.is_cut_off(pod) or pod.force_deleted:
        return True
    deadline = pod.deletion_deadline
    return deadline is not None and draft.has_passed(deadline + _OVERDUE_SECONDS)


def _shrink(draft: Draft) -> None:
    """Keep the working pods before the idle ones, and the lowest ranks, so rank 0 stays."""
    ranks = {member.pod: rank for rank, member in enumerate(draft.run.members)}
    ready = {pod.name for pod in draft.wanted if _is_ready(pod)}
    by_use = sorted(draft.run.pods, key=lambda n: (ranks.get(n, len(ranks)), n not in ready))
    draft.give_up(by_use[draft.spec.workers.nodes :])


def _group_has_room(draft: Draft) -> bool:
    """Kueue deletes a replacement as excess while the old pod still holds its place."""
    if not identity.kueue_queue(draft.job):
        return True
    holding = [
        pod for pod in draft.unwanted if pod.node and (pod.lingering or not _has_failed(pod))
    ]
    if any(pod.state is State.EXITED and pod.problem is None for pod in holding):
        draft.give_up(draft.run.pods)  # a pod that succeeded keeps its place for good
        return False
    return all(pod.force_deleted for pod in holding)


def _holds_partial_gang(draft: Draft) -> bool:
    if draft.run.active or identity.kueue_queue(draft.job) or identity.volcano_queue(draft.job):
        return False
    placed = sum(bool(pod.node) for pod in draft.wanted)
    problem = blockage(draft)
    lacks_room = problem is not None and problem.reason in ("Unschedulable", "QuotaExceeded")
    return 0 < placed < _fewest_nodes(draft) and lacks_room and not leaving(draft)


def _yield_partial_gang(draft: Draft) -> None:
    """Two jobs that each got half their nodes would otherwise wait for each other for ever."""
    run = draft.run
    if not _holds_partial_gang(draft):
        return
    run.waiting_since = run.waiting_since or draft.now
    # Each job waits a different time, so that one yields and the other takes its nodes.
    share = int(identity.digest([draft.job.metadata.uid, run.serial]), 16) % 1000 / 1000
    if draft.has_passed(run.waiting_since + _HOLD_SECONDS * (1 + share)):
        problem = blockage(draft)
        assert problem is not None
        message = f"Gave up an incomplete set of nodes, and will ask again. {problem.message}"
        draft.say("Pending", problem.reason, message)
        draft.give_up(run.pods)
        run.not_before, run.waiting_since = draft.now + _YIELD_SECONDS, None


def _is_time_to_start(draft: Draft, ready: list[Pod]) -> bool:
    run = draft.run
    enough = len(ready) >= max(_fewest_nodes(draft), len(run.members) + 1 if run.active else 1)
    if not enough or leaving(draft) or not (run.active or draft.has_passed(run.not_before)):
        if not _holds_partial_gang(draft):
            run.waiting_since = None
        return False
    if len(ready) == draft.spec.workers.nodes:
        return True
    # Each start costs a reload, so wait a little for pods that are on their way.
    run.waiting_since = run.waiting_since or draft.now
    coming = any(not _is_ready(pod) and not pod.problem for pod in draft.wanted)
    wait = _STARTING_WAIT_SECONDS if coming else _BLOCKED_WAIT_SECONDS
    return draft.has_passed(run.waiting_since + wait)


def _start(draft: Draft, ready: list[Pod], content: str) -> None:
    run = draft.run
    # If a pod saved on its way out, rank 0 may still be committing. Encoders save alone.
    saved = any(draft.outcome_of(member) is Outcome.SAVED for member in run.members)
    if run.handover == "kill" and (saved or isinstance(draft.job, EncodeJob)):
        run.handover = "save"
    ranks = {member.uid: rank for rank, member in enumerate(run.members)}
    ready = sorted(ready, key=lambda pod: (ranks.get(pod.uid, len(ranks)), pod.serial))
    run.members = [Member(pod=pod.name, uid=pod.uid, node=pod.node) for pod in ready]
    run.attempt += 1
    run.active, run.attempt_time, run.waiting_since = True, draft.now, None
    run.leader_ip, run.content = ready[0].ip, content
