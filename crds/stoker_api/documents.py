"""Reads YAML and JSON as kubectl does, in bounded time and memory."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml

DEEPEST = 64
TOO_DEEP = f"it is nested more than {DEEPEST} levels deep"
# The API server takes no object above 3 MiB.
_MOST_BYTES = 4 * 2**20
_BYTES_PER_VALUE = 16  # beside its text, since many small values take long too
_TOO_LARGE = "it is too large for a manifest: the limit is 4 MiB, with any aliases written out"


class Unreadable(ValueError):
    """The message says why, without naming the file."""


def _number(loader: Any, node: yaml.ScalarNode) -> Any:
    return (
        node.value
        if ":" in node.value
        else yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
    )


class _KubectlLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """YAML as kubectl reads it: `1e-4` is a number, while a date and `12:30` are text."""

    yaml_constructors: ClassVar = yaml.SafeLoader.yaml_constructors | {
        "tag:yaml.org,2002:timestamp": yaml.SafeLoader.construct_yaml_str,
        "tag:yaml.org,2002:int": _number,
        "tag:yaml.org,2002:float": _number,
    }


_KubectlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


def read_file(path: Path) -> list[Any]:
    """The file's documents, without empty ones."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise Unreadable(error.strerror) from None
    if len(data) > _MOST_BYTES:
        raise Unreadable(_TOO_LARGE)
    # JSON may be indented with tabs, which YAML forbids.
    documents = [_read_json(data)] if path.suffix == ".json" else read_yaml(data)
    return [document for document in documents if document is not None]


def read_yaml(data: bytes | str) -> list[Any]:
    try:
        _measure(yaml.parse(data, _KubectlLoader))
        return list(yaml.load_all(data, _KubectlLoader))
    except Unreadable:
        raise
    except yaml.MarkedYAMLError as error:
        raise Unreadable(f"not valid YAML: {error.problem}{_place(error, data)}") from None
    except (yaml.YAMLError, ValueError, LookupError) as error:  # as for `!!bool perhaps`
        raise Unreadable(f"not valid YAML: {' '.join(str(error).split())}") from None


def _place(error: yaml.MarkedYAMLError, data: bytes | str) -> str:
    """With the line itself, in which a tab or a no-break space then shows."""
    if (mark := error.problem_mark) is None:
        return ""
    text = data if isinstance(data, str) else data.decode(errors="replace")
    line = "".join(text.splitlines()[mark.line : mark.line + 1])
    return f" at line {mark.line + 1}, column {mark.column + 1}: {line[:100]!r}"


def _read_json(data: bytes) -> Any:
    try:
        document = json.loads(data)
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None
    except ValueError as error:
        raise Unreadable(f"not valid JSON: {error}") from None
    level, size = [document], 0
    for _ in range(DEEPEST + 1):
        size += len(level) * _BYTES_PER_VALUE
        if size > _MOST_BYTES:
            raise Unreadable(_TOO_LARGE)
        parents = (one for one in level if isinstance(one, dict | list))
        level = [c for one in parents for c in (one.values() if isinstance(one, dict) else one)]
    if level:
        raise Unreadable(TOO_DEEP)
    return document


@dataclass
class _Extent:
    """What a value comes to once its aliases are written out."""

    size: int = _BYTES_PER_VALUE
    depth: int = 0
    is_open: bool = False


def _measure(events: Iterator[yaml.Event]) -> None:
    """From the parser's events, before anything is built: building recurses and follows aliases."""
    anchors: dict[str | None, _Extent] = {}
    parents, total = [_Extent()], 0
    for event in events:
        if isinstance(event, yaml.AliasEvent):
            extent = anchors.get(event.anchor, _Extent())
            if extent.is_open:
                raise Unreadable(f"the anchor &{event.anchor} holds itself")
            total += extent.size
        elif isinstance(event, yaml.NodeEvent):
            size = _BYTES_PER_VALUE + len(getattr(event, "value", ""))
            extent = _Extent(size, is_open=isinstance(event, yaml.CollectionStartEvent))
            anchors[event.anchor] = extent
            total += size
        elif isinstance(event, yaml.CollectionEndEvent):
            extent = parents.pop()
            extent.is_open = False
        else:
            continue
        if total > _MOST_BYTES:
            raise Unreadable(_TOO_LARGE)
        if len(parents) + extent.depth > DEEPEST:
            raise Unreadable(TOO_DEEP)
        if extent.is_open:
            parents.append(extent)
        else:
            parents[-1].size += extent.size
            parents[-1].depth = max(parents[-1].depth, extent.depth + 1)
