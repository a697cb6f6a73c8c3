"""Steps that provoke an error or follow its cure. Each takes a spec, and returns the next one."""

import copy
import shutil
from pathlib import Path


def changed(field, value):
    def step(spec):
        *parents, last = field.split(".")
        spec = section = copy.deepcopy(spec)
        for name in parents:
            section = section.setdefault(name, {})
        section[last] = value
        return spec

    return step


def write(path, data):
    def step(spec):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(data.encode() if isinstance(data, str) else data)
        return spec

    return step


def delete(pattern):
    def step(spec):
        paths = list(Path().glob(pattern))
        assert paths
        for path in paths:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        return spec

    return step
