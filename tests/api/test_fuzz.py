"""Generated schemas, regexes and chat templates. Each must give a right answer or a 400, and nothing else.

For a long run: FUZZ_EXAMPLES=5000 pytest tests/api/test_fuzz.py --timeout 0
"""

import asyncio
import collections
import functools
import json
import os
import re

import jsonschema
import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from lorakeet.api.errors import ApiError
from lorakeet.api.inference.preprocess import ModelLimits, prepare_request
from lorakeet.api.inference.protocols.chat import Chat
from lorakeet.api.text.config_cache import TextConfigCache
from lorakeet.common.errors import AdapterError
from lorakeet.engine.messages import AdapterRef
from tests.api.script import TOOLS, user

fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)

REGEX_PARTS = [
    *'ab/é🦜.|()[]^$*+?\\"\n',
    "{2}",
    "{1,40}",
    "(?i)",
    "(?:",
    r"\d",
    r"\w",
    r"\/",
    "[^a]",
    "a-z",
    "/ | /",
]
regexes = st.lists(st.sampled_from(REGEX_PARTS), max_size=6).map("".join)
numbers = st.sampled_from([0, 1, -1, 3, 40, 0.5, -(2**63), 2**63 - 1, 2**64, 1e308, 1e-300])
names = st.sampled_from(["a", "b", "", '"', "é\n", "$ref", "minimum"])
values = st.recursive(
    st.none() | st.booleans() | numbers | names,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
    max_leaves=4,
)


def keywords(inner):
    options = {
        "type": st.sampled_from(
            ["object", "array", "string", "integer", "number", "null", ["string", "null"]]
        ),
        "properties": st.dictionaries(names, inner, max_size=3),
        "patternProperties": st.dictionaries(regexes, inner, max_size=1),
        "required": st.lists(names, max_size=2, unique=True),
        "enum": st.lists(values, max_size=3),
        "const": values,
        "pattern": regexes,
        "format": st.sampled_from(["date", "uuid", "email", "other"]),
        "$ref": st.sampled_from(["#", "#/$defs/a", "#/properties/a"]),
        "$defs": st.dictionaries(names, inner, max_size=2),
        **dict.fromkeys(["items", "additionalProperties", "not"], inner),
        **dict.fromkeys(["anyOf", "allOf", "oneOf", "prefixItems"], st.lists(inner, max_size=3)),
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "multipleOf"], numbers),
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "maxProperties"], numbers),
    }
    entries = [st.tuples(st.just(name), value) for name, value in options.items()]
    wrong_type = st.tuples(st.sampled_from(sorted(options)), values)
    return st.lists(st.one_of(*entries, wrong_type), max_size=4).map(dict)


schemas = keywords(st.recursive(st.booleans() | keywords(st.just({})), keywords, max_leaves=8))


def constrained_text(server, outcomes, **form):
    """None if the request was refused, or the answer is unfinished."""
    body = {"prompt": "Hi", "max_tokens": 24, "seed": 0, "structured_outputs": form}
    response = server.http.post("/v1/completions", json=body)
    assert response.status_code in (200, 400), response.text
    outcome = response.json()["choices"][0]["finish_reason"] if response.is_success else "refused"
    outcomes[outcome] += 1
    return response.json()["choices"][0]["text"] if outcome == "stop" else None


def test_any_schema_gives_json_or_a_400(server):
    outcomes = collections.Counter()

    @fuzz
    @given(schemas)
    def send(schema):
        if (text := constrained_text(server, outcomes, json=schema)) is not None:
            json.loads(text)

    send()
    assert outcomes["stop"] and outcomes["refused"]


def test_any_regex_or_choice_gives_a_match_or_a_400(server):
    outcomes = collections.Counter()

    @fuzz
    @given(regexes, st.lists(regexes, min_size=1, max_size=3))
    def send(regex, choices):
        text = constrained_text(server, outcomes, regex=regex)
        # Python reads classes and anchors differently from Rust.
        if text is not None and not re.search(r"[\[^$]|\\[^/]|[*+?}][*+?{]|\(\?i", regex):
            assert re.fullmatch(regex, text)
        assert constrained_text(server, outcomes, choice=choices) in (*choices, None)

    send()
    assert outcomes["stop"] and outcomes["refused"]


OPTIONAL = {f"property{index}": {"type": "null"} for index in range(520)}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": OPTIONAL, "additionalProperties": False},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "integer", "minimum": 0, "maximum": 2**64 - 1},
        {"type": "array", "items": {"type": "integer", "exclusiveMinimum": -1.8e307}, "maxItems": 0},
        {"enum": [{"maximum": 2**62}], "properties": {"maximum": {"type": "integer"}}},
        {"enum": [f"value {index}" for index in range(10_000)]},
        {"enum": ["東京"], "description": "東" * 80_000},
        {"type": "string", "pattern": "^a$", "maxLength": 2**63 - 1},
    ],
    ids=range(8),
)
def test_large_schemas_within_the_limits_are_served(server, schema):
    body = {"prompt": "Hi", "max_tokens": 12_000, "seed": 0, "structured_outputs": {"json": schema}}
    response = server.http.post("/v1/completions", json=body)
    assert response.is_success, response.text
    jsonschema.validate(json.loads(response.json()["choices"][0]["text"]), schema)


@pytest.mark.parametrize("count", [2000, 16384])
def test_a_choice_among_thousands_of_strings_is_served(server, count):
    choices = [f"label {index}" for index in range(count)]
    assert constrained_text(server, collections.Counter(), choice=choices) in choices


expressions = st.recursive(
    st.sampled_from(
        ["messages", "messages[0]", "messages[-1].content", "tools", "x", "'a'", "3", "none", "range(9)", "f"]
    ),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                *(f"({{}} {operator} {{}})" for operator in ("+", "*", "~", "%", "in", "/", "**")),
                *(f"({{}} | {name})" for name in ("tojson", "length", "list", "first", "join", "center({})")),
                *("{}[{}]", "{}.__class__", "{}.pop()", "f({})", "raise_exception({})", "strftime_now({})"),
                *("({} * 10**11)", "'\\ud83d'", "[{}, {}]"),
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=4,
)
templates = st.recursive(
    st.builds("{{{{ {} }}}}".format, expressions) | st.sampled_from(["text", "{% break %}", "{{", "\0"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                "{1}{2}",
                "{{% for x in {0} %}}{1}{{% endfor %}}",
                "{{% if {0} %}}{1}{{% else %}}{2}{{% endif %}}",
                "{{% macro f(x) %}}{1}{{% endmacro %}}{2}",
                "{{% set x = {0} %}}{1}",
                "{{% include {0} %}}",
                "{{% if messages | length == 9 %}}{1}{{% endif %}}",
            ]
        ),
        expressions,
        inner,
        inner,
    ),
    max_leaves=5,
)


def test_any_chat_template_gives_a_prompt_or_a_refusal(model, tmp_path_factory):
    cache, outcomes = TextConfigCache(model, threads=1), collections.Counter()

    async def prepare(folder, body):
        text_config = await cache.of(AdapterRef(str(folder), str(folder)))
        work = functools.partial(
            prepare_request, body.request, bounds=ModelLimits(context=4096, vocabulary=259)
        )
        return await cache.run_in_worker(work, text_config, flow="", body_bytes=0)

    @fuzz
    @given(templates, st.sampled_from([1, 9]), st.sampled_from([[], TOOLS]))
    @example("{% if messages | length == 9 %}{{ '\\ud83d' }}{% endif %}", 9, [])
    def render(source, turns, tools):
        folder = tmp_path_factory.mktemp("template")
        (folder / "chat_template.jinja").write_text(
            "{% for m in messages %}{{ m.content }}{% endfor %}" + source
        )
        try:
            body = Chat(messages=user("Hi") * turns, tools=tools, tool_choice="none")
            assert asyncio.run(prepare(folder, body)).prompts[0].tokens
            outcomes["served"] += 1
        except AdapterError:
            outcomes["refused at load"] += 1
        except ApiError as error:
            assert error.status_code == 400
            outcomes["refused"] += 1

    render()
    assert len(outcomes) == 3 and not cache.problem()
