"""Reads callers' JSON schemas, and rewrites them into what llguidance can enforce."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lorakeet.api import limits
from lorakeet.api.errors import ApiError

Schema = dict[str, Any]

ANY_TYPE = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}

_DEFINITIONS = ("$defs", "definitions")
_DEFINITION_REF = re.compile(r"#/(\$defs|definitions)/([^/~%]+)")
_SCHEMA_MAPS = ("properties", "patternProperties", *_DEFINITIONS)
_VALUES = ("const", "enum", "default", "examples")
_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", *_DEFINITIONS}
)

_LARGEST_BOUND = 9 * 10**18
"""llguidance holds a bound as a float and then as an int64, which the limits of an int64 overflow."""
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_SIZE_BOUNDS = ("maxLength", "maxItems")

# Pydantic's own formats. The first are met by any string.
_FREE_FORMATS = ("path", "file-path", "directory-path", "binary", "password")
_UUID_FORMAT = re.compile(r"uuid([1-8])")
_UUID_PATTERN = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_REGEX_PART = re.compile(r"(?P<beyond_regular>\(\?<?[=!]|\\[1-9bBk])|\\.", re.DOTALL)


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def check_limits(schema: Schema, param: str) -> None:
    if len(compact(schema).encode()) > limits.SCHEMA_BYTES:
        raise ApiError(f"{param}: the schema is larger than {limits.SCHEMA_BYTES:,} bytes", param)
    if _depth(schema) > limits.SCHEMA_DEPTH:
        raise ApiError(f"{param}: the schema nests deeper than {limits.SCHEMA_DEPTH} levels", param)


def _depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def for_llguidance(root: Schema, strict: bool) -> Schema:
    """Whatever the result allows is valid under `root`, but for patterns that are dropped unless `strict`."""

    def rewrite(schema: Any) -> Any:
        if isinstance(schema, list):
            return [rewrite(each) for each in schema]
        if not isinstance(schema, dict):
            return schema
        result: Schema = {}
        for key, value in _in_known_keywords(schema, root).items():
            if key in _SCHEMA_MAPS and isinstance(value, dict):
                result[key] = {name: rewrite(each) for name, each in value.items()}
            elif key in _LOWER_BOUNDS and isinstance(value, int | float):
                result[key] = max(value, -_LARGEST_BOUND)
            elif key in _UPPER_BOUNDS and isinstance(value, int | float):
                result[key] = min(value, _LARGEST_BOUND)
            elif key in _SIZE_BOUNDS and isinstance(value, int):
                result[key] = min(value, 2**31 - 1)
            elif strict or key != "pattern" or _is_regular(str(value)):
                result[key] = value if key in _VALUES else rewrite(value)
        return result

    rewritten: Schema = rewrite(root)
    return rewritten


def _is_regular(pattern: str) -> bool:
    """llguidance has no lookarounds, word boundaries or backreferences."""
    return not any(part.lastgroup for part in _REGEX_PART.finditer(pattern))


def _in_known_keywords(schema: Schema, root: Schema) -> Schema:
    """Says what Pydantic writes in keywords that llguidance has."""
    schema = dict(schema)
    if schema.get("format") in _FREE_FORMATS:
        del schema["format"]
    elif (version := _UUID_FORMAT.fullmatch(str(schema.get("format")))) and "pattern" not in schema:
        del schema["format"]
        schema["pattern"] = _UUID_PATTERN % version[1]
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    # A tag with a default is not required, but a union cannot be read without it.
    if isinstance(tag := _object(schema.get("discriminator")).get("propertyName"), str) and "oneOf" in schema:
        schema["oneOf"] = [{"allOf": [each, {"required": [tag]}]} for each in _list(schema["oneOf"])]
        schema.setdefault("type", "object")
    names = strings_of(resolved(schema.get("propertyNames"), root))
    if names is not None and schema.keys().isdisjoint(("properties", "patternProperties")):
        del schema["propertyNames"]
        # As properties, each would hold a copy of the value's schema, and nested ones would multiply.
        pattern = f"^({'|'.join(map(_as_regex, names))})$"
        schema["patternProperties"] = {pattern: schema.get("additionalProperties", {})}
        schema["additionalProperties"] = False
    return schema


def _as_regex(text: str) -> str:
    return re.sub(r"\W", lambda character: rf"\x{{{ord(character[0]):x}}}", text)


def _object(value: object) -> Schema:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def keywords(schema: Schema) -> set[str]:
    """Those that constrain a value."""
    return schema.keys() - _ANNOTATIONS


def _target(ref: object, root: Schema) -> Schema | None:
    if not (found := _DEFINITION_REF.fullmatch(str(ref))):
        return None
    target = _object(root.get(found[1])).get(found[2])
    return target if isinstance(target, dict) else None


def resolved(schema: object, root: Schema) -> Schema:
    """The definition that the schema names, if it does nothing else. Otherwise the schema itself."""
    schema = {"not": {}} if schema is False else _object(schema)
    target = _target(schema["$ref"], root) if keywords(schema) == {"$ref"} else None
    return schema if target is None else target


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """The members of a plain union, or else the one schema."""
    schema = resolved(schema, root)
    if keywords(schema) == {"anyOf"} and (members := _list(schema["anyOf"])):
        return [resolved(member, root) for member in members]
    if keywords(schema) == {"type"} and (names := _list(schema["type"])):
        return [{"type": name} for name in names]
    return [schema]


def is_just(schema: Schema, type: str) -> bool:
    """Whether it allows every value of this type, and nothing else."""
    return keywords(schema) == {"type"} and schema["type"] == type


def strings_of(schema: Schema) -> list[str] | None:
    """The strings that it lists, if that is all it does."""
    if schema.get("type", "string") != "string" or keywords(schema) - {"type"} not in ({"enum"}, {"const"}):
        return None
    values = _list(schema["enum"]) if "enum" in schema else [schema["const"]]
    return values if values and all(isinstance(value, str) for value in values) else None


def types(schema: object, root: Schema) -> frozenset[str]:
    """The JSON types that a value may have."""
    found: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        each = _object(each)
        if "type" in each:
            found.update(map(str, _list(each["type"]) or [each["type"]]))
        elif "enum" in each or "const" in each:
            values = _list(each.get("enum")) or [each.get("const")]
            found.update(_TYPE_OF.get(type(value), "null") for value in values)
        elif members := [member for key in ("anyOf", "oneOf", "allOf") for member in _list(each.get(key))]:
            pending += members
        elif (target := _target(each.get("$ref"), root)) is not None:
            pending.append(target)
        else:
            return ANY_TYPE
    return frozenset(found)


def parameter_types(root: Schema) -> dict[str, frozenset[str]]:
    properties = _object(resolved(root, root).get("properties"))
    return {name: types(schema, root) for name, schema in properties.items()}


@dataclass(frozen=True)
class Field:
    name: str
    schema: object
    required: bool


_FIELD_NAME = re.compile(r"[\w.$-]{1,128}")
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


def fields(schema: Schema) -> list[Field] | None:
    """The properties of an object that is just those, whose names need no quotes. Otherwise None."""
    properties, required = schema.get("properties"), _list(schema.get("required"))
    if not isinstance(properties, dict) or not (
        properties or schema.get("additionalProperties", False) is False
    ):
        return None
    if schema.get("type") != "object" or keywords(schema) - _OBJECT_KEYWORDS:
        return None
    needed = set(map(str, required))
    if not needed <= properties.keys() or not all(map(_FIELD_NAME.fullmatch, properties)):
        return None
    return [Field(name, each, name in needed) for name, each in properties.items() if each is not False]


def can_be_split(root: Schema) -> bool:
    """Whether its parts can stand alone: every $ref in it names a definition."""
    return all(_target(ref, root) is not None for ref in _refs(root))


def standalone(schema: object, root: Schema) -> Schema:
    """A part of `root`, with the definitions that it needs."""
    result = {key: value for key, value in resolved(schema, {}).items() if key not in _DEFINITIONS}
    pending = list(_refs(result))
    while pending:
        _, section, name = pending.pop().split("/")
        if name not in result.setdefault(section, {}):
            result[section][name] = root[section][name]
            pending += _refs(root[section][name])
    return result


def _refs(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(value.get("$ref"), str):
            yield value["$ref"]
        value = list(value.values())
    for each in _list(value):
        yield from _refs(each)
