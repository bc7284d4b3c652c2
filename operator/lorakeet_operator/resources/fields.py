"""What both resources are made of: the base model class, validated strings, metadata and conditions."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

from lorakeet.common import sources
from lorakeet_operator.resources import names

Json = dict[str, Any]


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, use_attribute_docstrings=True, frozen=True
    )

    def dump(self) -> Json:
        """The JSON form, with camelCase keys."""
        return self.model_dump(by_alias=True, exclude_none=True)


def rules(*checks: tuple[str, str]) -> Json:
    """CEL rules, each with the message of its failure. Only the API server runs them."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in checks]}


def _string(max_length: int, *checks: tuple[str, str]) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "maxLength": max_length} | rules(*checks))


def _matches(pattern: str, subject: str = "self") -> str:
    return f"{subject}.matches(r'^({pattern})$')"


def _quantity(pattern: str, examples: str) -> WithJsonSchema:
    # The pattern bounds the digits, so the second test need only find one that is not zero.
    rule = f"{_matches(pattern, 'string(self)')} && string(self).matches('[1-9]')"
    schema = {"x-kubernetes-int-or-string": True, "maxLength": 32}
    return WithJsonSchema(schema | rules((rule, f"write a quantity above zero, such as {examples}")))


_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DNS_NAME = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_REGISTRY = r"([A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?"
_IMAGE = rf"oci://{_REGISTRY}(/[a-z0-9][a-z0-9_.-]*)+(:{_WORD})?(@sha256:[0-9a-f]{{64}})?"
_ROOT = rf"hf://{_WORD}/{_WORD}(@[^/\s\pC]+)?|{_IMAGE}|(s3|gs|az)://{_WORD}|pvc://{_DNS_NAME}"

Name = Annotated[
    str,
    _string(253, (_matches(_DNS_NAME), "write an object's name: lower-case letters, digits, '-' and '.'")),
]
# These two stand in long lists, where a CEL rule would pass the API server's budget of cost.
Label = Annotated[str, WithJsonSchema({"type": "string", "maxLength": 63, "pattern": f"^{_DNS_LABEL}$"})]
LabelOrAll = Annotated[
    str, WithJsonSchema({"type": "string", "maxLength": 63, "pattern": rf"^(\*|{_DNS_LABEL})$"})
]
ServedName = Annotated[
    str,
    _string(
        253,
        (
            _matches(r"[A-Za-z0-9][A-Za-z0-9_.:/@+-]*"),
            "write letters, digits and _ . : / @ + -, and start with a letter or a digit",
        ),
    ),
]
ExtendedResource = Annotated[
    str, _string(253, (_matches(rf"{_DNS_NAME}/{_WORD}"), "write DOMAIN/NAME, such as nvidia.com/gpu"))
]
Source = Annotated[
    str,
    _string(
        sources.MAX_LENGTH,
        (_matches(rf"({_ROOT})(/\PC*)?"), f"write {sources.SYNTAX}"),
        ("!self.contains('/../') && !self.endsWith('/..')", "write the path without '..'"),
    ),
]
Revision = Annotated[
    str,
    _string(71, (_matches("blake3:[0-9a-f]{64}"), "write the revision that `lorakeet adapter check` prints")),
]
Cores = Annotated[
    str, BeforeValidator(str), _quantity(r"[0-9]{1,7}m|[0-9]{1,4}(\.[0-9]{1,3})?", '2, "1.5" or 500m')
]
Bytes = Annotated[
    str,
    BeforeValidator(str),
    _quantity(r"[0-9]{1,15}|[0-9]{1,6}(\.[0-9]{1,3})?([KMGT]i|[kMGT])", "512Mi or 8Gi"),
]
Opaque = Annotated[Json, WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})]
Count = Annotated[int, Field(ge=0, le=1000)]


class Reference(Model):
    name: Name
    """The name of an object in the same namespace."""


class Metadata(Model):
    name: str
    namespace: str
    uid: str = ""
    resource_version: int = 0
    generation: int = 1
    creation_timestamp: str = ""
    annotations: dict[str, str] = Field(default={})

    @property
    def refresh(self) -> str:
        """A hash of the refresh annotation's value, which may be too long to store in a status."""
        value = self.annotations.get(names.REFRESH_ANNOTATION)
        return "" if value is None else names.digest(value)


class Condition(Model):
    type: str
    """The condition's name."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """The cause, in one word."""
    message: str
    """The cause, and what to do about it."""
    observed_generation: int
    """The generation of the spec that it speaks of."""
    last_transition_time: Annotated[str, Field(json_schema_extra={"format": "date-time"})]
    """When `status` last changed."""


Conditions = Annotated[
    list[Condition],
    Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}),
]
