"""A decision in the making, which the steps of `decide` fill in one after another."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

from stoker_api.jobs import EncodeJob, Job
from stoker_api.protocol import Handover, Outcome, Report, fit_notes
from stoker_api.status import Condition, EncodeJobStatus, JobStatus, Member, TrainJobStatus
from stoker_operator.actions import Action, Decision
from stoker_operator.observation import Observation, Pod

_LONGEST_MESSAGE = 4000
_LONGEST_CAUSE = 2000  # so that a long one leaves room for what follows it
_LONGEST_ENDING = 1500
_UNCLAIMED_SECONDS = 30
_SILENCE_SECONDS = 3
_FIRST_SILENCE_SECONDS = 30  # an agent that was never heard may still be starting
JobPhase = Literal["Pending", "Running", "Suspended", "Succeeded", "Failed"]


def timestamp(time: float) -> str:
    return datetime.fromtimestamp(int(time), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def unix_time(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def sentences(parts: list[str]) -> str:
    return ". ".join(part.rstrip(". ") for part in parts)


def _with_notes(cause: str, notes: Sequence[str], ending: str) -> str:
    def joined(some: Sequence[str]) -> str:
        parts = [part for part in (cause[:_LONGEST_CAUSE], *some, ending) if part]
        if len(parts) == 1:
            return parts[0]
        return " ".join(part if part.endswith((".", "!", "?")) else f"{part}." for part in parts)

    return joined(fit_notes(notes, lambda some: len(joined(some)) <= _LONGEST_MESSAGE))


def _how_to_rerun(job: Job) -> str:
    """Most cures name a field, but editing a finished job does nothing, if it is allowed at all."""
    command = f"stoker rerun {job.short_name}/{job.metadata.name} -n {job.metadata.namespace}"
    return f"To try again, run `{command}`, with `--set FIELD=VALUE` for each change."


def status_of(job: Job) -> JobStatus:
    return job.status or (EncodeJobStatus() if isinstance(job, EncodeJob) else TrainJobStatus())


class Draft:
    def __init__(self, seen: Observation, now: float) -> None:
        self.seen = seen
        self.now = now
        self.job = seen.job
        self.spec = seen.job.spec
        self.before = status_of(seen.job)
        self.status = self.before.model_copy(deep=True)
        self.run = self.status.run
        self.actions: list[Action] = []
        self.notes: list[str] = []  # what the result will lack, for a working or a finished job
        # A pod newer than this status shows that the status is stale: leave that pod alone.
        self.pods = {pod.name: pod for pod in seen.pods if pod.serial <= self.run.serial}
        self._wake_time: float | None = None

    def decision(self) -> Decision:
        return Decision(self.status, self.actions, self._wake_time)

    def has_passed(self, time: float) -> bool:
        """If it has not, the job is decided again when it has."""
        if self.now < time:
            self._wake_time = min(time, self._wake_time or time)
        return self.now >= time

    @property
    def wanted(self) -> list[Pod]:
        return [self.pods[name] for name in self.run.pods if name in self.pods]

    @property
    def unwanted(self) -> list[Pod]:
        names = set(self.run.pods)
        return [pod for pod in self.pods.values() if pod.name not in names]

    def pod_of(self, member: Member) -> Pod | None:
        pod = self.pods.get(member.pod)
        return pod if pod and pod.uid == member.uid else None

    def report_of(self, member: Member) -> Report | None:
        """What the member says about the latest attempt."""
        sighting = self.seen.sightings.get(member.uid)
        report = sighting.report if sighting else None
        return report if report and report.attempt == self.run.attempt else None

    def outcome_of(self, member: Member) -> Outcome | None:
        report = self.report_of(member)
        return report.outcome if report else None

    def is_silent(self, uid: str) -> bool:
        sighting = self.seen.sightings.get(uid)
        if sighting is None or sighting.answering:
            return False
        patience = _SILENCE_SECONDS if sighting.report else _FIRST_SILENCE_SECONDS
        return self.has_passed(sighting.since + patience)

    def is_cut_off(self, pod: Pod) -> bool:
        if pod.unclaimed_since is not None:  # placed on a dead node that had no taint yet
            return self.has_passed(pod.unclaimed_since + _UNCLAIMED_SECONDS)
        # Neither alone is proof: a kubelet may be restarting, or the operator may be cut off.
        return pod.node_lost and self.is_silent(pod.uid)

    def end_attempt(self, handover: Handover) -> None:
        if self.run.active:
            self.run.active = False
            self.run.handover = handover.value
            self.run.waiting_since = None

    def give_up(self, names: list[str]) -> None:
        """Stop wanting these pods. If one is working, all ranks save first."""
        gone = set(names)
        if any(member.pod in gone for member in self.run.members):
            self.end_attempt(Handover.SAVE)
        self.run.pods = [name for name in self.run.pods if name not in gone]

    def say(self, phase: JobPhase, reason: str, message: str) -> None:
        self.status.phase, self.status.reason = phase, reason
        self.status.message = message[:_LONGEST_MESSAGE]

    def say_with_notes(self, phase: JobPhase, reason: str, message: str, ending: str = "") -> None:
        self.say(phase, reason, _with_notes(message, self.notes, ending[:_LONGEST_ENDING]))

    def finish(self, phase: Literal["Succeeded", "Failed"], reason: str, message: str) -> None:
        self.end_attempt(Handover.KILL)
        can_rerun = phase == "Failed" and not self.seen.is_local
        self.say_with_notes(phase, reason, message, _how_to_rerun(self.job) if can_rerun else "")
        self.status.completion_time = timestamp(self.now)
        self.set_condition("Complete" if phase == "Succeeded" else "Failed", True)

    def set_condition(self, type_: Literal["Complete", "Failed", "Suspended"], holds: bool) -> None:
        others = [each for each in self.status.conditions if each.type != type_]
        held = any(each.type == type_ and each.status == "True" for each in self.status.conditions)
        if holds != held:
            condition = Condition(
                type=type_,
                status="True" if holds else "False",
                reason=(self.status.reason or type_) if holds else "Resumed",
                message=(self.status.message or "") if holds else "",
                last_transition_time=timestamp(self.now),
            )
            self.status.conditions = [*others, condition]
