"""Builds the project's images from its Dockerfile with buildah, and needs no registry.

As a program it only fills buildah's cache, so that a later test run starts sooner.
"""

import ast
import fcntl
import hashlib
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

from support.cluster.commands import run, succeeds
from support.deploy import REPOSITORY

REGISTRY = "localhost"
PAUSE_IMAGE = f"{REGISTRY}/stoker-e2e-pause:1"
BASE_IMAGE = f"{REGISTRY}/stoker-e2e-base:bookworm"
TARGETS = ("operator", "worker")
BUILD_TIMEOUT = 3600


def build(layout):
    """Builds both images, their base and a pause image into an OCI layout. Returns its entries
    for them, and the tag."""
    with _alone():
        ids = _build_targets()
        tag = hashlib.sha256("".join(ids).encode()).hexdigest()[:12]
        images = {f"{REGISTRY}/stoker-{t}:{tag}": id_ for t, id_ in zip(TARGETS, ids, strict=True)}
        images |= {name: name for name in (PAUSE_IMAGE, BASE_IMAGE)}
        for name, image in images.items():
            _export(image, name, layout)
        entries = json.loads((layout / "index.json").read_text())["manifests"]
    return [entry for entry in entries if _name(entry) in images], tag


def load(layout, entries, socket):
    """Hands one node's containerd the images, sending only the layers that it lacks."""
    ctr = ["ctr", "--address", str(socket), "--namespace", "k8s.io"]
    present = set(run(*ctr, "content", "list", "--quiet").split())
    wanted = set()
    for entry in entries:
        manifest = json.loads((layout / _blob(entry["digest"])).read_text())
        wanted |= {part["digest"] for part in (entry, manifest["config"], *manifest["layers"])}
    named = [{**e, "annotations": {"io.containerd.image.name": _name(e)}} for e in entries]
    index = json.dumps({"schemaVersion": 2, "manifests": named}).encode()

    command = [*ctr, "images", "import", "-"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as importer,
        tarfile.open(fileobj=importer.stdin, mode="w|", bufsize=2**20, copybufsize=2**20) as tar,
    ):
        for digest in wanted - present:
            tar.add(layout / _blob(digest), _blob(digest))
        tar.add(layout / "oci-layout", "oci-layout")
        member = tarfile.TarInfo("index.json")
        member.size = len(index)
        tar.addfile(member, BytesIO(index))
    if importer.returncode:
        raise RuntimeError(f"containerd at {socket} did not take the images")


@contextmanager
def _alone():
    """Several test runs may share buildah's storage and one kept cluster's layout."""
    with open(Path(tempfile.gettempdir()) / "stoker-e2e-images.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _build_targets():
    _build_base()
    _build_pause()
    _build_stage("source")  # Both targets end with it: built apart, it is built once.
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_build_stage, TARGETS))


def _export(image, name, layout):
    """Adds an image to the layout, in under a second when only its last layer is new."""
    details = json.loads(run("buildah", "inspect", "--type=image", image))
    lower = details["OCIv1"]["rootfs"]["diff_ids"][:-1]
    if not all((layout / _blob(digest)).exists() for digest in lower):
        # buildah gzips every layer on every push to a layout, except one that it finds there
        # uncompressed. Only its `dir:` format writes layers that way.
        (layout / "blobs/sha256").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=layout) as folder:
            run("buildah", "push", "--disable-compression", image, f"dir:{folder}")
            for digest in set(lower):
                Path(folder, digest.removeprefix("sha256:")).replace(layout / _blob(digest))
    run("buildah", "push", image, f"oci:{layout}:{name}")


def _name(entry):
    return entry.get("annotations", {}).get("org.opencontainers.image.ref.name")


def _blob(digest):
    return "blobs/" + digest.replace(":", "/")


def _build_stage(target):
    name = f"{REGISTRY}/stoker-e2e-{target}:latest"
    run(
        *("buildah", "build", "--layers", "--isolation=chroot", "--pull-never"),
        f"--build-arg=BASE_IMAGE={BASE_IMAGE}",
        "--build-arg=SYSTEM_PACKAGES=",  # No test compiles anything.
        *_pip_options(),
        *("--target", target, "--tag", name, REPOSITORY),
        timeout=BUILD_TIMEOUT,
    )
    return run("buildah", "images", "--quiet", "--no-trunc", name).strip().removeprefix("sha256:")


def _pip_options():
    """Lets pip in the build find what pip finds on this machine, a CPU build of torch included."""
    lines = run(sys.executable, "-m", "pip", "config", "list").splitlines()
    settings = dict(line.split("=", 1) for line in lines)
    options = []
    for key in ("cert", "extra-index-url", "find-links", "index-url"):
        setting = settings.get(f":env:.{key}") or settings.get(f"global.{key}", "''")
        # A file: index may link to files anywhere, so it cannot be mounted.
        values = [v for v in ast.literal_eval(setting).split() if not v.startswith("file:")]
        if values:
            options.append(f"--build-arg=PIP_{key.upper().replace('-', '_')}={' '.join(values)}")
            options += [f"--volume={v}:{v}:ro" for v in values if Path(v).exists()]
    return options


def _build_base():
    if succeeds("buildah", "inspect", "--type=image", BASE_IMAGE):
        return
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder) / "root.tar"
        run(
            *("mmdebstrap", "--variant=apt", "--dpkgopt=force-unsafe-io"),
            "--include=python3,python3-venv,python-is-python3,ca-certificates",
            *("bookworm", root),
            timeout=BUILD_TIMEOUT,
        )
        _from_scratch(BASE_IMAGE, root)


def _build_pause():
    if not succeeds("buildah", "inspect", "--type=image", PAUSE_IMAGE):
        program = Path(shutil.which("catatonit")).resolve()
        _from_scratch(PAUSE_IMAGE, program, entrypoint=[f"/{program.name}", "-P"])


def _from_scratch(name, content, entrypoint=None):
    container = run("buildah", "from", "scratch").strip()
    run("buildah", "add", container, content, "/")
    if entrypoint:
        run("buildah", "config", "--entrypoint", json.dumps(entrypoint), container)
    run("buildah", "commit", "--rm", container, name)


if __name__ == "__main__":
    with _alone():
        _build_targets()
