"""The building blocks of the API's models: naming, CEL rules and immutability."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, GetJsonSchemaHandler
from pydantic.alias_generators import to_camel
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

GROUP = "stoker.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
# On a TrainJob that `stoker rerun` made: its forerunner's `status.run.datasets`, as JSON.
DATASETS_ANNOTATION = f"{GROUP}/datasets"
RULES_KEY = "x-kubernetes-validations"


@dataclass(frozen=True)
class Rule:
    """A CEL rule, run by the API server and by `manifests.load` alike.

    Put it in a field's `Annotated[...]` or in a model's `rules`. It sees camelCase names, with
    defaults filled in and unset optional fields absent: test those with `has(self.name)`.
    """

    rule: str
    message: str

    def add_to(self, schema: JsonSchemaValue) -> None:
        schema[RULES_KEY] = [*schema.get(RULES_KEY, []), vars(self).copy()]

    def __get_pydantic_json_schema__(
        self, core: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        schema = dict(handler(core))
        self.add_to(schema)
        return schema


# For `Annotated[...]`. On an optional field it also forbids adding or removing the field.
Immutable = Rule("self == oldSelf", "cannot be changed, since it defines the job's result")

# The API server refuses rules over strings and lists whose size has no bound.
Name = Annotated[str, Field(min_length=1, max_length=253)]
Location = Annotated[str, Field(min_length=1, max_length=4096)]
OutputLocation = Annotated[
    Location,
    Rule(
        "!self.startsWith('hf://')",
        "cannot be on the hub, which is only read: give a folder, s3://, gs:// or az://",
    ),
]
# A Kubernetes structure that we pass on as it is.
FreeForm = dict[str, Any]


class Model(BaseModel):
    """A part of a manifest. The docstring under each field is its `kubectl explain` text."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,  # a command builds only the kinds that it meets
    )
    rules: ClassVar[tuple[Rule, ...]] = ()

    @classmethod
    def __get_pydantic_json_schema__(
        cls, core: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        schema = handler(core)
        definition = handler.resolve_ref_schema(schema)
        definition.pop(RULES_KEY, None)  # this runs once for each use of the model
        for ancestor in reversed(cls.__mro__):
            for rule in vars(ancestor).get("rules", ()):
                rule.add_to(definition)
        return schema

    def to_dict(self) -> dict[str, Any]:
        """As the API server holds it: camelCase, with defaults, without unset fields."""
        return self.model_dump(mode="json", exclude_none=True)
