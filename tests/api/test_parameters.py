"""Each field of a request works, or cannot change the answer, or is refused by name. Others are reported."""

import importlib
import json
import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from lorakeet.api.bodies import Function, Message, StructuredOutputs, Tool, ignored_header
from lorakeet.api.inference.protocols import choices, messages, responses
from lorakeet.api.inference.protocols.chat import Chat
from lorakeet.api.inference.protocols.completions import Completion
from lorakeet.api.inference.protocols.messages import Messages
from lorakeet.api.inference.protocols.responses import Responses
from lorakeet.api.routes.tokens import Tokenize
from tests.api.script import CITY, GREETING, TOOLS, events, user
from tests.support import tiny

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
APIS = {
    Completion: (COMPLETE, {"prompt": "Hi"}),
    Chat: (CHAT, {"messages": user("Hi")}),
    Responses: ("/v1/responses", {"input": "Hi"}),
    Messages: ("/v1/messages", {"messages": user("Hi"), "max_tokens": 2}),
}
SDK_TYPES = {
    "openai.types.completion_create_params.CompletionCreateParamsStreaming": Completion,
    "openai.types.chat.completion_create_params.CompletionCreateParamsStreaming": Chat,
    "openai.types.chat.ChatCompletionStreamOptionsParam": choices.StreamOptions,
    "openai.types.chat.ChatCompletionFunctionToolParam": Tool,
    "openai.types.shared_params.FunctionDefinition": Function,
    "openai.types.shared_params.ResponseFormatJSONSchema": choices.ResponseFormat,
    "openai.types.shared_params.response_format_json_schema.JSONSchema": choices.JsonSchema,
    "openai.types.responses.response_create_params.ResponseCreateParamsStreaming": Responses,
    "openai.types.responses.InputTokenCountParams": Responses,
    "openai.types.responses.FunctionToolParam": responses.FunctionTool,
    "openai.types.responses.ResponseTextConfigParam": responses.TextSettings,
    "openai.types.responses.ResponseFormatTextJSONSchemaConfigParam": responses.TextFormat,
    "openai.types.shared_params.Reasoning": responses.ReasoningSettings,
    "anthropic.types.message_create_params.MessageCreateParamsStreaming": Messages,
    "anthropic.types.beta.message_create_params.MessageCreateParamsStreaming": Messages,
    "anthropic.types.MessageCountTokensParams": messages.MessagesPrompt,
    "anthropic.types.beta.MessageCountTokensParams": messages.MessagesPrompt,
    "anthropic.types.ToolParam": messages.CustomTool,
    "anthropic.types.ToolChoiceToolParam": messages.ToolSettings,
    "anthropic.types.ThinkingConfigEnabledParam": messages.Thinking,
    "anthropic.types.beta.BetaOutputConfigParam": messages.OutputConfig,
}
SENT_AS_HEADERS = {"betas", "user_profile_id", "workspace_id"}
# The request models of vLLM 0.35.0.
VLLM_FIELDS = {
    Completion: """
        add_special_tokens allowed_token_ids bad_words cache_salt ec_transfer_params echo frequency_penalty
        ignore_eos include_stop_str_in_output kv_transfer_params length_penalty logit_bias logprob_token_ids
        logprobs max_tokens min_p min_tokens mm_payload model n presence_penalty priority prompt
        prompt_embeds prompt_logprobs repetition_detection repetition_penalty request_id response_format
        return_mm_kwargs return_token_ids return_token_offsets return_tokens_as_token_ids
        return_weight_versions routed_experts_prompt_start seed session_id skip_special_tokens
        spaces_between_special_tokens stop stop_token_ids stream stream_interval stream_options
        structured_outputs suffix temperature thinking_token_budget top_k top_p truncate_prompt_tokens
        truncation_side use_beam_search user vllm_xargs watermarking
    """,
    Chat: """
        add_generation_prompt add_special_tokens allowed_token_ids bad_words cache_salt chat_template
        chat_template_kwargs continue_final_message documents ec_transfer_params echo frequency_penalty
        ignore_eos include_reasoning include_stop_str_in_output kv_transfer_params length_penalty logit_bias
        logprob_token_ids logprobs max_completion_tokens max_tokens media_io_kwargs messages min_p
        min_tokens mm_payload mm_processor_kwargs model n parallel_tool_calls presence_penalty priority
        prompt_logprobs reasoning_effort repetition_detection repetition_penalty request_id response_format
        return_mm_kwargs return_prompt_text return_token_ids return_token_offsets return_tokens_as_token_ids
        return_weight_versions routed_experts_prompt_start seed session_id skip_special_tokens
        spaces_between_special_tokens stop stop_token_ids stream stream_interval stream_options
        structured_outputs temperature thinking_token_budget tool_choice tools top_k top_logprobs top_p
        truncate_prompt_tokens truncation_side use_beam_search user vllm_xargs watermarking
    """,
    Responses: """
        background cache_salt chat_template_kwargs ec_transfer_params enable_response_messages
        frequency_penalty ignore_eos include include_reasoning include_stop_str_in_output input instructions
        kv_transfer_params logit_bias max_output_tokens max_tool_calls media_io_kwargs metadata min_p
        mm_payload mm_processor_kwargs model parallel_tool_calls presence_penalty previous_input_messages
        previous_response_id priority prompt prompt_cache_key prompt_cache_options prompt_cache_retention
        reasoning repetition_penalty request_id return_mm_kwargs safety_identifier seed service_tier
        session_id skip_special_tokens spaces_between_special_tokens stop stop_token_ids store stream
        structured_outputs temperature text thinking_token_budget tool_choice tools top_k top_logprobs top_p
        truncation user vllm_xargs watermarking
    """,
    Messages: """
        cache_salt chat_template_kwargs ec_transfer_params kv_transfer_params max_tokens messages metadata
        min_tokens mm_payload model output_config return_mm_kwargs stop_sequences stream system temperature
        thinking tool_choice tools top_k top_p vllm_xargs watermarking
    """,
    Tokenize: """
        add_generation_prompt add_special_tokens chat_template chat_template_kwargs continue_final_message
        documents media_io_kwargs messages mm_processor_kwargs model prompt reasoning_effort response_format
        return_token_strs tools
    """,
    StructuredOutputs: """
        choice disable_additional_properties disable_any_whitespace grammar json json_object regex
        structural_tag whitespace_pattern
    """,
}


def complete(server, **fields):
    response = server.http.post(COMPLETE, json={"prompt": "Hi", "max_tokens": 8} | fields)
    assert response.is_success, response.text
    return response.json()["choices"]


@pytest.mark.parametrize(("path", "body_type"), SDK_TYPES.items())
def test_every_field_of_the_sdks_is_known(path, body_type):
    """When an SDK gains a field, declare it, or list it in the body's `no_effect` or `refused`."""
    module, name = path.rsplit(".", 1)
    fields = getattr(importlib.import_module(module), name).__annotations__.keys()
    assert fields
    assert fields - SENT_AS_HEADERS - body_type.known_fields() == set()


@pytest.mark.parametrize(("body_type", "fields"), VLLM_FIELDS.items(), ids=[t.__name__ for t in VLLM_FIELDS])
def test_every_field_of_vllms_is_known(body_type, fields):
    assert set(fields.split()) - body_type.known_fields() == set()


@pytest.mark.parametrize("api", APIS)
def test_the_docs_name_every_field(api):
    docs = Path(__file__).parents[2] / "docs"
    text = "".join((docs / page).read_text() for page in ("parameters.md", "responses-and-messages.md"))
    assert api.known_fields() - set(re.findall(r"`(\w+)[`:.]", text)) == set()


@pytest.mark.parametrize("api", APIS)
def test_a_refused_field_is_named_unless_its_value_asks_for_nothing(api):
    plain = APIS[api][1]
    for name, refusal in api.refused.items():
        with pytest.raises(ValidationError) as caught:
            api.model_validate(plain | {name: "something"})
        assert caught.value.errors()[0]["loc"] == (name,)
        for value in (None, *refusal.unless):
            assert api.model_validate(plain | {name: value}).request == api.model_validate(plain).request


def test_fields_that_ordinary_clients_send_are_served_and_not_reported(server):
    tools = [TOOLS[0] | {"cache_control": {"type": "ephemeral"}}]
    fields = {"priority": 0, "use_beam_search": False, "verbosity": "low", "reasoning_effort": "low"}
    fields |= {"request_id": "mine", "store": True, "tools": tools, "tool_choice": "none", "max_tokens": 1}
    response = server.http.post(CHAT, json={"messages": user("Hi")} | fields)
    assert response.json()["id"] == "chatcmpl-mine"
    assert "x-lorakeet-ignored" not in response.headers


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), APIS.values())
def test_an_unknown_field_is_ignored_and_named_in_a_header(server, path, body, stream):
    fields = {"max_tokens": 2, "stream": stream, "temprature": 0, "unset": None, "a\r\nb: é, c": 1}
    response = server.http.post(path, json=body | fields)
    assert response.status_code == 200
    assert response.headers["x-lorakeet-ignored"] == "temprature, a%0D%0Ab%3A%20%C3%A9%2C%20c"


def test_the_header_is_short_however_many_and_long_the_names_are(server):
    fields = {f"{number}{'é' * 100}": 1 for number in range(5000)}
    names = (
        server.http.post("/tokenize", json={"prompt": "a"} | fields).headers["x-lorakeet-ignored"].split(", ")
    )
    assert (len(names), max(map(len, names)), names[-1]) == (17, 64, "...")


def test_unknown_fields_are_named_by_their_path_except_in_messages():
    data = {
        "messages": [{"role": "user", "content": "Hi", "annotations": []}],
        "tools": [TOOLS[0], {"function": {"name": "f", "params": {}}}],
        "stream_options": {"usage": True},
    }
    names = b"tools.1.function.params, stream_options.usage"
    assert ignored_header(Chat.model_validate(data), data) == [(b"x-lorakeet-ignored", names)]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_is_read_back_under_either_name(name):
    fields = {"role": "assistant", "reasoning": None, "reasoning_content": None} | {name: "Hm"}
    assert Message.model_validate(fields).reasoning_content == "Hm"


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "value": CITY}},
        {"response_format": {"type": "json_object", "schema": CITY}},
        {"structured_outputs": {"grammar": 'root ::= "{\\"city\\": \\"Oslo\\"}"'}},
    ],
)
def test_other_servers_forms_of_a_schema_constrain_the_answer(server, fields):
    assert json.loads(complete(server, max_tokens=40, **fields)[0]["text"])["city"] in ("Oslo", "東京")


def test_a_rollout_as_trl_asks_for_it_has_token_ids_with_their_logprobs(server, tokenizer):
    prompt, end = tokenizer.encode("greet<|im_start|>"), tokenizer.eos_token_id
    fields = {"return_token_ids": True, "return_tokens_as_token_ids": True, "cache_salt": "v1", "logprobs": 0}
    fields |= {"top_k": 0, "repetition_penalty": 1.0, "stop_token_ids": [end], "seed": 2**63 - 1}
    (choice,) = complete(server, model="parrot", prompt=prompt, max_tokens=99, **fields)
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (prompt, [*tokenizer.encode(GREETING), end])
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
    assert choice["stop_reason"] == end


@pytest.mark.parametrize(("path", "body"), [APIS[Completion], APIS[Chat]])
def test_a_stream_has_the_same_token_ids_and_the_prompts_once(server, path, body):
    body = body | {"return_token_ids": True, "max_tokens": 40, "seed": 3}
    whole = server.http.post(path, json=body).json()
    chunks = list(events(server.http.post(path, json=body | {"stream": True})))
    prompts = [
        (each if path == CHAT else each["choices"][0]).get("prompt_token_ids") for each in [whole, *chunks]
    ]
    assert len(prompts[0]) == whole["usage"]["prompt_tokens"]
    assert prompts[1:] == [prompts[0]] + [None] * (len(chunks) - 1)
    assert [id for chunk in chunks for id in chunk["choices"][0]["token_ids"]] == whole["choices"][0][
        "token_ids"
    ]


def test_prompt_logprobs_match_peft_with_ranks(server, model, adapters, tokenizer):
    tokens = tokenizer.encode("The quick brown fox jumps")
    (choice,) = complete(server, model="small", prompt=tokens, prompt_logprobs=2, max_tokens=1)
    first, *others = choice["prompt_logprobs"]
    reference = tiny.reference_logprobs(model, adapters["small"], tokens)
    assert (first, choice["logprobs"]) == (None, None)
    for token, entries, row in zip(tokens[1:], others, reference[:-1], strict=True):
        assert list(map(int, entries)) == list(dict.fromkeys([token, *row.topk(2).indices.tolist()]))
        assert entries[str(token)]["decoded_token"] == tokenizer.decode([token])
        for id, entry in entries.items():
            assert entry["logprob"] == pytest.approx(row[int(id)].item(), abs=1e-3)
            assert entry["rank"] == 1 + (row > row[int(id)]).sum()


def test_prompt_logprobs_keep_their_own_count_beside_echo_and_come_once_in_a_chat(server):
    (choice,) = complete(server, echo=True, logprobs=0, prompt_logprobs=5, max_tokens=0)
    assert (len(choice["logprobs"]["top_logprobs"][1]), len(choice["prompt_logprobs"][1]) >= 5) == (1, True)
    chat = server.http.post(
        CHAT, json={"messages": user("Hi"), "prompt_logprobs": 0, "n": 2, "max_tokens": 1}
    )
    assert len(chat.json()["prompt_logprobs"]) == chat.json()["usage"]["prompt_tokens"]


def test_max_logprobs_can_allow_more_than_20_alternatives(server):
    (choice,) = complete(server, logprobs=24, temperature=0, max_tokens=1)
    assert len(choice["logprobs"]["top_logprobs"][0]) == 24


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"prompt": "abcdef"}, "def"),
        ({"prompt": "abcdef", "truncation_side": "right"}, "abc"),
        ({"prompt": "ab"}, "ab"),
        ({"prompt": "abc" + "-" * 2_000_000 + "def"}, "def"),
        ({"prompt": "abc" + "-" * 2_000_000 + "def", "truncation_side": "right"}, "abc"),
        ({"prompt": "abcdef", "truncate_prompt_tokens": -1, "max_tokens": 32766}, "ef"),
    ],
    ids=range(6),
)
def test_a_prompt_can_be_truncated(server, tokenizer, fields, kept):
    ends_at_once = {"logit_bias": {tokenizer.eos_token_id: 100}, "echo": True, "return_token_ids": True}
    (choice,) = complete(server, **{"truncate_prompt_tokens": 3} | ends_at_once | fields)
    assert (choice["text"], choice["prompt_token_ids"]) == (kept, tokenizer.encode(kept))


def test_allowed_token_ids_and_bad_words_mask_tokens(server, tokenizer):
    options = {"allowed_token_ids": tokenizer.encode("abc"), "max_tokens": 200, "seed": 0, "temperature": 50}
    free, banned = (complete(server, **options, bad_words=words)[0]["text"] for words in ([], ["ab", "cc"]))
    assert set(free) == set(banned) == set("abc")
    assert [word in text for text in (free, banned) for word in ("ab", "cc")] == [True, True, False, False]


def test_allowed_tools_narrow_a_chats_choice(server):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TOOLS[1]]}}
    answer = server.openai.chat.completions.create(
        model="base", messages=user("Hm"), tools=TOOLS, tool_choice=choice, parallel_tool_calls=False
    )
    assert [call.function.name for call in answer.choices[0].message.tool_calls] == ["now"]
