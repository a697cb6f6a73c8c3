"""A job's life outside its attempts: success, suspension, its deadline, and its end."""

from stoker_api.protocol import Dismissal, Handover, Outcome
from stoker_operator import identity, membership
from stoker_operator.actions import DeleteJob, DeletePod, Order
from stoker_operator.draft import Draft, timestamp, unix_time
from stoker_operator.observation import Pod, State

_DISMISSAL_SECONDS = 60  # beyond the grace period


def refuse_lost_output(draft: Draft) -> bool:
    """The API server cannot refuse this itself: it depends on the operator's own template."""
    if (problem := draft.seen.lost_output) is None:
        return False
    template = identity.template_digest(draft.job)
    if draft.run.attempt and any(pod.template == template for pod in draft.wanted):
        # An earlier operator started these pods, and they hold the only copy of their work.
        draft.notes.append(problem.message)
        return False
    draft.end_attempt(Handover.SAVE)
    draft.finish("Failed", *problem)
    return True


def succeed(draft: Draft) -> bool:
    # A built-in job's rank 0 returns only when the output is complete.
    deciding = draft.run.members if identity.is_custom(draft.job) else draft.run.members[:1]
    if not deciding or any(draft.outcome_of(one) is not Outcome.SUCCEEDED for one in deciding):
        return False
    output = getattr(draft.spec, "output", None)
    message = f"The output is in {output.path}" if output else "The script has finished"
    draft.finish("Succeeded", "Completed", message)
    return True


def suspend(draft: Draft) -> bool:
    if not draft.spec.suspend:
        draft.set_condition("Suspended", False)
        return False
    draft.give_up(draft.run.pods)
    draft.status.start_time = None
    draft.run.not_before, draft.run.waiting_since = 0, None
    if membership.leaving(draft):
        draft.say("Running", "Suspending", "Saving, before the pods are given up")
    else:
        # A local run is suspended only by a signal, and then it exits.
        local = "Stopped. Run the same command again to go on"
        cure = local if draft.seen.is_local else "Set spec.suspend to false to go on"
        draft.say("Suspended", "Suspended", cure)
        draft.set_condition("Suspended", True)
    return True


def refuse_elastic_queue(draft: Draft) -> bool:
    """CEL cannot see labels, so the API server cannot refuse this itself."""
    if draft.run.attempt or not identity.kueue_queue(draft.job) or not draft.spec.workers.min_nodes:
        return False
    draft.finish(
        "Failed",
        "InvalidSpec",
        "workers.minNodes cannot be used with a Kueue queue, whose groups have a fixed size. "
        f"Remove minNodes, or the label {identity.KUEUE_QUEUE_LABEL}.",
    )
    return True


def start_clock(draft: Draft) -> None:
    """Time in Kueue's queue does not count towards the deadline, as with a batch Job."""
    admitted = any(pod.state is not State.QUEUED for pod in draft.wanted)
    if draft.status.start_time is None and (admitted or not identity.kueue_queue(draft.job)):
        draft.status.start_time = timestamp(draft.now)
        _is_overdue(draft)


def enforce_deadline(draft: Draft) -> bool:
    if not _is_overdue(draft):
        return False
    # The last message of a working job holds its notes, which would then be given twice.
    doing = _activity(draft) or draft.before.message
    draft.end_attempt(Handover.SAVE)
    draft.finish(
        "Failed",
        "DeadlineExceeded",
        f"The job ran for its activeDeadlineSeconds of {draft.spec.active_deadline_seconds}. "
        f"It was last: {doing}",
    )
    return True


def _activity(draft: Draft) -> str | None:
    report = draft.report_of(draft.run.members[0]) if draft.run.active else None
    return report.activity if report else None


def _is_overdue(draft: Draft) -> bool:
    seconds, start = draft.spec.active_deadline_seconds, draft.status.start_time
    # The start is recorded in whole seconds, and the job must not get less than it asked for.
    return bool(seconds and start and draft.has_passed(unix_time(start) + 1 + seconds))


def wind_down(draft: Draft) -> None:
    """Free every GPU, but keep the pods that ran, for their logs."""
    ended = unix_time(draft.status.completion_time or timestamp(0))
    for pod in draft.wanted:
        _dismiss(draft, pod, ended)
    ttl = draft.spec.ttl_seconds_after_finished
    is_needed = draft.seen.is_local or (draft.seen.is_awaited and draft.status.phase == "Succeeded")
    if ttl is not None and not is_needed and draft.has_passed(ended + ttl):
        draft.actions.append(DeleteJob())


def _dismiss(draft: Draft, pod: Pod, ended: float) -> None:
    patience = draft.spec.termination_grace_period_seconds + _DISMISSAL_SECONDS
    if pod.deletion_deadline is not None:
        membership.remove(draft, pod)
    elif pod.state is State.EXITED:
        membership.keep_for_logs(draft, pod)
    elif pod.state is not State.RUNNING:
        draft.actions.append(DeletePod(pod))
    elif not isinstance(pod.order, Dismissal):
        succeeded = draft.status.phase == "Succeeded"
        draft.actions.append(Order(pod, Dismissal(succeeded, Handover(draft.run.handover))))
    elif draft.has_passed(ended + patience):
        membership.remove(draft, pod)
    elif membership.is_time_to_repeat_order(draft, pod, ended):
        draft.actions.append(Order(pod, pod.order))
