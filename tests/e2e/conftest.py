import pytest

from support.cluster.commands import CommandError
from support.cluster.kube import open_cluster
from support.cluster.namespace import Namespace, new_namespace


@pytest.fixture(scope="session")
def cluster():
    with open_cluster() as opened:
        yield opened


@pytest.fixture
def local(cluster):
    """The cluster's machinery, for tests that cut nodes off or reach into its network."""
    if cluster.local is None:
        pytest.skip("needs the project's own cluster")
    return cluster.local


@pytest.fixture(scope="session")
def installed(cluster):
    """A restricted namespace in which the chart is installed, and which alone it watches."""
    with new_namespace(cluster) as namespace:
        values = {"watchNamespaces": [namespace.name], "networkPolicy": {"enabled": True}}
        try:
            cluster.install(namespace.name, values)
        except CommandError as error:
            error.add_note(namespace.describe())
            raise
        yield namespace


@pytest.fixture
def namespace(installed):
    """That namespace, whose jobs are deleted after the test."""
    yield installed
    installed.delete_jobs()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Adds the jobs, pods, events and logs to the report of a failed test."""
    report = yield
    if report.failed and call.when != "teardown":
        used = {value for value in item.funcargs.values() if isinstance(value, Namespace)}
        report.sections += [(f"namespace {each.name}", each.describe()) for each in used]
    return report
