import json
import subprocess
import tomllib

import pytest
import yaml

from support.deploy import ALERTS, CHART, REPOSITORY, dashboards, needs

pytestmark = needs("helm")


def helm(*arguments, values=None):
    command = ["helm", *arguments, "--values=-"]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def render(release="stoker", **values):
    result = helm("template", release, CHART, "--namespace=ops", values=values)
    assert result.returncode == 0, result.stderr
    return [each for each in yaml.load_all(result.stdout, yaml.CSafeLoader) if each]


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


def operator_settings(objects):
    (container,) = of_kind(objects, "Deployment")[0]["spec"]["template"]["spec"]["containers"]
    return container["image"], {each["name"]: each.get("value") for each in container["env"]}


def test_the_chart_passes_lint():
    result = helm("lint", "--strict", CHART)
    assert result.returncode == 0, result.stdout


def test_the_chart_and_the_examples_have_the_projects_version():
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    assert f"stoker-worker:{version}\n" in (REPOSITORY / "examples/cluster/shell.yaml").read_text()


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"watchNamespace": ["a"]}, "watchNamespace"),
        ({"watchNamespaces": ["a,b"]}, "watchNamespaces"),
        ({"operator": {"replicas": -1}}, "replicas"),
        ({"workers": {"podTemplate": {"tolerations": []}}}, "tolerations"),
        ({"workers": {"podTemplate": {"metadata": {"finalizers": []}}}}, "finalizers"),
        ({"imagePullSecrets": ["login"]}, "imagePullSecrets"),
    ],
)
def test_a_wrong_value_is_refused_by_name(values, named):
    result = helm("template", "stoker", CHART, values=values)
    assert result.returncode != 0
    assert named in result.stderr


def test_the_crds_are_the_generated_ones_and_outlive_the_release():
    shipped = of_kind(render(), "CustomResourceDefinition")
    for crd in shipped:
        assert crd["metadata"].pop("annotations") == {"helm.sh/resource-policy": "keep"}
    paths = sorted(REPOSITORY.glob("crds/*.yaml"))
    assert shipped == [yaml.load(path.read_text(), yaml.CSafeLoader) for path in paths]


def test_listed_namespaces_need_nothing_cluster_wide():
    objects = render(watchNamespaces=["a", "7"], rbac={"aggregate": False}, crds={"install": False})
    assert {each["metadata"].get("namespace") for each in objects} == {"ops", "a", "7"}
    assert operator_settings(objects)[1]["STOKER_NAMESPACES"] == "a,7"


@pytest.mark.parametrize("namespaces", [[], ["a"]])
def test_no_role_has_a_wildcard_or_reaches_secrets(namespaces):
    objects = render(watchNamespaces=namespaces, networkPolicy={"enabled": True})
    rules = [rule for each in objects for rule in each.get("rules", [])]
    granted = {word for rule in rules for words in rule.values() for word in words}
    assert "pods" in granted
    assert not granted & {"*", "secrets", "configmaps", "pods/exec", "nodes", "escalate", "bind"}


def test_images_and_worker_defaults_reach_the_operator():
    workers = {
        "env": [{"name": "CACHE", "value": "$(HOME)/cache"}],
        "podTemplate": {"spec": {"runtimeClassName": "nvidia"}},
    }
    image = {"registry": "registry.example.com/team/", "tag": "7"}
    objects = render(image=image, workers=workers, imagePullSecrets=[{"name": "login"}])
    operator_image, settings = operator_settings(objects)
    assert operator_image == "registry.example.com/team/stoker-operator:7"
    assert settings["STOKER_WORKER_IMAGE"] == "registry.example.com/team/stoker-worker:7"
    # The kubelet turns $$ into $.
    assert json.loads(settings["STOKER_WORKER_DEFAULTS"].replace("$$", "$")) == workers | {
        "imagePullSecrets": [{"name": "login"}],
        "imagePullPolicy": "IfNotPresent",
    }


def test_only_several_replicas_get_a_disruption_budget():
    assert of_kind(render(), "PodDisruptionBudget")
    assert not of_kind(render(operator={"replicas": 1}), "PodDisruptionBudget")


def test_monitoring_objects_carry_the_shipped_files_and_select_the_service():
    parts = ("podMonitor", "serviceMonitor", "prometheusRule", "dashboards")
    monitoring = {part: {"enabled": True} for part in parts} | {"labels": {"release": "metrics"}}
    objects = render(monitoring=monitoring)
    for kind in ("PodMonitor", "ServiceMonitor", "PrometheusRule"):
        assert of_kind(objects, kind)[0]["metadata"]["labels"]["release"] == "metrics"
    assert of_kind(objects, "PrometheusRule")[0]["spec"] == yaml.safe_load(ALERTS.read_text())

    selector = of_kind(objects, "ServiceMonitor")[0]["spec"]["selector"]["matchLabels"]
    assert selector.items() <= of_kind(objects, "Service")[0]["metadata"]["labels"].items()

    config_maps = of_kind(objects, "ConfigMap")
    shipped = [json.loads(text) for each in config_maps for text in each["data"].values()]
    assert shipped == dashboards()
    for each in config_maps:
        assert each["metadata"]["labels"]["grafana_dashboard"] == "1"
        assert each["metadata"]["name"].islower()
