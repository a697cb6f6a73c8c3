"""A container's mounts."""

from stoker_operator.kube.api import Object

SHARED_MEMORY = "/dev/shm"


def mounts_of(spec: Object, container: Object) -> list[tuple[Object, Object]]:
    """Each of the container's mounts, with its volume."""
    volumes = {volume["name"]: volume for volume in spec.get("volumes", [])}
    return [(one, volumes.get(one.get("name"), {})) for one in container.get("volumeMounts", [])]


def add_mount(spec: Object, container: Object, path: str, volume: Object) -> None:
    spec["volumes"].append(volume)
    container["volumeMounts"].append({"name": volume["name"], "mountPath": path})
