"""Kubernetes' strategic merge, for the fields of a pod."""

from typing import Any

_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "schedulingGates": "name",
    "resourceClaims": "name",
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
# Each of these has one source, so two of the same name cannot be blended.
_WHOLE_ITEMS = {"env", "volumes", "volumeMounts"}
# Kubernetes would replace these, and so drop the GPU's toleration for one more of the user's.
_APPENDED = {"tolerations", "envFrom"}
_REPLACE = {"$patch": "replace"}


def merge(base: Any, patch: Any, field: str = "") -> Any:
    """A new value, which may share parts with both. `null` or `$patch: delete` removes a field."""
    if isinstance(patch, dict):
        replaces = patch.get("$patch") == "replace" or not isinstance(base, dict)
        result = {} if replaces else dict(base)
        for key, value in patch.items():
            if value is None or _deletes(value):
                result.pop(key, None)
            elif key != "$patch":
                result[key] = merge(result.get(key), value, key)
        return result
    if not isinstance(patch, list):
        return patch
    items = [item for item in patch if item != _REPLACE]
    kept = base if isinstance(base, list) and len(items) == len(patch) else []
    if field in _MERGE_KEYS:
        return _merge_items(kept, items, field)
    return [*kept, *items] if field in _APPENDED else items


def _merge_items(base: list[Any], patch: list[Any], field: str) -> list[Any]:
    key = _MERGE_KEYS[field]
    items = {item[key]: item for item in base}
    for item in patch:
        if not isinstance(item, dict) or not isinstance(item.get(key), str | int):
            raise ValueError(f"each item of {field} needs a {key}")
        if _deletes(item):
            items.pop(item[key], None)
        else:
            items[item[key]] = merge(None if field in _WHOLE_ITEMS else items.get(item[key]), item)
    return list(items.values())


def _deletes(value: Any) -> bool:
    return isinstance(value, dict) and value.get("$patch") == "delete"
