"""Reads manifests as kubectl does, and checks them as the API server does."""

import difflib
import json
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from stoker_api import documents
from stoker_api.base import API_VERSION, RULES_KEY
from stoker_api.crd import Schema, schema_of
from stoker_api.jobs import KINDS, Job

_MOST_LINES = 40
_LONGEST_LINE = 600


class ManifestError(ValueError):
    """A manifest that the API server would refuse. The message names each field at fault.

    It quotes the manifest, so it is kept short, and free of whatever could steer a terminal.
    """

    def __init__(self, *lines: str) -> None:
        self.lines = lines
        shown = [_printable(line) for line in lines[:_MOST_LINES]]
        if len(lines) > _MOST_LINES:
            shown.append(f"... and {len(lines) - _MOST_LINES} more lines")
        super().__init__("\n".join(shown))


def _printable(line: str) -> str:
    if len(line) > _LONGEST_LINE:
        line = f"{line[: _LONGEST_LINE // 2]}...{line[-_LONGEST_LINE // 2 :]}"
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


def load(*paths: Path, overrides: Sequence[str] = ()) -> list[Job]:
    """The jobs in these files, after `field.path=value` overrides. Other kinds are passed over."""
    found = [(path, document) for path in paths for document in read(path) if _is_ours(document)]
    if not found:
        names = ", ".join(map(str, paths))
        raise ManifestError(f"{names}: there is no EncodeJob or TrainJob of {API_VERSION} here")
    for override in overrides:
        apply_override([document for _, document in found], override)
    jobs, refusals = [], []
    for path, document in found:
        try:
            jobs.append(parse(document))
        except ManifestError as error:
            refusals += [f"{path}: {error.lines[0]}", *error.lines[1:]]
    if refusals:
        raise ManifestError(*refusals)
    return jobs


def read(path: Path) -> list[dict[str, Any]]:
    """Every object in a YAML or JSON file, unchecked."""
    try:
        found = [item for document in documents.read_file(path) for item in _unlisted(document)]
    except documents.Unreadable as error:
        raise ManifestError(f"{path}: {error}") from None
    if not all(isinstance(item, dict) for item in found):
        raise ManifestError(
            f"{path}: each document, and each item of a List, must be an object with apiVersion "
            "and kind"
        )
    return found


def parse(document: dict[str, Any]) -> Job:
    """Check one job against its schema and its CEL rules."""
    kind = KINDS.get(str(document.get("kind")))
    if kind is None or document.get("apiVersion") != API_VERSION:
        raise ManifestError(
            f"kind {document.get('kind')!r} of apiVersion {document.get('apiVersion')!r} is "
            f"unknown: use EncodeJob or TrainJob of {API_VERSION}"
        )
    schema = schema_of(kind)
    try:
        # Strict JSON mode coerces no more than the server does: "3" is not a count.
        text = json.dumps(_as_stored(document, schema), default=repr)
        job = kind.model_validate_json(text, strict=True, by_name=False)
        problems = list(_broken_rules(schema, job.to_dict(), ""))
        if template := job.spec.workers.pod_template:
            problems += [f"spec.workers.podTemplate.{key}" for key in template.ineffective_keys()]
    except ValidationError as error:
        # Looking for a similar name takes time, so only for the problems that will be shown.
        problems = [
            _describe(problem, schema if number < _MOST_LINES else {})
            for number, problem in enumerate(error.errors(include_url=False))
        ]
    except (TypeError, ValueError) as error:
        problems = [f"JSON cannot hold it: {error}"]
    if problems:
        metadata = document.get("metadata")
        name = metadata.get("name") if isinstance(metadata, dict) else None
        raise ManifestError(f"{kind.__name__} {name!r} is invalid:", *(f"  {p}" for p in problems))
    return job


def apply_override(jobs: list[dict[str, Any]], override: str) -> None:
    """Set `spec.workers.nodes=2`, or just `workers.nodes=2`, in each job that has the field."""
    field, equals, text = override.partition("=")
    keys = re.sub(r"\[(\d+)\]", r".\1", field).split(".")
    if not equals or not all(keys):
        raise ManifestError(f"--set {override!r}: write it as field.path=value")
    if len(keys) > documents.DEEPEST:
        raise ManifestError(f"--set {override!r}: {documents.TOO_DEEP}")
    if keys[0] not in ("spec", "metadata"):
        keys.insert(0, "spec")
    for job in [job for job in jobs if _field_schema(job, keys) is not None] or jobs:
        is_text = (_field_schema(job, keys) or {}).get("type") == "string" and text != "null"
        try:
            [value] = [text] if is_text else documents.read_yaml(text) or [None]
            _assign(job, keys, value)
        except (IndexError, TypeError, ValueError) as error:
            raise ManifestError(f"--set {override!r}: {error}") from None


def _unlisted(document: Any) -> list[Any]:
    if not isinstance(document, dict) or document.get("kind") != "List":
        return [document]
    items = document.get("items") or []
    return [one for item in items for one in _unlisted(item)] if isinstance(items, list) else [None]


def _is_ours(document: dict[str, Any]) -> bool:
    # A job with a mistyped version or kind is ours too, so that it is refused and not skipped.
    version = str(document.get("apiVersion"))
    return "stoker" in version or (str(document.get("kind")) in KINDS and "kubeflow" not in version)


def _assign(node: Any, keys: list[str], value: Any) -> None:
    key: Any = int(keys[0]) if isinstance(node, list) else keys[0]
    if len(keys) == 1:
        node[key] = value
        return
    if isinstance(node, dict) and node.get(key) is None:
        node[key] = {}
    _assign(node[key], keys[1:], value)


def _field_schema(job: dict[str, Any], keys: Sequence[str]) -> Schema | None:
    kind = KINDS.get(str(job.get("kind")))
    return _descend(schema_of(kind), keys) if kind else None


def _descend(schema: Schema, keys: Sequence[str | int]) -> Schema | None:
    for key in keys:
        child = schema.get("properties", {}).get(key)
        child = child or schema.get("items") or schema.get("additionalProperties")
        if child is None:
            return None
        schema = child
    return schema


def _children(value: Any, schema: Schema) -> Iterator[tuple[Any, Any, Schema]]:
    """A value's fields or items, each with its key and its schema."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield key, child, _descend(schema, [key]) or {}


def _as_stored(value: Any, schema: Schema) -> Any:
    """The server drops a null field, except inside a structure that it passes on as it is, and
    takes `500.0` or `1e4` for a count."""
    is_count = schema.get("type") == "integer" or "x-kubernetes-int-or-string" in schema
    if is_count and isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list):
        return [_as_stored(item, inner) for _, item, inner in _children(value, schema)]
    if isinstance(value, dict):
        return {
            key: _as_stored(child, inner)
            for key, child, inner in _children(value, schema)
            if child is not None or not inner
        }
    return value


def _describe(problem: ErrorDetails, schema: Schema) -> str:
    *parents, last = problem["loc"] or ("",)
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in problem["loc"])
    if problem["type"] != "extra_forbidden":
        return f"{path[1:]}: {problem['msg']}"
    known = (_descend(schema, parents) or {}).get("properties", {})
    if parents[-1:] == ["podTemplate"] and not difflib.get_close_matches(str(last), known):
        return f"{path[1:]}: unknown field; a pod's fields go under podTemplate.spec"
    close = difflib.get_close_matches(str(last), known, n=1)
    return f"{path[1:]}: unknown field" + (f"; did you mean {close[0]}?" if close else "")


def _broken_rules(schema: Schema, value: Any, path: str) -> Iterator[str]:
    for rule in schema.get(RULES_KEY, []):
        # Rules about changes apply only to updates.
        if "oldSelf" not in rule["rule"] and not _holds(rule["rule"], value):
            yield f"{path[1:]}: {rule['message']}" if path else rule["message"]
    for key, child, inner in _children(value, schema):
        step = f"[{key}]" if isinstance(key, int) else f".{key}"
        yield from _broken_rules(inner, child, path + step)


def _holds(rule: str, value: Any) -> bool:
    # As on the server, a rule that ends in an error is broken.
    return _program(rule).eval(data={"self": value}).value() is True


@cache
def _program(rule: str) -> Any:
    return _environment().compile(rule)


@cache
def _environment() -> Any:
    from cel_expr_python import cel  # the operator's image does without it

    return cel.NewEnv(variables={"self": cel.Type.DYN})
