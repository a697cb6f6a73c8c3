"""The CustomResourceDefinitions, made from the models. `python -m stoker_api.crd` writes them."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic.json_schema import JsonSchemaValue as Schema

from stoker_api.base import GROUP, RULES_KEY, VERSION, Immutable, Rule
from stoker_api.jobs import KINDS, Job

_COLUMNS = [
    ("Phase", "string", ".status.phase", 0),
    ("Progress", "integer", ".status.progress.percent", 0),
    ("Rate", "string", ".status.progress.rate", 0),
    ("ETA", "string", ".status.progress.eta", 0),
    ("Nodes", "integer", ".spec.workers.nodes", 0),
    ("Restarts", "integer", ".status.restarts", 0),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    ("Reason", "string", ".status.reason", 1),
    ("Message", "string", ".status.message", 1),
]


def render() -> dict[str, str]:
    """Each CRD's YAML, by file name."""
    header = "# Generated from the models in stoker_api by `make crds`. Do not edit.\n"
    return {f"{kind.plural}.yaml": header + _dump(definition(kind)) for kind in KINDS.values()}


def _column(name: str, type_: str, path: str, priority: int) -> dict[str, Any]:
    # The server drops a priority of 0, and would then see a conflict in every server-side apply.
    column: dict[str, Any] = {"name": name, "type": type_, "jsonPath": path}
    return column | {"priority": priority} if priority else column


def _dump(document: dict[str, Any]) -> str:
    unshared = json.loads(json.dumps(document))  # or YAML would write anchors
    return yaml.safe_dump(unshared, sort_keys=False, width=100)


def definition(kind: type[Job]) -> dict[str, Any]:
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [_column(*column) for column in _COLUMNS],
        "schema": {"openAPIV3Schema": schema_of(kind)},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind.__name__,
                "plural": kind.plural,
                "singular": kind.__name__.lower(),
                "shortNames": [kind.short_name],
                "categories": ["stoker"],
            },
            "versions": [version],
        },
    }


@cache
def schema_of(kind: type[Job]) -> Schema:
    """The kind's JSON schema, in the structural subset that the API server takes."""
    raw = kind.model_json_schema()
    schema = _structural(raw, raw.pop("$defs"))
    schema["properties"] |= {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
    }
    schema["required"] = ["spec"]
    return schema


def _structural(node: Schema, definitions: dict[str, Schema]) -> Schema:
    node = _flatten(node, definitions)
    node.pop("title", None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if node.get("default") in (None, []):
        node.pop("default", None)
    for exclusive, bound in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")]:
        if exclusive in node:
            node |= {bound: node[exclusive], exclusive: True}
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)

    values = node.pop("additionalProperties", None)
    node.pop("propertyNames", None)
    if "properties" in node:
        _convert_properties(node, definitions)
    elif values is True:
        node["x-kubernetes-preserve-unknown-fields"] = True
    elif values:
        node["additionalProperties"] = _structural(values, definitions)
    return node


def _convert_properties(node: Schema, definitions: dict[str, Schema]) -> None:
    node["properties"] = {
        name: _structural(child, definitions) for name, child in node["properties"].items()
    }
    if "default" in node:
        # Spelt out, since the server checks a default by the rules before it fills in its fields.
        children = node["properties"].items()
        node["default"] = {name: child["default"] for name, child in children if "default" in child}
    for name, child in node["properties"].items():
        # The server skips a field's own transition rule when either side lacks the field.
        optional = name not in node.get("required", []) and "default" not in child
        if optional and vars(Immutable) in child.get(RULES_KEY, []):
            rule = f"has(self.{name}) == has(oldSelf.{name})"
            Rule(rule, f"{name} {Immutable.message}").add_to(node)


def _flatten(node: Schema, definitions: dict[str, Schema]) -> Schema:
    """Inline a reference, `X | None` or `int | str`, keeping the rules of both levels."""
    outer = dict(node)
    if "$ref" in outer:
        inner = definitions[outer.pop("$ref").rpartition("/")[2]]
    elif "anyOf" in outer:
        options = [option for option in outer.pop("anyOf") if option.get("type") != "null"]
        inner = options[0] if len(options) == 1 else _int_or_string(options)
    else:
        return outer
    inner = _flatten(inner, definitions)
    rules = [dict(rule) for level in (inner, outer) for rule in level.get(RULES_KEY, [])]
    return inner | outer | ({RULES_KEY: rules} if rules else {})


def _int_or_string(options: list[Schema]) -> Schema:
    if sorted(option.get("type", "") for option in options) != ["integer", "string"]:
        raise TypeError(f"a CRD cannot type this union: {options}")
    limits = {key: value for option in options for key, value in option.items() if key != "type"}
    return limits | {"x-kubernetes-int-or-string": True}


if __name__ == "__main__":
    for file_name, text in render().items():
        (Path(__file__).parents[1] / file_name).write_text(text)
