"""The labels and annotations that tie objects to their job."""

from stoker_api.base import API_VERSION, GROUP
from stoker_api.jobs import Job
from stoker_api.pod_template import WORKER_LABELS
from stoker_operator import identity
from stoker_operator.kube.api import Object

SELECTOR = "app.kubernetes.io/managed-by=stoker"
JOB_UID = f"{GROUP}/job-uid"
JOB_ANNOTATION = f"{GROUP}/job"
ORDER_ANNOTATION = f"{GROUP}/assignment"
ORDER_TIME_ANNOTATION = f"{GROUP}/assignment-time"
TEMPLATE_ANNOTATION = f"{GROUP}/template"
DEFAULT_IMAGE_ANNOTATION = f"{GROUP}/default-image"
KUEUE = "kueue.x-k8s.io"


def metadata_for(job: Job) -> Object:
    """For an object that the job owns, and that goes when the job does."""
    owner = {"apiVersion": API_VERSION, "kind": job.kind, "controller": True}
    return {
        "name": identity.prefix(job),
        "namespace": job.metadata.namespace,
        "ownerReferences": [owner | {"name": job.metadata.name, "uid": job.metadata.uid}],
        "labels": {
            **WORKER_LABELS,
            f"{GROUP}/job-name": job.metadata.name,
            f"{GROUP}/job-kind": job.kind,
            JOB_UID: job.metadata.uid,
        },
    }
