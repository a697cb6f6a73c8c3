"""Examples, the docs' manifests and generated files stay in step with the code."""

import re
import subprocess
import sys

import pytest

from stoker_api import manifests
from stoker_operator.kube.lasting_output import lost_output
from stoker_operator.kube.settings import Settings
from support.deploy import REPOSITORY, needs, shipped_manifests

JOBS = {name: text for name, text in shipped_manifests().items() if "stoker.dev/v" in text}
ONLY_FOR_LOCAL_RUNS = {"examples/demo/jobs.yaml", "examples/seq2seq/dates.yaml"}


@pytest.mark.parametrize("name", JOBS)
def test_a_shipped_job_is_valid(name, tmp_path):
    (tmp_path / "jobs.yaml").write_text(JOBS[name])
    assert manifests.load(tmp_path / "jobs.yaml")


@needs("helm")
def test_generated_files_are_current():
    command = [sys.executable, "-m", "tools.generate", "--check"]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_docs_link_only_to_files_that_exist():
    broken = [
        f"{page.name}: {target}"
        for page in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")]
        for target in re.findall(r"\]\(([^)#:\s]+)(?:#[^)]*)?\)", page.read_text())
        if not (page.parent / target).exists()
    ]
    assert broken == []


def test_every_example_for_a_cluster_has_an_output_that_lasts():
    settings = Settings(worker_image="worker:1")
    lost = {
        name
        for name in JOBS
        if name.startswith("examples/")
        and any(lost_output(job, settings) for job in manifests.load(REPOSITORY / name))
    }
    assert lost == ONLY_FOR_LOCAL_RUNS
