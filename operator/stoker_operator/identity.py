"""Names and digests that derive from a job."""

import hashlib
import json
from typing import Any

from stoker_api.jobs import Job

KUEUE_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
VOLCANO_QUEUE_LABEL = "scheduling.volcano.sh/queue-name"

# Only the operator acts on these, so changing one disturbs no process.
_OPERATOR_FIELDS = {
    "suspend",
    "backoff_limit",
    "active_deadline_seconds",
    "ttl_seconds_after_finished",
}


def prefix(job: Job) -> str:
    """Tells this job's objects from those of a deleted job of the same name."""
    return f"{job.metadata.name}-{digest([job.kind, job.metadata.uid])[:5]}"


def is_custom(job: Job) -> bool:
    return getattr(job.spec, "custom", None) is not None


def kueue_queue(job: Job) -> str | None:
    return (job.metadata.labels or {}).get(KUEUE_QUEUE_LABEL)


def volcano_queue(job: Job) -> str | None:
    template = job.spec.workers.pod_template
    by_scheduler = template and (template.spec or {}).get("schedulerName") == "volcano"
    return (job.metadata.labels or {}).get(VOLCANO_QUEUE_LABEL, "default" if by_scheduler else None)


def template_digest(job: Job) -> str:
    """Changes when the pods must be replaced. The operator's own defaults are no part of it."""
    # A Kueue group has a fixed size.
    resizable = {"min_nodes"} if kueue_queue(job) else {"min_nodes", "nodes"}
    workers = job.spec.workers.model_dump(exclude=resizable, exclude_defaults=True)
    grace = job.spec.termination_grace_period_seconds
    return digest([workers, grace, kueue_queue(job), volcano_queue(job)])


def content_digest(job: Job) -> str:
    """Changes when the processes must start again."""
    left_out = {"workers", *_OPERATOR_FIELDS}
    return digest(job.spec.model_dump(mode="json", exclude=left_out, exclude_defaults=True))


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
