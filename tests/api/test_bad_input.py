import codecs
import functools
import json

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode

from tests.api.script import CITY, TOOLS, user

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
GENERATING = {
    COMPLETE: {"prompt": "Hi"},
    CHAT: {"messages": user("Hi")},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": user("Hi")},
}
JSON = {"content-type": "application/json"}


def schema(content):
    return {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "x", "schema": content, "strict": True},
        }
    }


def nested(levels):
    return functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(levels), {})


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


REFUSED = [
    (COMPLETE, {"prompt": ""}, "empty"),
    (COMPLETE, {"prompt": []}, "empty"),
    (COMPLETE, {"prompt": [[1], []]}, "empty"),
    (COMPLETE, {"prompt": None}, "prompt: Field required"),
    (COMPLETE, {"prompt": [259]}, "259 is outside the vocabulary"),
    (COMPLETE, {"prompt": [-1]}, "token ids"),
    (COMPLETE, {"prompt": [2**70]}, "token ids"),
    (COMPLETE, {"prompt": ["a", 1]}, "token ids"),
    (COMPLETE, {"prompt": ["a"] * 2049}, "up to 2048"),
    (COMPLETE, {"prompt": ["a"] * 100, "n": 100}, "limit is 2048"),
    (COMPLETE, {"prompt": "a" * 32768}, "32768 tokens, but the prompt has 32768"),
    (COMPLETE, {"prompt": "a " * 4_000_000}, "has 8,000,000 characters"),
    (COMPLETE, {"prompt": "\ud83d"}, "not valid JSON"),
    (COMPLETE, {"max_tokens": 32768}, "max_tokens asks for 32768"),
    (COMPLETE, {"max_tokens": -1}, "max_tokens"),
    (COMPLETE, {"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
    (COMPLETE, {"temperature": float("nan")}, "not valid JSON"),
    (COMPLETE, {"temperature": "nan"}, "temperature"),
    (COMPLETE, {"temperature": -1}, "temperature"),
    (COMPLETE, {"repetition_penalty": 0}, "repetition_penalty"),
    (COMPLETE, {"seed": 2**64}, "seed"),
    (COMPLETE, {"n": 0}, "n:"),
    (COMPLETE, {"n": 129}, "128"),
    (COMPLETE, {"logprobs": 25}, "logprobs: at most 24 alternatives are reported (--max-logprobs)"),
    (COMPLETE, {"logit_bias": {"259": 1}}, "logit_bias: token id 259"),
    (COMPLETE, {"logit_bias": {"x": 1}}, "logit_bias"),
    (COMPLETE, {"logit_bias": dict.fromkeys(range(1025), 1)}, "at most 1024"),
    (COMPLETE, {"stop_token_ids": [259]}, "stop_token_ids"),
    (COMPLETE, {"stop": ["a"] * 33}, "up to 32"),
    (COMPLETE, {"stop": "a" * 257}, "256 characters"),
    (COMPLETE, {"best_of": 3}, "best_of"),
    (COMPLETE, {"suffix": "end"}, "suffix"),
    (COMPLETE, {"use_beam_search": True}, "use_beam_search: beam search is not supported"),
    (COMPLETE, {"guided_json": CITY}, "Use structured_outputs"),
    (COMPLETE, {"prompt_logprobs": 25}, "prompt_logprobs: at most 24 alternatives"),
    (COMPLETE, {"prompt_logprobs": -1}, "prompt_logprobs: Input should be greater"),
    (COMPLETE, {"prompt": "a" * 32000, "prompt_logprobs": 20}, "more than the limit of 64 MiB"),
    (COMPLETE, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens: must be -1"),
    (COMPLETE, {"truncate_prompt_tokens": 32769}, "to the context length of 32768"),
    (COMPLETE, {"allowed_token_ids": []}, "allowed_token_ids: List should have at least 1"),
    (COMPLETE, {"allowed_token_ids": [259]}, "allowed_token_ids: token id 259"),
    (
        COMPLETE,
        {"allowed_token_ids": [7], "stop_token_ids": [7], "min_tokens": 1},
        "none of them may be left",
    ),
    (COMPLETE, {"allowed_token_ids": [1] * 200_001}, "apart from lists of token ids"),
    (COMPLETE, {"bad_words": [""]}, "bad_words: '' has no tokens"),
    (COMPLETE, {"bad_words": ["a"] * 257}, "bad_words: List should have at most 256"),
    (COMPLETE, {"bad_words": [str(n) * 256 for n in range(5)]}, "the limit is 2,048"),
    (
        COMPLETE,
        {"bad_words": [str(n) * 250 for n in range(4)], "prompt": ["a"] * 2048},
        "and bad_words, times n",
    ),
    (CHAT, schema(CITY) | {"bad_words": ["Oslo"]}, "bad_words cannot be honoured"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "narrator", "content": "a"}]}, "messages.0.role"),
    (CHAT, {"messages": user([{"type": "image_url", "image_url": {}}])}, "images are not supported"),
    (CHAT, {"messages": [{"role": "user", "contents": "a"}]}, "messages.0: a user message needs content"),
    (CHAT, {"messages": user("a") * 4097}, "at most 4096"),
    (CHAT, {"messages": user([{"type": "text", "text": "a"}] * 3) * 2731}, "8,192 content parts"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}] * 128}] * 65}, "and tool calls in all"),
    (CHAT, called("{"), "arguments are not JSON"),
    (CHAT, called('{"a": "\\ud83d"}'), "arguments are not JSON"),
    (CHAT, {"top_logprobs": 2}, "needs logprobs"),
    (CHAT, {"reasoning_effort": "utmost"}, "reasoning_effort"),
    (CHAT, {"logprobs": True, "top_logprobs": 25}, "top_logprobs: at most 24"),
    (CHAT, {"tools": [{"type": "custom", "custom": {}}]}, "tools.0: the type 'custom' is not supported"),
    (
        CHAT,
        {"messages": user([{"type": "input_audio"}])},
        "messages.0.content: audio clips are not supported",
    ),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot be set"),
    (CHAT, {"tool_choice": "required"}, "not in tools"),
    (CHAT, {"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "not in tools"),
    (CHAT, {"tools": [{"function": {"name": 'a"b'}}]}, "tools.0.function.name"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "give json_schema"),
    (CHAT, schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
    (CHAT, schema({"type": "nonsense"}), "nonsense"),
    (CHAT, schema({"$ref": "#/$defs/missing"}), "missing"),
    (CHAT, schema({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
    (CHAT, schema(nested(70)), "deeper than 64"),
    (CHAT, schema(nested(300)), "not valid JSON"),
    (CHAT, schema({"enum": list(range(60_000))}), "larger than 262,144"),
    (CHAT, schema(CITY) | {"ignore_eos": True}, "ignore_eos"),
    (CHAT, schema(CITY) | {"stop_token_ids": [7]}, "stop_token_ids cannot be honoured"),
    (CHAT, schema(CITY) | {"structured_outputs": {"regex": "a"}}, "not both"),
    (COMPLETE, {"structured_outputs": {"json": "{"}}, "structured_outputs.json: must be a JSON schema"),
    (CHAT, {"response_format": {"type": "json_object", "value": " " * 2**20 + "{}"}}, "1,048,576 characters"),
    (COMPLETE, {"structured_outputs": {}}, "give one of"),
    (COMPLETE, {"structured_outputs": {"regex": "(a"}}, "unclosed group"),
    (COMPLETE, {"structured_outputs": {"choice": ["a"] * 16385}}, "at most 16384"),
    (COMPLETE, {"structured_outputs": {"regex": "a", "json_object": True}}, "give one of json, json_object"),
    (COMPLETE, {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
    (COMPLETE, schema(CITY) | {"prompt": ["a"] * 129}, "with a schema"),
    (COMPLETE, {"prompt": "a" * 32000, "echo": True, "logprobs": 20}, "limit of 64 MiB"),
    (COMPLETE, {"prompt": [[]] * 1_000_000}, "200,000 JSON keys and values"),
    (COMPLETE, {"prompt": [1] * 1_000_000}, "the prompt has 1000000"),
    (COMPLETE, {"prompt": "a" * 40_000, "n": "many"}, "n: Input should be a valid integer"),
    (COMPLETE, {"prompt": "a" * 32000, "n": 128}, "exceed 4,000,000"),
    (COMPLETE, {"prompt": "a" * 32000, "n": 8, "echo": True, "logprobs": 20}, "echoed for each"),
]


@pytest.mark.parametrize(("path", "change", "reason"), REFUSED, ids=[reason for *_, reason in REFUSED])
def test_a_request_that_cannot_be_honoured_is_told_why(server, path, change, reason):
    body = {"prompt": "Hi"} if path == COMPLETE else {"messages": user("Hi"), "max_tokens": 4}
    response = server.http.post(path, content=json.dumps(body | change | {"stream": True}), headers=JSON)
    assert response.status_code == 400
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert reason in response.json()["error"]["message"]


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b"[" * 100_000])
def test_a_body_that_is_no_json_object_is_a_400(server, content):
    response = server.http.post(COMPLETE, content=content, headers=JSON)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_a_body_saved_with_a_byte_order_mark_is_read(server):
    assert server.http.post(
        COMPLETE, content=codecs.BOM_UTF8 + b'{"prompt": "a"}\r\n', headers=JSON
    ).is_success


def test_curl_without_a_content_type_is_told_to_add_it(server):
    form = {"content-type": "application/x-www-form-urlencoded"}
    assert "Content-Type" in server.http.post(COMPLETE, content='{"prompt": "a"}', headers=form).text


@pytest.mark.parametrize("wrap", [bytes, lambda body: iter([body])], ids=["declared", "chunked"])
def test_a_body_past_the_limit_is_a_413(server, wrap):
    response = server.http.post(COMPLETE, content=wrap(b" " * (8 * 2**20 + 1)), headers=JSON)
    assert (response.status_code, "--max-body-size" in response.json()["error"]["message"]) == (413, True)


def test_other_paths_and_methods_get_the_same_error_object(server):
    missing = server.http.post("/v1/embeddings", json={})
    assert missing.status_code == 404
    assert "no route POST /v1/embeddings" in missing.json()["error"]["message"]
    response = server.http.get(COMPLETE)
    assert (response.status_code, response.headers["allow"], "error" in response.json()) == (
        405,
        "POST",
        True,
    )


# Not load_lora_adapter, which would go looking for whatever source was made up.
@pytest.mark.parametrize("path", [*GENERATING, "/tokenize", "/detokenize"])
@pytest.mark.parametrize("mode", list(GenerationMode))
def test_no_generated_request_is_a_server_error(server, path, mode):
    operation = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())[path]["POST"]
    statuses = set()

    @settings(
        max_examples=40,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def send(case):
        if isinstance(case.body, dict):
            # A made-up name would end almost every request at the 404.
            case.body.pop("model", None)
            if path in GENERATING:
                case.body |= {"max_tokens": 3, "n": 2}
                case.body.pop("max_completion_tokens", None)
                case.body.pop("max_output_tokens", None)
            if path in GENERATING and mode == GenerationMode.POSITIVE and 200 not in statuses:
                # Among all its made-up parameters, one is nearly always refused.
                case.body = dict(list(case.body.items())[-3:]) | GENERATING[path] | {"max_tokens": 3}
        response = case.call(base_url=server.url)
        statuses.add(response.status_code)
        assert response.status_code < 500, response.text

    send()
    assert (200 if mode == GenerationMode.POSITIVE else 400) in statuses
