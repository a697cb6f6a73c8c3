"""Jobs that cannot start, each with the reason and the words that its status must give."""

from support.cluster.namespace import core
from support.control_scripts import in_pod, script_job

_SECRET = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "no-secret", "key": "a"}}}
_IMAGE = [{"name": "worker", "image": "localhost/absent:1", "imagePullPolicy": "Never"}]


def _volume(**source):
    return {"volumes": [{**source, "mountPath": "/data"}]}


OBSTACLES = {
    "too-big": ({"gpusPerNode": 64}, "Unschedulable", "Insufficient nvidia.com/gpu"),
    "bad-image": (in_pod(containers=_IMAGE), "ErrImageNeverPull", "localhost/absent:1"),
    "no-claim": (_volume(claimName="absent"), "ClaimNotFound", "PersistentVolumeClaim absent"),
    "no-secret": ({"env": [_SECRET]}, "CreateContainerConfigError", '"no-secret" not found'),
    "no-map": (_volume(configMap="no-map"), "FailedMount", '"no-map" not found'),
    "one-node": (_volume(claimName="one-node") | {"nodes": 2}, "SingleNodeClaim", "ReadWriteOnce"),
    "over-quota": (
        {"resourcesPerNode": {"limits": {"example.com/widget": 1}}},
        "QuotaExceeded",
        "no-widgets",
    ),
    "as-root": ({"securityContext": {"runAsUser": 0}}, "PodRefused", "violates PodSecurity"),
    "mistyped": (in_pod(nodeSelectr={"a": "b"}), "PodRefused", "nodeSelectr"),
    "malformed": (in_pod(containers=[{"image": "a"}]), "InvalidSpec", "needs a name"),
}


def set_up_obstacles(namespace):
    """Takes a restricted namespace. Returns the jobs' manifests, by name."""
    one_node = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    namespace.create(
        core("PersistentVolumeClaim", "one-node", spec=one_node),
        core("ResourceQuota", "no-widgets", spec={"hard": {"requests.example.com/widget": 0}}),
    )
    # A quota holds nothing back until its controller has counted.
    namespace.kubectl("wait", "--for=jsonpath={.status.hard}", "resourcequota/no-widgets")
    return {name: script_job(name, "", workers) for name, (workers, *_) in OBSTACLES.items()}
