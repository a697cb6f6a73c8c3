"""docs/api.md, made from the schemas that the API server is given."""

import json
from collections.abc import Iterator

from stoker_api.base import API_VERSION, RULES_KEY, Immutable
from stoker_api.crd import Schema, schema_of
from stoker_api.jobs import KINDS, MAX_NAME_LENGTH

INTRODUCTION = f"""\
<!-- Generated from the models in stoker_api by `make generate`. Do not edit. -->

# API reference

Both kinds are namespaced, in `{API_VERSION}` and in the category `stoker`. A job's name has at
most {MAX_NAME_LENGTH} characters. `kubectl explain trjob.spec.workers` prints the same text.

A relative path starts at the first volume's mount path in a cluster, and at the current folder
under `stoker run`. Nothing under an immutable field can change once the job exists.
"""
BOUNDS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "minItems": "at least {} item(s)",
    "maxItems": "at most {} items",
}


def render() -> str:
    schemas = {name: schema_of(kind) for name, kind in KINDS.items()}
    shared = {part: _shared_fields(part, *schemas.values()) for part in ("spec", "status")}
    blocks = [INTRODUCTION]
    for name, schema in schemas.items():
        blocks.append(
            f"## {name}\n\n{schema['description']} Short name: `{KINDS[name].short_name}`.\n"
        )
        for part, common in shared.items():
            whole = schema["properties"][part]
            own = {key: field for key, field in whole["properties"].items() if key not in common}
            blocks += _sections(f"{name} ", part, whole | {"properties": own})
    blocks.append("## Both kinds\n")
    for part, common in shared.items():
        blocks += _sections("", part, {"properties": common})
    return "\n".join(blocks)


def _shared_fields(part: str, first: Schema, second: Schema) -> dict[str, Schema]:
    ours, theirs = (schema["properties"][part]["properties"] for schema in (first, second))
    return {name: field for name, field in ours.items() if theirs.get(name) == field}


def _sections(owner: str, path: str, schema: Schema) -> Iterator[str]:
    """A table of an object's fields, then the tables of the objects among them."""
    fields = schema.get("properties")
    if not fields:
        return
    lines = [
        f"### {owner}`{path}`",
        "",
        "| Field | Type | Default | Meaning |",
        "|---|---|---|---|",
    ]
    for name, field in fields.items():
        default = "required" if name in schema.get("required", []) else _default(field)
        cells = (f"`{name}`", _type(field), default, _meaning(field))
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    if rules := _rules(schema):
        lines += ["", "Rules:", "", *(f"- {_text(rule)}" for rule in rules)]
    yield "\n".join(lines) + "\n"
    for name, field in fields.items():
        suffix = "[]" if "items" in field else ""
        yield from _sections(owner, f"{path}.{name}{suffix}", field.get("items", field))


def _type(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if "items" in field:
        return f"list of {_type(field['items'])}"
    if "additionalProperties" in field:
        return f"map of {_type(field['additionalProperties'])}"
    if "x-kubernetes-int-or-string" in field:
        return "integer or string"
    return field.get("type", "number or string")


def _default(field: Schema) -> str:
    return "" if field.get("default", {}) == {} else f"`{json.dumps(field['default'])}`"


def _meaning(field: Schema) -> str:
    limits = [
        ("more than {}" if key == "minimum" and field.get("exclusiveMinimum") else text).format(
            field[key]
        )
        for key, text in BOUNDS.items()
        if key in field
    ]
    if field.get("exclusiveMaximum"):
        limits = [limit.replace("at most", "less than") for limit in limits]
    if "properties" not in field:
        limits += _rules(field)
    if vars(Immutable) in field.get(RULES_KEY, []):
        limits.append("immutable")
    note = f" ({'; '.join(limits)})" if limits else ""
    return _text(field.get("description", "") + note)


def _rules(schema: Schema) -> list[str]:
    messages = [rule["message"] for rule in schema.get(RULES_KEY, [])]
    return [message for message in messages if not message.endswith(Immutable.message)]


def _text(plain: str) -> str:
    """Keeps Markdown from taking `<name>` for a tag, outside code spans."""
    parts = plain.split("`")
    parts[::2] = [part.replace("<", "&lt;") for part in parts[::2]]
    return "`".join(parts)
