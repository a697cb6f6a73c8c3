"""A wheel, and an install from git, each run the demo's manifests far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.deploy import REPOSITORY
from support.inputs import real_model

PACKAGES = ("stoker_api", "stoker_operator", "stoker_agent", "stoker_worker", "stoker_cli")
# The demo itself, cut to a few seconds.
SHORT = {
    "workers.nodes": 1,
    "size.width": 32,
    "size.height": 32,
    "training.steps": 2,
    "evaluation.prompts": "[{text: a cat, steps: 1}]",
}


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def install(source, folder):
    """A new environment with Stoker from `source`. It borrows our libraries, not our Stoker."""
    venv.create(folder)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    # Python does not read the .pth files of a folder added this way: the editable install is one.
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-deps", "--no-build-isolation", "--ignore-installed")
    run(folder / "bin/python", "-m", "pip", "install", *options, source, cwd=folder)
    return site


def files_of(site):
    found = (path for package in PACKAGES for path in (site / package).rglob("*"))
    return {
        p.relative_to(site): p.read_bytes() for p in found if p.is_file() and p.suffix != ".pyc"
    }


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    options = ("--no-deps", "--no-build-isolation")
    run(sys.executable, "-m", "pip", "wheel", *options, REPOSITORY, cwd=folder)
    (wheel,) = folder.glob("stoker-*.whl")
    return folder / "venv", install(wheel, folder / "venv")


def test_a_wheel_runs_the_demos_manifests(from_wheel, tmp_path):
    for model in ("stabilityai/sd-vae-ft-mse", "google-t5/t5-small"):
        real_model(model)
    environment, site = from_wheel
    where = f"import {', '.join(PACKAGES)}; print(stoker_worker.__file__)"
    assert run(environment / "bin/python", "-c", where, cwd=tmp_path).startswith(str(site))

    demo = shutil.copytree(REPOSITORY / "examples/demo", tmp_path / "demo")
    overrides = [f"--set={field}={value}" for field, value in SHORT.items()]
    output = run(environment / "bin/stoker", "run", "jobs.yaml", "-o", "json", *overrides, cwd=demo)
    assert [job["status"]["phase"] for job in json.loads(output)["items"]] == ["Succeeded"] * 2
    assert list(demo.glob("runs/demo/samples/*/*.png"))


def test_an_install_from_git_has_the_wheels_files(from_wheel, tmp_path):
    """The working tree is committed to a new repository, under the project's own ignore rules."""
    git = ("git", f"--git-dir={tmp_path}/stoker.git", "-c", "user.name=test", "-c", "user.email=")
    run("git", "init", "--bare", "stoker.git", cwd=tmp_path)
    run(*git, "--work-tree=.", "add", "--all", cwd=REPOSITORY)
    run(*git, "--work-tree=.", "commit", "--no-gpg-sign", "--message=All", cwd=REPOSITORY)
    site = install(f"git+file://{tmp_path}/stoker.git", tmp_path / "venv")
    assert files_of(site) == files_of(from_wheel[1])
    assert "run" in run(tmp_path / "venv/bin/stoker", "--help", cwd=tmp_path)
