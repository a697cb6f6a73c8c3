"""Gives each node a cgroup tree of its own, so that two kubelets can share one kernel."""

import contextlib
import os
import tempfile
from pathlib import Path

from support.cluster.commands import run

ROOT = Path("/sys/fs/cgroup")
RECORD = "cgroups.txt"


def enter_new():
    """Moves this process into new cgroups, recorded in the current folder for `remove`."""
    for parent in _parents():
        group = Path(tempfile.mkdtemp(prefix="stoker-e2e-", dir=parent))
        group.chmod(0o755)
        with open(RECORD, "a") as record:
            print(group, file=record)
        # Under cgroup v1, a new cpuset has no CPU and no memory until it is given some.
        for name in ("cpuset.cpus", "cpuset.mems"):
            if not _unified() and (parent / name).exists():
                (group / name).write_text((parent / name).read_text())
        (group / "cgroup.procs").write_text("0")


def mount_as_root():
    """In a new cgroup namespace, mounts /sys again with this process's cgroups at the top."""
    unified, hierarchies = _unified(), _hierarchies()
    run("umount", "--recursive", ROOT)
    run("mount", "-t", "sysfs", "sysfs", "/sys")
    if unified:
        run("mount", "-t", "cgroup2", "cgroup2", ROOT)
        # Under cgroup v2, only a group without processes can hand controllers down.
        (ROOT / "daemons").mkdir()
        (ROOT / "daemons/cgroup.procs").write_text("0")
        controllers = (ROOT / "cgroup.controllers").read_text().split()
        (ROOT / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in controllers))
        return
    run("mount", "-t", "tmpfs", "tmpfs", ROOT)
    for controllers, (folder, _) in hierarchies.items():
        folder.mkdir()
        if not controllers:
            run("mount", "-t", "cgroup2", "cgroup2", folder)
        else:
            options = f"none,{controllers}" if controllers.startswith("name=") else controllers
            run("mount", "-t", "cgroup", "-o", options, "cgroup", folder)


def remove(record):
    """Removes the recorded cgroups. False while some still hold a dying process."""
    groups = record.read_text().splitlines() if record.exists() else []
    for group in groups:
        for folder, _, _ in os.walk(group, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
    return not any(map(os.path.exists, groups))


def _unified():
    return (ROOT / "cgroup.controllers").exists()


def _parents():
    if _unified():
        return [ROOT]
    # Nested under the caller's own groups, pods stay within the caller's limits.
    return [folder / path.lstrip("/") for folder, path in _hierarchies().values()]


def _hierarchies():
    """For each mounted v1 hierarchy: its controllers -> its mount point and our path in it."""
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        folder = ROOT / (controllers.removeprefix("name=") or "unified")
        if folder.is_dir():
            found[controllers] = folder, path
    return found
