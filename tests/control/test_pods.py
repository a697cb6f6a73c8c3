import json

import pytest

from stoker_api.status import Run
from stoker_operator.kube.pods import build_pod
from stoker_operator.kube.settings import Settings
from support.control_cluster import Cluster, manifest
from support.control_world import make_job


def pod_for(task="seq2seq", run=None, defaults=None, **workers):
    variables = {"STOKER_WORKER_IMAGE": "worker:1", "STOKER_AGENT_IMAGE": "operator:1"}
    variables["STOKER_WORKER_DEFAULTS"] = json.dumps(defaults or {})
    job = make_job(task, workers=workers)
    pod = build_pod(job, run or Run(), Settings.from_environment(variables))
    return pod["metadata"], pod["spec"], pod["spec"]["containers"][0]


def by(key, items):
    return {item[key]: item for item in items}


def test_a_pod_is_restricted_and_has_its_gpus_and_shared_memory():
    _, spec, worker = pod_for(gpusPerNode=8, resourcesPerNode={"limits": {"memory": "1Gi"}})

    assert worker["resources"] == {"limits": {"memory": "1Gi", "nvidia.com/gpu": 8}}
    assert "nvidia.com/gpu" in by("key", spec["tolerations"])
    assert spec["automountServiceAccountToken"] is False
    assert spec["securityContext"]["runAsNonRoot"] is True
    shared_memory = by("mountPath", worker["volumeMounts"])["/dev/shm"]["name"]
    assert by("name", spec["volumes"])[shared_memory]["emptyDir"] == {"medium": "Memory"}
    assert spec["terminationGracePeriodSeconds"] > 300


def test_the_job_overrides_the_operators_defaults_and_its_template_overrides_both():
    def env(**values):
        return [{"name": name, "value": value} for name, value in values.items()]

    defaults = {
        "env": env(A="default", B="default", C="default"),
        "podTemplate": {"spec": {"tolerations": [{"key": "pool"}], "runtimeClassName": "nvidia"}},
    }
    secret = {"name": "C", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    container = {
        "name": "worker",
        "env": [secret],
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}, "runAsUser": 0},
        "volumeMounts": [{"name": "big", "mountPath": "/dev/shm"}],
        "livenessProbe": None,
    }
    template = {"spec": {"hostNetwork": True, "containers": [container]}}

    _, spec, worker = pod_for(
        defaults=defaults, gpusPerNode=1, env=env(B="job", C="job"), podTemplate=template
    )

    variables = by("name", worker["env"])
    assert [variables[name] for name in "ABC"] == [*env(A="default", B="job"), secret]
    assert variables["STOKER_SECRET_NAMES"]["value"] == "C"
    assert (spec["hostNetwork"], spec["runtimeClassName"]) == (True, "nvidia")
    assert {"pool", "nvidia.com/gpu"} <= by("key", spec["tolerations"]).keys()
    assert worker["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert worker["securityContext"]["runAsNonRoot"] is False
    assert [m["name"] for m in worker["volumeMounts"] if m["mountPath"] == "/dev/shm"] == ["big"]
    assert "livenessProbe" not in worker


def test_even_the_operators_own_template_gives_no_way_up():
    theirs = {
        "name": "other",
        "namespace": "kube-system",
        "ownerReferences": [],
        "finalizers": ["for-ever"],
        "labels": {"team": "a", "stoker.dev/job-uid": "x", "app.kubernetes.io/managed-by": "x"},
        "annotations": {"note": "b", "stoker.dev/assignment": "{}"},
    }
    template = {"metadata": theirs, "spec": {"restartPolicy": "Always"}}
    plain, _, _ = pod_for()

    metadata, spec, _ = pod_for(defaults={"podTemplate": template})

    assert metadata.pop("labels") == plain.pop("labels") | {"team": "a"}
    assert metadata.pop("annotations").keys() == plain.pop("annotations").keys() | {"note"}
    assert (metadata, spec["restartPolicy"]) == (plain, "Never")


@pytest.mark.parametrize(
    "template",
    [
        {"spec": {"volumes": "text"}},
        {"spec": {"containers": {"name": "worker"}}},
        {"spec": {"containers": ["worker"]}},
        {"spec": {"containers": [{"name": "worker", "$patch": "delete"}]}},
        {"spec": {"containers": [{"name": "worker", "lifecycle": ["a"]}]}},
    ],
)
def test_a_malformed_template_is_a_plain_error(template):
    with pytest.raises(ValueError, match=r"worker|needs a name"):
        pod_for(podTemplate=template)


def test_a_claim_that_is_mounted_twice_is_one_volume():
    mounts = [{"claimName": "c", "mountPath": f"/{part}", "subPath": part} for part in "ab"]
    _, spec, worker = pod_for(volumes=mounts)

    (volume,) = [one for one in spec["volumes"] if "persistentVolumeClaim" in one]
    assert [m["subPath"] for m in worker["volumeMounts"] if m["name"] == volume["name"]] == [
        "a",
        "b",
    ]


def test_only_a_script_in_another_image_is_lent_the_agent():
    assert "initContainers" not in pod_for("custom")[1]
    assert "initContainers" not in pod_for(image="mine")[1]

    _, spec, worker = pod_for("custom", image="mine")
    assert spec["initContainers"][0]["image"] == "operator:1"
    assert worker["command"] == ["python", "/stoker/lent/agent"]


def test_a_failing_node_is_avoided():
    _, spec, _ = pod_for(run=Run(strikes={"bad": 3, "unlucky": 1}))

    (term,) = spec["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert [field["values"] for field in term["preference"]["matchFields"]] == [["bad"]]


def test_the_agent_is_told_when_sidecars_shrink_its_termination_message():
    sidecars = [{"name": f"sidecar-{number}"} for number in range(3)]
    _, _, worker = pod_for(podTemplate={"spec": {"containers": sidecars}})
    assert by("name", worker["env"])["STOKER_TERMINATION_BYTES"]["value"] == "2048"


def test_the_agent_is_told_of_every_mounted_secret():
    sources = {
        "keys": {"secret": {"secretName": "keys"}},
        "mixed": {"projected": {"sources": [{"configMap": {}}, {"secret": {"name": "keys"}}]}},
        "settings": {"configMap": {"name": "settings"}},
    }
    mounts = [{"name": name, "mountPath": f"/etc/{name}"} for name in sources]
    template = {
        "volumes": [{"name": name, **source} for name, source in sources.items()],
        "containers": [{"name": "worker", "volumeMounts": mounts}],
    }
    same_keys = [{"prefix": name, "secretRef": {"name": name}} for name in ("source", "target")]

    _, spec, worker = pod_for(podTemplate={"spec": template}, envFrom=same_keys)

    *named, added = by("name", worker["env"])["STOKER_SECRET_PATHS"]["value"].split(":")
    assert named == ["/etc/keys", "/etc/mixed"]
    volume = by("name", spec["volumes"])[by("mountPath", worker["volumeMounts"])[added]["name"]]
    assert volume["secret"]["secretName"] == "source"


@pytest.mark.parametrize(
    ("container", "hooks"),
    [
        ({"command": ["wrapper.sh"]}, None),
        ({"lifecycle": {"preStop": {"sleep": {}}}}, {"preStop": {"sleep": {}}}),
    ],
)
def test_a_templates_own_command_or_hook_gets_no_hook_of_ours(container, hooks):
    template = {"spec": {"containers": [{"name": "worker", **container}]}}
    assert pod_for(podTemplate=template)[2].get("lifecycle") == hooks


SHM = {"volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]}


@pytest.mark.parametrize(
    ("source", "others", "is_emptied"),
    [
        (None, {}, True),
        ({"emptyDir": {"sizeLimit": "1Gi"}}, {"initContainers": [{"name": "stage", **SHM}]}, True),
        ({"hostPath": {"path": "/dev/shm"}}, {}, False),
        ({"emptyDir": {}}, {"containers": [{"name": "sidecar", **SHM}]}, False),
    ],
)
def test_only_the_workers_own_shared_memory_is_emptied(source, others, is_emptied):
    containers = [{"name": "worker", **SHM}, *others.get("containers", [])]
    spec = source and others | {"volumes": [{"name": "shm", **source}], "containers": containers}

    _, _, worker = pod_for(podTemplate={"spec": spec or {}})

    assert ("STOKER_SHARED_MEMORY" in by("name", worker["env"])) == is_emptied


@pytest.mark.parametrize(("peer_runs", "image"), [(True, "worker:1"), (False, "worker:2")])
def test_after_an_upgrade_a_replacement_takes_the_image_of_a_running_peer(peer_runs, image):
    cluster = Cluster(manifest("custom", workers={"nodes": 2}))
    peer, lost = cluster.pods_of()
    if peer_runs:
        peer["status"] = {"containerStatuses": [{"name": "worker", "state": {"running": {}}}]}
    del cluster.pods[lost["metadata"]["name"]]

    cluster.settings.worker_image = "worker:2"

    assert cluster.pods_of()[1]["spec"]["containers"][0]["image"] == image
