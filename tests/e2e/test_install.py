"""Install, upgrade and uninstall, in namespaces that enforce the `restricted` level."""

import re
import shutil

import pytest

from support.checks import wait_for
from support.cluster.commands import CommandError
from support.cluster.namespace import manifest, new_namespace
from support.deploy import CHART, REPOSITORY

OLD_TEXT, NEW_TEXT = "Text of an older release.", "How many pods to run."


def waiting_job(name, **workers):
    """Runs until the file `NAME.end` is on the volume."""
    script = f"until [ -e {name}.end ]; do sleep 0.2; done"
    return manifest("TrainJob", name, workers, custom={"command": ["sh", "-c", script]})


def end(job):
    (job.namespace.data / f"{job.name}.end").touch()
    return job.wait_for_phase("Succeeded")


def containers(job):
    return {
        (status["containerID"], "running" in status["state"])
        for pod in job.pods()
        for status in pod["status"]["containerStatuses"]
    }


def may(cluster, who, *what):
    try:
        return cluster.kubectl("auth", "can-i", f"--as={who}", *what).strip() == "yes"
    except CommandError as refusal:
        assert "error" not in refusal.stderr.lower()
        return False


def crd_text(cluster):
    return cluster.kubectl("get", "crd", "trainjobs.stoker.dev", "--output=json")


@pytest.fixture
def older_chart(tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "stoker")
    crd = chart / "files/crds/trainjobs.yaml"
    crd.write_text(crd.read_text().replace(NEW_TEXT, OLD_TEXT))
    return chart


@pytest.fixture
def home(cluster):
    """The operator's namespace."""
    with new_namespace(cluster, "operator") as namespace:
        yield namespace
    wait_for(lambda: not namespace.operator_pods(), "the operator to go")


@pytest.fixture
def team(cluster):
    with new_namespace(cluster, "team") as namespace:
        yield namespace


@pytest.mark.parametrize("mode", ["cluster-wide", "listed namespaces"])
def test_a_job_runs_on_through_an_upgrade_and_an_uninstall(cluster, home, team, older_chart, mode):
    values = {"watchNamespaces": [] if mode == "cluster-wide" else [team.name]}
    cluster.install(home.name, values, older_chart)
    assert OLD_TEXT in crd_text(cluster)
    operator = f"system:serviceaccount:{home.name}:stoker"
    assert may(cluster, operator, "create", "pods", "-n", "default") == (mode == "cluster-wide")
    assert not may(cluster, operator, "get", "secrets", "-n", team.name)

    job = team.apply(waiting_job("long", nodes=2))
    job.wait(lambda status: status.get("nodes") == 2, "both pods")
    before, old_operators = containers(job), {p["metadata"]["uid"] for p in home.operator_pods()}

    greeting = {"name": "GREETING", "value": "from $(HOME)"}
    cluster.install(home.name, values | {"workers": {"env": [greeting]}})
    assert OLD_TEXT not in crd_text(cluster)
    wait_for(
        lambda: not old_operators & {pod["metadata"]["uid"] for pod in home.operator_pods()},
        "the old operators to go",
    )
    later = team.apply(waiting_job("later"))
    end(later)
    assert greeting in later.pods()[0]["spec"]["containers"][0]["env"]
    assert containers(job) == before

    cluster.helm("uninstall", "stoker", f"--namespace={home.name}")
    wait_for(lambda: not home.operator_pods(), "the operator to go")
    assert job.status()["phase"] == "Running"
    assert containers(job) == before

    cluster.install(home.name, values | {"operator": {"replicas": 1}})
    status = end(job)
    assert (status["restarts"], status["run"]["attempt"]) == (0, 1)


def test_kubectl_alone_installs_it(cluster, team):
    text = (REPOSITORY / "deploy/stoker.yaml").read_text()
    text = re.sub(r"registry.example.com/stoker-(\w+):[\w.]+", lambda m: cluster.image(m[1]), text)
    cluster.kubectl("apply", "--server-side", "--force-conflicts", "-f", REPOSITORY / "crds")
    try:
        cluster.kubectl("apply", "--filename=-", stdin=text)
        end(team.apply(waiting_job("plain")))
    finally:
        cluster.kubectl("delete", "--filename=-", "--wait=false", stdin=text)


def test_the_built_in_roles_cover_jobs(cluster, installed):
    for role in ("view", "edit", "admin"):
        installed.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")

    def allowed(user, verb, *options):
        return may(cluster, user, verb, "trainjobs.stoker.dev", "-n", installed.name, *options)

    wait_for(lambda: allowed("admin", "create"), "the roles to be aggregated")
    assert allowed("view", "list")
    assert not allowed("view", "create")
    assert allowed("edit", "create")
    assert not allowed("edit", "patch", "--subresource=status")
