"""Puts the workers' figures, and what the job is doing or waiting for, into its status."""

import math

from stoker_api.protocol import Figures
from stoker_api.status import Best, EncodeJobStatus, Progress, Samples, TrainJobStatus
from stoker_operator import identity, membership
from stoker_operator.draft import Draft, sentences
from stoker_operator.failures import STRIKES_TO_AVOID
from stoker_operator.observation import Problem, State


def take_report(draft: Draft) -> None:
    """Take what the leader says about the whole job."""
    if not draft.run.members or not (report := draft.report_of(draft.run.members[0])):
        return
    draft.notes += report.notes
    figures = report.figures or draft.seen.sightings[draft.run.members[0].uid].figures
    if figures is None:
        return
    status = draft.status
    if (done := _whole(figures.done)) is not None:
        status.progress = _progress(done, figures)
    if isinstance(status, EncodeJobStatus) and figures.samples:
        counts = {name: _whole(figures.samples.get(name)) or 0 for name in Samples.model_fields}
        status.samples = Samples(**counts)
    if isinstance(status, TrainJobStatus):
        draft.notes += _take_scores(status, figures)
    _note_lasting_progress(draft, figures)


def summarise(draft: Draft) -> None:
    status = draft.status
    status.observed_generation = (draft.job.metadata.model_extra or {}).get("generation")
    status.nodes = len(draft.run.members) if draft.run.active else 0
    goes_on = draft.run.active and draft.run.attempt == draft.before.run.attempt
    if status.progress and not goes_on:
        status.progress.rate = status.progress.eta = None


def describe(draft: Draft) -> None:
    if draft.run.active:
        _describe_attempt(draft)
    elif draft.now >= draft.run.not_before:  # a pause has said why it began
        _describe_wait(draft)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours}h"
    return f"{hours}h{minutes}m" if hours else f"{minutes}m{seconds}s" if minutes else f"{seconds}s"


def _whole(value: float | None) -> int | None:
    return int(value) if value is not None and 0 <= value < 2**53 else None


def _progress(done: int, figures: Figures) -> Progress:
    total, rate, eta = _whole(figures.total), figures.rate, _whole(figures.eta_seconds)
    return Progress(
        done=done,
        total=total,
        percent=min(100, 100 * done // total) if total else None,
        rate=(f"{rate:.0f}/s" if rate >= 100 else f"{rate:.3g}/s") if rate else None,
        eta=None if eta is None else duration(eta),
    )


def _take_scores(status: TrainJobStatus, figures: Figures) -> list[str]:
    """Returns a note on those that are not finite, since JSON has no number for them."""
    values = {("evalLoss" if name == "loss" else name): v for name, v in figures.scores.items()}
    training = {
        "loss": figures.loss,
        "gradNorm": figures.grad_norm,
        "learningRate": figures.learning_rate,
    }
    latest = {name: value for name, value in (training | values).items() if value is not None}
    finite = [(name, value) for name, value in latest.items() if math.isfinite(value)]
    # A new attempt has no scores until it evaluates, so the old ones stay. Their number is bounded.
    status.metrics = dict([*finite, *_older(status, latest)][:24]) or None
    step, score = _whole(figures.best_step), figures.best_score
    if step is not None and score is not None and math.isfinite(score):
        status.best = Best(step=step, value=score)
    broken = [f"{name} is {value}" for name, value in latest.items() if not math.isfinite(value)]
    return [f"The latest figures are not finite: {', '.join(broken)}."] if broken else []


def _older(status: TrainJobStatus, latest: dict[str, float]) -> list[tuple[str, float]]:
    return [(name, value) for name, value in (status.metrics or {}).items() if name not in latest]


def _note_lasting_progress(draft: Draft, figures: Figures) -> None:
    """Steps that no checkpoint holds are not progress: a job could repeat them for ever."""
    checkpoints = isinstance(draft.status, TrainJobStatus) and not identity.is_custom(draft.job)
    saved = _whole(figures.checkpoint_step if checkpoints else figures.done) or 0
    run = draft.run
    if saved > run.saved:
        run.saved = saved
        if run.active:
            run.failures = 0
            run.strikes = {node: n for node, n in run.strikes.items() if n >= STRIKES_TO_AVOID}


def _describe_attempt(draft: Draft) -> None:
    run, wanted = draft.run, draft.spec.workers.nodes
    leader, count = run.members[0], len(run.members)
    sighting, report = draft.seen.sightings.get(leader.uid), draft.report_of(leader)
    if sighting is None and draft.before.run.active and draft.before.run.attempt == run.attempt:
        return  # a new operator, which has yet to hear from the pods
    if draft.is_silent(leader.uid):
        port = draft.spec.workers.ports.metrics
        message = f"The operator cannot reach pod {leader.pod} on port {port}"
        message += ". Check its node and network policies."
        if draft.seen.is_local:
            message = f"The agent of node {leader.node} does not answer"
        draft.say("Running", "AgentUnreachable", message)
        return
    nodes = f"{count} of {wanted} nodes" if count < wanted else f"{count} node{'s' * (count > 1)}"
    activity = f"{report.activity if report else 'Starting'} ({nodes})"
    if report is None:
        draft.notes.clear()  # they are those of the attempt before
    parts = []
    if blockage := membership.blockage(draft):
        parts.append(blockage.message)
    parts += [obstacle.message for obstacle in draft.seen.obstacles]
    if fault := draft.status.last_fault:
        parts.append(f"Last restart: {fault.message}")
    reason = "Undersized" if count < wanted else "Working"
    draft.say_with_notes("Running", reason, activity, sentences(parts))


def _describe_wait(draft: Draft) -> None:
    fault, blockage = draft.status.last_fault, membership.blockage(draft)
    problems = [*draft.seen.obstacles, *([blockage] if blockage else [])]
    ready = sum(pod.state is State.RUNNING for pod in draft.wanted)
    cause = [f"Last restart: {fault.message}"] if fault else []
    if leaving := membership.leaving(draft):
        waiting = f"Waiting for pod {leaving[0].name} to save and stop"
        draft.say("Running", "Restarting", sentences([waiting, *cause]))
    elif problems:
        messages = [problem.message for problem in problems]
        draft.say("Pending", problems[0].reason, sentences([*messages, *cause]))
    elif any(pod.state is State.QUEUED for pod in draft.wanted):
        draft.say("Pending", *_queued(draft))
    else:
        starting = f"{ready} of {draft.spec.workers.nodes} pods are running"
        if draft.run.attempt and draft.before.phase == "Running":
            draft.say("Running", "Restarting", sentences([starting, *cause]))
        else:
            draft.say("Pending", "Starting", sentences([starting, *cause]))


def _queued(draft: Draft) -> Problem:
    queue = identity.kueue_queue(draft.job)
    gate = f"admission by Kueue queue {queue}" if queue else "the pods' scheduling gate to open"
    return Problem("Queued", f"Waiting for {gate}")
