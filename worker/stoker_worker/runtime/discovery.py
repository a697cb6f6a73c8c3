"""Finds the classes of a package's files, so that adding one takes no list."""

import importlib
import pkgutil
from typing import Any


def classes_in(package: str, attribute: str) -> dict[str, Any]:
    """Those that set `attribute` themselves, by its value."""
    found = {}
    for file in pkgutil.iter_modules(importlib.import_module(package).__path__):
        module = importlib.import_module(f"{package}.{file.name}")
        for each in vars(module).values():
            if isinstance(each, type) and each.__module__ == module.__name__:
                found[vars(each).get(attribute)] = each
    return {name: each for name, each in found.items() if name}
