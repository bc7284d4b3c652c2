"""Inputs within the limits of size that crash a library, keep it busy, or make it allocate without end."""

import json
import shutil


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


# It behaves unless a message asks for trouble, so it passes the probes at load time.
TEMPLATE = (
    "{% for message in messages %}"
    "{% if 'loop' in message.content %}"
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    "{% elif 'allocate' in message.content %}{{ message.content * 10**9 }}"
    "{% elif 'recurse' in message.content %}{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"
    "{% endif %}{{ message.content }}{% endfor %}"
)


def with_files(adapter, folder, files):
    """A copy of an adapter with more files, given as text or as JSON values."""
    shutil.copytree(adapter, folder)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def exploding_tokenizer(model):
    """The model's tokenizer.json, with a normalizer that turns each "~" into a terabyte."""
    step = {"type": "Replace", "pattern": {"String": "~"}, "content": "~" * 1000}
    normalizer = {"type": "Sequence", "normalizers": [step] * 4}
    return json.loads((model / "tokenizer.json").read_text()) | {"normalizer": normalizer}
