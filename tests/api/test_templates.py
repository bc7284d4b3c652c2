"""Chat templates: which are found, what probes learn of them, and that no part of a chat is lost."""

import asyncio
import itertools
import json
import pickle
import random
import re

import pytest
from transformers import AutoTokenizer

from lorakeet.api.bodies import Conversation
from lorakeet.api.errors import ApiError
from lorakeet.api.text import chat
from lorakeet.api.text.config_cache import TextConfigCache
from lorakeet.api.text.formats.registry import CALL_FORMATS
from lorakeet.api.text.probing import probe
from lorakeet.api.text.settings import TextSettings
from lorakeet.engine.messages import AdapterRef
from tests.support import tiny
from tests.support.chat_templates import AGENT_TEMPLATES, TEMPLATES
from tests.support.tokenizer_kinds import edit_json

SPECIAL_TOKENS = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
PROBED = {
    name: pickle.loads(pickle.dumps(probe(text, SPECIAL_TOKENS)))
    for name, text in (TEMPLATES | AGENT_TEMPLATES).items()
}
TOOL = {"type": "function", "function": {"name": "sky", "description": "The weather"}}


def render(name, messages, **options):
    template = PROBED.get(name) or probe(name, SPECIAL_TOKENS)
    conversation = Conversation(messages=messages, **options)
    variables = SPECIAL_TOKENS | conversation.chat_template_kwargs
    return chat.render(conversation, template, variables, CALL_FORMATS.get(template.call_format))


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(id, name="sky", **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(id, content):
    return turn("tool", content, tool_call_id=id)


def random_conversation(rng):
    """Every part holds a word of its own: `w`, a number and `_`."""
    words = (f"w{number}_" for number in itertools.count())
    messages = []
    for role in rng.choices(
        ["system", "developer", "user", "assistant", "tool", "calls"], k=rng.randint(1, 7)
    ):
        if role == "calls":
            calls = [
                call(f"call_{rng.random()}", next(words), a=next(words)) for _ in range(rng.randint(1, 3))
            ]
            messages.append(turn("assistant", rng.choice([None, "", next(words)]), tool_calls=calls))
            answered = rng.sample(calls, rng.choice([len(calls), len(calls), rng.randint(0, len(calls))]))
            messages += [result(rng.choice([each["id"], each["id"], None]), next(words)) for each in answered]
        else:
            parts = [{"type": "text", "text": next(words)} for _ in range(2)]
            messages.append(turn(role, rng.choice([f' "{next(words)}"\n', parts])))
    described = rng.choice([{}, {"description": "Helps"}])
    return messages, [{"function": {"name": next(words)} | described} for _ in range(rng.randint(0, 2))]


@pytest.mark.parametrize("name", [name for name in PROBED if name != "hermes_tool_use"])
def test_every_part_of_any_conversation_reaches_the_prompt(name):
    rng = random.Random(name)
    for _ in range(300 if name in TEMPLATES else 60):
        messages, tools = random_conversation(rng)
        prompt = render(name, messages, tools=tools)
        assert set(re.findall(r"w\d+_", prompt)) == set(re.findall(r"w\d+_", json.dumps([messages, tools])))
        assert "zq" not in prompt


HISTORY = [turn("user", " Hi "), turn("assistant", "Yes?"), turn("user", "Weather?")]
ROUND = [turn("assistant", "", tool_calls=[call("123456789", city="Oslo")]), result("123456789", "rain")]
SYSTEM = turn("system", "Be brief")


@pytest.mark.parametrize(
    ("name", "messages", "tools"),
    [
        *((name, HISTORY, None) for name in TEMPLATES if name not in ("smolvlm", "hermes_tool_use")),
        *((name, [SYSTEM, *HISTORY], None) for name in ("phi3", "r1_distill", "llama3_1", "mistral_nemo")),
        *((name, [*HISTORY, *ROUND], [TOOL]) for name in ("llama3_1", "mistral_nemo", "qwen", "glm")),
        ("chatml", [*HISTORY, turn("user", "Now"), SYSTEM, turn("tool", "rain")], None),
        ("qwen", [turn("developer", "Be kind"), *HISTORY], None),
        ("hermes_tool_use", HISTORY, [TOOL]),
    ],
)
def test_a_conversation_that_the_template_can_express_is_rendered_as_by_transformers(name, messages, tools):
    expected = tiny.byte_tokenizer().apply_chat_template(
        messages, tools=tools, chat_template=TEMPLATES[name], add_generation_prompt=True, tokenize=False
    )
    assert render(name, messages, tools=tools or []) == expected


ASK = turn("user", "Q")
TWO_CALLS = turn("assistant", "So", tool_calls=[call("a", x=1), call("b", "now")])
SKY, NOW = '{"name": "sky", "arguments": {"x": 1}}', '{"name": "now", "arguments": {}}'
AS_TEXT = (
    f"<user>Q<end><assistant>So\n\n{SKY}, {NOW}<end>"
    "<user>Result of now:\nnoon\n\nResult of sky:\nrain<end><assistant>"
)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("phi3", AS_TEXT),
        ("two_roles", AS_TEXT),
        ("gemma2", "<|im_start|>" + AS_TEXT),
        (
            "llama3_1",
            "<system><end><user>Q<end><assistant>So<end>"
            '<assistant>{"name": "sky", "parameters": {"x": 1}}<end>'
            '<ipython>"rain"<end><assistant>{"name": "now", "parameters": {}}<end><ipython>"noon"<end>'
            "<assistant>",
        ),
        (
            "r1_distill",
            '<user>Q<end><assistant>So<end><call>sky {"x": 1}<call>now {}<end><tool>noon<end><tool>rain<end>'
            "<assistant>",
        ),
    ],
)
def test_parallel_calls_with_text_become_turns_that_the_template_takes(name, expected):
    assert render(name, [ASK, TWO_CALLS, result("b", "noon"), result("a", "rain")]) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma2", "<|im_start|><user>A\n\nB\n\nQ<end><assistant>So<end><user>C\n\nQ<end><assistant>"),
        ("two_roles", "<user>A\n\nB\n\nQ<end><assistant>So<end><user>C\n\nQ<end><assistant>"),
        ("r1_distill", "A\n\nB<user>Q<end><assistant>So<end><user>C\n\nQ<end><assistant>"),
        (
            "mentions",
            "<system>A<end><system>B<end><user>Q<end><assistant>So<end><system>C<end><user>Q<end><assistant>",
        ),
    ],
)
def test_instructions_keep_their_place_in_the_conversation(name, expected):
    messages = [
        turn("system", "A"),
        turn("developer", "B"),
        ASK,
        turn("assistant", "So"),
        turn("system", "C"),
        ASK,
    ]
    assert render(name, messages) == expected


def test_a_template_that_marks_no_role_keeps_the_system_message_as_its_own_turn():
    template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    assert render(template, [SYSTEM, ASK]) == "Be brief<end>Q<end>"


def test_mistral_gets_ids_of_nine_characters_and_keeps_its_system_message_during_a_call():
    messages = [
        SYSTEM,
        ASK,
        turn("assistant", None, tool_calls=[call("call_1", x=1)]),
        result("call_1", "rain"),
    ]
    expected = re.escape(f"[INST]Be brief\n\nQ[/INST][TOOL_CALLS][{SKY}][RESULT ") + r"\w{9}\]rain<assistant>"
    assert re.fullmatch(expected, render("mistral_nemo", messages))


def test_tools_go_where_the_template_reads_them_or_in_front_of_the_first_message():
    function = json.dumps(TOOL["function"])
    assert render("phi4_mini", [ASK], tools=[TOOL]).startswith(
        f"<system><tools>[{function}]</tools><end><user>Q"
    )
    assert f":\n{function}\n\nBe brief<end><user>Q" in render("mentions", [SYSTEM, ASK], tools=[TOOL])


def test_a_tool_gets_the_empty_description_that_its_template_needs():
    assert render("hermes_tool_use", [ASK], tools=[{"function": {"name": "now"}}]).startswith("now: Answer")


def test_a_tool_that_the_template_fails_on_is_described_in_text():
    template = "{% for t in tools or [] %}{{ t.function.name + t.function.parameters.type }}{% endfor %}"
    prompt = render(
        template + TEMPLATES["chatml"], [ASK], tools=[{"function": {"name": "now", "parameters": {}}}]
    )
    assert prompt.startswith("<user>You can call these tools")
    assert '{"name": "now", "parameters": {}' in prompt


def test_the_format_of_calls_is_read_from_what_the_template_renders():
    found = {name: template.call_format for name, template in PROBED.items() if template.call_format}
    assert found == {
        "llama3_1": "llama3_json",
        "mistral_nemo": "mistral",
        "qwen": "hermes",
        "hermes_tool_use": "hermes",
        "qwen3": "hermes",
        "qwen3_5": "qwen3_xml",
        "gemma4": "gemma4",
        "gpt_oss": "harmony",
        "ministral3": "mistral_args",
        "smollm3": "hermes",
        "granite3_3": "granite",
        "olmo3": "olmo3",
        "olmo3_think": "olmo3",
        "llama3_2_pythonic": "pythonic",
    }


def test_a_rewritten_conversation_can_be_continued():
    prompt = render("gemma2", [SYSTEM, ASK, turn("assistant", "So")], continue_final_message=True)
    assert prompt == "<|im_start|><user>Be brief\n\nQ<end><assistant>So"


def test_a_template_may_cut_earlier_thinking():
    assert "Hm" not in render("r1_distill", [ASK, turn("assistant", "<think>Hm</think>So"), ASK])


def test_a_template_that_needs_a_variable_gets_it_from_the_request():
    template = "{{ 'In ' + language }}" + TEMPLATES["phi3"]
    prompt = render(template, [SYSTEM, ASK, *ROUND], chat_template_kwargs={"language": "Norse"})
    assert prompt.startswith("In Norse<system>Be brief<end>")
    assert all(word in prompt for word in ("Oslo", "rain"))


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        ("{{ messages[-1].content }}", HISTORY, r"leave messages\.0\.content out"),
        ("{{ messages[0].content[:20] }}", [turn("user", "a" * 21)], r"leave messages\.0\.content out"),
        ("{{ raise_exception('closed today') }}", HISTORY, "refuses them: closed today"),
        ("chatml", [turn("user", "Q", tool_calls=[call("a")])], "only an assistant message"),
    ],
)
def test_what_cannot_be_rewritten_is_a_400_that_names_it(template, messages, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        render(template, messages)
    assert refusal.value.status_code == 400


def named(name):
    return name + ":{{ tools | tojson }}{{ messages[0].content }}"


def save(folder, config=None, **files):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", chat_template=config)
    (folder / "additional_chat_templates").mkdir()
    for name, text in files.items():
        file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
        (folder / file).write_text(text)
    return folder


def of_adapter(folder, base, **options):
    return asyncio.run(
        TextConfigCache(base, 1, TextSettings(**options)).of(AdapterRef("revision", str(folder)))
    )


def chosen(text_config):
    """The names of the templates used without tools and with them."""
    return [text_config.render(Conversation(messages=[ASK], tools=t)).split(":")[0] for t in ([], [TOOL])]


@pytest.mark.parametrize(
    "files",
    [
        {"config": named("config")},
        {"config": [{"name": name, "template": named(name)} for name in ("rag", "tool_use", "default")]},
        {"config": {name: named(name) for name in ("tool_use", "default")}},
        {"config": [{"name": "tool_use", "template": named("config")}], "default": named("file")},
        {"default": named("file"), "tool_use": named("tools"), "rag": "{% broken"},
    ],
)
def test_the_template_is_the_one_that_transformers_picks(tmp_path, files):
    base = save(tmp_path / "base", default=named("base"), tool_use=named("base tools"))
    folder = save(tmp_path / "own", **files)
    theirs = AutoTokenizer.from_pretrained(folder)
    expected = [
        theirs.apply_chat_template([ASK], tools, tokenize=False).split(":")[0] for tools in (None, [TOOL])
    ]
    assert chosen(TextConfigCache(folder, 1).base) == chosen(of_adapter(folder, base)) == expected


def test_an_adapter_with_only_a_template_for_tools_uses_the_bases_otherwise(tmp_path):
    base, folder = (
        save(tmp_path / "base", default=named("base")),
        save(tmp_path / "own", tool_use=named("own")),
    )
    assert chosen(of_adapter(folder, base)) == ["base", "own"]
    assert chosen(of_adapter(folder, base, template=named("flag"))) == ["flag", "own"]
    assert chosen(of_adapter(base, base, template=named("flag"))) == ["flag", "flag"]


@pytest.mark.parametrize(("config", "expected"), [(None, "processor"), (named("config"), "config")])
def test_a_processors_template_counts_if_the_tokenizer_has_none(tmp_path, config, expected):
    edit_json(save(tmp_path, config) / "chat_template.json", chat_template=named("processor"))
    assert chosen(TextConfigCache(tmp_path, 1).base) == [expected] * 2


def test_a_base_model_with_a_broken_template_loads_and_refuses_chats(tmp_path):
    with pytest.raises(ApiError, match="error in line 2"):
        chosen(TextConfigCache(save(tmp_path, default="a\n{% if %}"), 1).base)
