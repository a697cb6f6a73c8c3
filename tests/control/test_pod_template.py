"""Nothing in a podTemplate is ignored in silence."""

import re

import pytest

from stoker_api import crd, manifests
from stoker_api.jobs import KINDS
from stoker_operator import identity
from support.control_cluster import VOLUME, Cluster, manifest
from support.control_world import make_job


def worker(**fields):
    return {"spec": {"containers": [{"name": "worker", **fields}]}}


# The API server's schema has no place for the first, and cannot look inside the second.
MISPLACED = [
    ({"nodeSelector": {"gpu": "h100"}}, "podTemplate.nodeSelector: unknown field"),
    ({"template": {"spec": {}}}, "podTemplate.template: unknown field"),
    ({"metadata": {"finalizers": ["a"]}}, "podTemplate.metadata.finalizers: unknown field"),
]
OVERRULED = [
    ({"spec": {"restartPolicy": "OnFailure"}}, "spec.restartPolicy"),
    ({"metadata": {"labels": {"stoker.dev/job-name": "a"}}}, "labels.stoker.dev/job-name"),
    ({"metadata": {"labels": {"app.kubernetes.io/component": "a"}}}, "kubernetes.io/component"),
    ({"metadata": {"annotations": {"stoker.dev/job": "{}"}}}, "annotations.stoker.dev/job"),
    (worker(args=["--epochs=3"]), "args"),
    (worker(env=[{"name": "A", "$patch": "remove"}]), "env[0].$patch"),
]


@pytest.mark.parametrize(("template", "field"), MISPLACED + OVERRULED)
def test_validate_refuses_it_by_name(template, field):
    with pytest.raises(manifests.ManifestError, match=re.escape(field)):
        manifests.parse(manifest(workers={"podTemplate": template}))


@pytest.mark.parametrize("kind", KINDS.values())
def test_the_api_servers_schema_has_no_place_for_a_misplaced_key(kind):
    workers = crd.schema_of(kind)["properties"]["spec"]["properties"]["workers"]
    template = workers["properties"]["podTemplate"]
    metadata = template["properties"]["metadata"]

    assert list(template["properties"]) == ["metadata", "spec"]
    assert list(metadata["properties"]) == ["labels", "annotations"]
    assert "x-kubernetes-preserve-unknown-fields" not in template | metadata


@pytest.mark.parametrize(("template", "field"), OVERRULED)
def test_the_operator_makes_no_pod_of_it(template, field):
    cluster = Cluster(manifest())
    cluster.edit(workers={"podTemplate": template})

    assert (cluster.status()["reason"], cluster.pods) == ("InvalidSpec", {})
    assert field in cluster.status()["message"]


def test_a_scheduler_that_the_queue_would_replace_is_refused():
    workers = {"volumes": [VOLUME], "podTemplate": {"spec": {"schedulerName": "mine"}}}
    cluster = Cluster(manifest(labels={identity.VOLCANO_QUEUE_LABEL: "a"}, workers=workers))

    assert (cluster.status()["reason"], cluster.pods) == ("InvalidSpec", {})
    assert "spec.schedulerName" in cluster.status()["message"]


def test_null_and_patch_directives_still_remove_and_replace():
    template = {
        "metadata": {"annotations": {"prometheus.io/scrape": None}},
        "spec": {"restartPolicy": "Never", "tolerations": [{"$patch": "replace"}]},
    }
    (pod,) = Cluster(manifest(workers={"volumes": [VOLUME], "podTemplate": template})).pods_of()

    assert "prometheus.io/scrape" not in pod["metadata"]["annotations"]
    assert pod["spec"]["tolerations"] == []


def test_a_template_has_the_digest_that_running_pods_of_earlier_versions_carry():
    template = {"metadata": {"labels": {"a": "b", "c": None}}, "spec": {"hostNetwork": True}}
    assert identity.template_digest(make_job(workers={"podTemplate": template})) == "a92231e45bcf"
