"""What a job may say about its pods beyond the fields of `workers`."""

from collections.abc import Iterator
from typing import Any

from stoker_api.base import GROUP, FreeForm, Model

CONTAINER = "worker"
WORKER_LABELS = {"app.kubernetes.io/managed-by": "stoker", "app.kubernetes.io/component": "worker"}


class PodMetadata(Model):
    """What to add to the pods' metadata."""

    labels: FreeForm | None = None
    """Labels for the pods, other than Stoker's own."""
    annotations: FreeForm | None = None
    """Annotations for the pods, other than Stoker's own."""


class PodTemplate(Model):
    """A strategic merge over the generated pod."""

    metadata: PodMetadata | None = None
    """Labels and annotations for the pods."""
    spec: FreeForm | None = None
    """Any fields of a pod's spec, such as nodeSelector, tolerations or volumes."""

    def ineffective_keys(self) -> Iterator[str]:
        """Each key that would do nothing, with why. CEL cannot see inside free-form fields."""
        template, spec = self.to_dict(), self.spec or {}
        for field, values in template.get("metadata", {}).items():
            for key in values:
                if key.startswith(f"{GROUP}/") or (field == "labels" and key in WORKER_LABELS):
                    yield f"metadata.{field}.{key}: Stoker sets this itself, so remove it"
        if spec.get("restartPolicy") not in (None, "Never"):
            yield "spec.restartPolicy: Stoker restarts the workers itself, so remove it"
        containers = spec.get("containers")
        for index, one in enumerate(containers if isinstance(containers, list) else []):
            is_worker = isinstance(one, dict) and one.get("name") == CONTAINER
            if is_worker and one.get("args") and not one.get("command"):
                yield (
                    f"spec.containers[{index}].args: Stoker's agent takes none, so remove them. "
                    "A script's arguments go in custom.command"
                )
        yield from _unknown_directives(template, "")


def _unknown_directives(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unknown_directives(item, f"{path}[{index}]")
    elif isinstance(value, dict):
        if value.get("$patch", "merge") not in ("merge", "replace", "delete"):
            yield f"{path[1:]}.$patch: use merge, replace or delete"
        for key, child in value.items():
            yield from _unknown_directives(child, f"{path}.{key}")
