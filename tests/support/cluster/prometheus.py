"""A real Prometheus in the local cluster's network, with the configuration that the docs give."""

import json
import subprocess
from contextlib import contextmanager

import yaml

from stoker_operator.local.pod import free_port
from support.checks import wait_for
from support.cluster.commands import CommandError, run
from support.deploy import ALERTS, REPOSITORY


class Prometheus:
    def __init__(self, local, address):
        self._local = local
        self._url = f"http://{address}"

    def query(self, expression, start, end):
        """The series that have a value at some second between the two Unix times."""
        span = (f"--start={start:.0f}", f"--end={end:.0f}", "--step=1s")
        return self._ask("range", *span, self._url, expression)

    def now(self, expression):
        return self._ask("instant", self._url, expression)

    def _ask(self, *arguments):
        return json.loads(run(*self._local.inside("promtool", "query", "-o", "json", *arguments)))


@contextmanager
def watching(namespace, folder):
    """Scrapes the namespace's pods every second, from when the operator has been found."""
    local = namespace.cluster.local
    config = yaml.safe_load((REPOSITORY / "examples/monitoring/prometheus.yml").read_text())
    config["global"] |= {"scrape_interval": "1s", "evaluation_interval": "5s"}
    config["rule_files"] = [str(ALERTS)]
    config["scrape_configs"][0]["kubernetes_sd_configs"][0] |= {
        "kubeconfig_file": str(local.folder / "inside.kubeconfig"),
        "namespaces": {"names": [namespace.name]},
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = local.inside(
        *("prometheus", f"--web.listen-address={address}", "--config.file=prometheus.yml"),
        "--storage.tsdb.path=data",
    )
    prometheus = Prometheus(local, address)

    def found_the_operator():
        assert server.poll() is None, (folder / "prometheus.log").read_text()
        try:
            return prometheus.now("stoker_operator_leader == 1")
        except CommandError:
            return False

    with (
        open(folder / "prometheus.log", "w") as log,
        subprocess.Popen(command, cwd=folder, stderr=log) as server,
    ):
        try:
            wait_for(found_the_operator, "Prometheus to find the operator", interval=1)
            yield prometheus
        finally:
            server.kill()
