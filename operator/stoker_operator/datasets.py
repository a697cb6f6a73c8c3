"""A TrainJob's wait for its EncodeJobs, and the job as its workers are to see it."""

import json
import posixpath
from pathlib import PurePosixPath

from pydantic import TypeAdapter, ValidationError

from stoker_api.base import DATASETS_ANNOTATION, Location
from stoker_api.jobs import Job
from stoker_api.status import Run
from stoker_api.workers import Volume
from stoker_operator.draft import Draft, status_of
from stoker_operator.observation import Problem

_PATHS = TypeAdapter(dict[str, Location])


def awaited(job: Job) -> list[str]:
    """The EncodeJobs that still matter to this job. Until it starts, one may run again."""
    status = status_of(job)
    if status.finished:
        return []
    return missing(job, status.run) if status.run.attempt or status.run.pods else _named(job)


def missing(job: Job, run: Run) -> list[str]:
    """The EncodeJobs whose output this job trains on, and has yet to find."""
    return [name for name in _named(job) if name not in run.datasets]


def record(draft: Draft) -> None:
    """Note where the outputs lie, even while suspended: an EncodeJob may be gone by the start."""
    if draft.before.phase is None:
        draft.run.datasets |= _inherited(draft.job)
    for name in awaited(draft.job):
        if name in draft.seen.encode_jobs:
            result = _find_output(draft, name)
            if isinstance(result, Problem):
                draft.run.datasets.pop(name, None)  # its output is being changed
            else:
                draft.run.datasets[name] = result


def wait(draft: Draft) -> bool:
    """Whether the job must wait, which it does without pods."""
    results = (_find_output(draft, name) for name in missing(draft.job, draft.run))
    problems = [result for result in results if isinstance(result, Problem)]
    if not problems:
        return False
    problem = min(problems, key=lambda each: each.reason == "WaitingForEncodeJob")
    # On a cluster someone may yet apply or rerun the EncodeJob. In a local run nobody can.
    if draft.seen.is_local and problem.reason != "WaitingForEncodeJob":
        draft.finish("Failed", *problem)
    else:
        draft.say("Pending", *problem)
    return True


def job_file(job: Job, run: Run) -> str:
    """Without what only shapes the pod, which may be large or private."""
    spec = job.spec.to_dict()
    for field in ("env", "envFrom", "podTemplate"):
        spec["workers"].pop(field, None)
    for dataset in spec.get("diffusion", {}).get("datasets", []):
        if "path" not in dataset:
            dataset["path"] = run.datasets[dataset.pop("encodeJob")]
    metadata = job.metadata.model_dump(include={"name", "namespace", "uid"}, exclude_none=True)
    document = {"apiVersion": job.api_version, "kind": job.kind, "metadata": metadata, "spec": spec}
    return json.dumps(document, separators=(",", ":"))


def _named(job: Job) -> list[str]:
    diffusion = getattr(job.spec, "diffusion", None)
    names = (each.encode_job for each in (diffusion.datasets if diffusion else []) if not each.path)
    return [name for name in dict.fromkeys(names) if name]


def _inherited(job: Job) -> dict[str, str]:
    try:
        paths = _PATHS.validate_json((job.metadata.annotations or {}).get(DATASETS_ANNOTATION, ""))
    except ValidationError:
        return {}
    return {name: paths[name] for name in _named(job) if name in paths}


def _find_output(draft: Draft, name: str) -> str | Problem:
    encode = draft.seen.encode_jobs.get(name)
    if encode is None:
        cure = (
            "Name its manifest too, or give"
            if draft.seen.is_local
            else "Apply it, or delete this job and apply it with"  # its datasets are immutable
        )
        message = f"There is no EncodeJob {name}. {cure} the dataset's path in place of encodeJob."
        return Problem("EncodeJobNotFound", message)
    status = status_of(encode)
    if status.phase == "Failed":
        return Problem("EncodeJobFailed", f"EncodeJob {name} has failed: {status.message}")
    if status.phase != "Succeeded":
        return Problem("WaitingForEncodeJob", f"Waiting for EncodeJob {name}, holding no GPU")
    path: str = encode.spec.output.path  # type: ignore[union-attr]
    if draft.seen.is_local or "://" in path or path.startswith("~"):
        return path
    return translate(path, encode.spec.workers.volumes, draft.spec.workers.volumes) or Problem(
        "DatasetNotMounted",
        f"EncodeJob {name} wrote to {path}, on a volume that this job does not mount. "
        "Add it to workers.volumes.",
    )


def translate(path: str, theirs: list[Volume], ours: list[Volume]) -> str | None:
    """Where our pods see the file that theirs saw at `path`."""
    start = theirs[0].mount_path if theirs else ""
    seen = PurePosixPath(posixpath.normpath(posixpath.join(start, path)))
    holders = [volume for volume in theirs if seen.is_relative_to(volume.mount_path)]
    if not holders:
        return str(seen)  # mounted through podTemplate: take it that ours is too
    holder = max(holders, key=lambda volume: len(volume.mount_path))
    stored = _root(holder) / seen.relative_to(holder.mount_path)
    for volume in ours:
        if stored.is_relative_to(_root(volume)):
            return str(volume.mount_path / stored.relative_to(_root(volume)))
    return None


def _root(volume: Volume) -> PurePosixPath:
    """Names the mounted folder in a way that does not depend on where it is mounted."""
    if volume.claim_name:
        return PurePosixPath("claim", volume.claim_name, volume.sub_path or "")
    return PurePosixPath(
        volume.host_path or f"configMap/{volume.config_map}", volume.sub_path or ""
    )
