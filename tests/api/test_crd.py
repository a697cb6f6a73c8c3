from pathlib import Path

import pytest

from stoker_api import crd
from stoker_api.jobs import KINDS

CRDS = Path(__file__).parents[2] / "crds"


def fields(schema, path=""):
    inner = schema.get("items") or schema.get("additionalProperties")
    if inner:
        yield from fields(inner, path)
    for name, child in schema.get("properties", {}).items():
        yield f"{path}.{name}", child
        yield from fields(child, f"{path}.{name}")


def test_the_yaml_is_up_to_date():
    committed = {file.name: file.read_text() for file in CRDS.glob("*.yaml")}
    assert committed == crd.render(), "run `make crds`"


@pytest.mark.parametrize("kind", KINDS.values())
def test_every_field_is_typed_and_explained(kind):
    for path, field in fields(crd.schema_of(kind)):
        # No type means "a number or a word". The cluster tests show that this one takes no other.
        is_typed = "type" in field or "x-kubernetes-int-or-string" in field
        assert is_typed or path == ".spec.video.fps", path
        assert field.get("description") or path in (".apiVersion", ".kind", ".metadata"), path
