"""Inputs within the limits of size that crash llguidance, keep it busy, or make it allocate without end."""

import json


def ref_chain(length=1000):
    """Overflows the compiler's stack."""
    definitions = {
        f"d{index}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{index + 1}"}}}
        for index in range(length)
    }
    return {"$defs": definitions | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


HUGE_MULTIPLE = {"type": "integer", "multipleOf": 1073741824}
NESTED_REPEATS = "((a{1000}){1000}){1000}"


def many_properties(count=15000):
    return {"type": "object", "properties": {f"p{index}": {} for index in range(count)}}


def as_grammar(schema):
    return f"start: %json {json.dumps(schema)}"
