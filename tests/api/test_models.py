import json
import shutil

import pytest

from tests.api.script import ENDLESS, events, user
from tests.support import tiny


def load(server, name, path, **options):
    return server.http.post(
        "/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path), **options}
    )


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def answer(server, name):
    return server.openai.completions.create(model=name, prompt="Hello", temperature=0)


@pytest.fixture
def copy(server, adapters, tmp_path):
    """A folder to change and load as "own"."""
    yield shutil.copytree(adapters["small"], tmp_path / "own")
    unload(server, "own")


def test_the_base_is_listed_first_and_adapters_name_their_parent(server, model, adapters):
    listed = [(card.id, card.root, card.parent) for card in server.openai.models.list()]
    assert listed[:2] == [("base", str(model), None), ("alias", str(model), None)]
    assert ("large", str(adapters["large"]), "base") in listed
    assert server.openai.models.retrieve("small").parent == "base"


def test_a_bad_adapter_on_the_command_line_is_logged_and_the_rest_are_served(server):
    assert "'missing' is not served" in server.log
    assert server.http.get("/v1/models/missing").status_code == 404
    assert answer(server, "large").usage.completion_tokens > 0


def test_an_adapter_is_loaded_replaced_and_unloaded(server, adapters):
    name = 'team/"β"'
    assert load(server, name, adapters["small"]).status_code == 200
    assert answer(server, name).choices == answer(server, "small").choices != answer(server, "large").choices
    assert load(server, name, adapters["large"]).status_code == 400
    assert load(server, name, adapters["large"], load_inplace=True).status_code == 200
    assert answer(server, name).choices == answer(server, "large").choices
    assert server.metric("lorakeet_requests_total", adapter=name, result="success") == 2
    assert [unload(server, name).status_code for _ in range(2)] == [200, 404]
    assert server.http.post("/v1/completions", json={"model": name, "prompt": "a"}).status_code == 404


def test_a_response_names_the_revision_that_answered(server):
    small, large = (
        server.http.post("/v1/completions", json={"model": m, "prompt": "a"}) for m in ("small", "large")
    )
    assert small.headers["x-lorakeet-track"] == "stable"
    assert small.headers["x-lorakeet-revision"] == small.json()["system_fingerprint"]
    assert small.headers["x-lorakeet-revision"] != large.headers["x-lorakeet-revision"]


def test_a_stream_outlives_the_unloading_of_its_adapter(server, model, tmp_path):
    load(server, "brief", tiny.save_adapter(tmp_path, model, seed=99))
    body = ENDLESS | {"model": "brief", "max_tokens": 300}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        assert unload(server, "brief").status_code == 200
        assert list(events(response))[-1]["choices"][0]["finish_reason"] == "length"


def test_what_cannot_be_loaded_says_why(server, adapters, tmp_path):
    other = tiny.save_adapter(tmp_path / "adapter", tiny.save_model(tmp_path / "model", hidden_size=48))
    unfit = load(server, "unfit", other)
    assert (unfit.status_code, "48" in unfit.json()["error"]["message"]) == (400, True)
    assert load(server, "absent", tmp_path / "absent").status_code == 404
    assert load(server, "base", adapters["small"]).status_code == 400


def test_tokenize_and_detokenize_agree_with_transformers(server, tokenizer):
    text = "naïve 🦜<|im_end|>"
    answer = server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    tokens = tokenizer.encode(text)
    assert answer == {
        "count": len(tokens),
        "max_model_len": 32768,
        "tokens": tokens,
        "token_strs": tokenizer.tokenize(text),
    }
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    assert server.http.post("/tokenize", json={"prompt": "a" * 2_000_001}).status_code == 400
    assert server.http.post("/detokenize", json={"tokens": [259]}).status_code == 400


def test_added_tokens_belong_to_their_adapter_alone(server, model, tmp_path):
    tiny.save_adapter(tmp_path, model, vocab=264)
    own = tiny.byte_tokenizer()
    own.add_tokens(["<think>", "SELECT"])
    own.add_special_tokens({"eos_token": "<done>"})
    own.chat_template = "<think>{{ messages[0].content }}{{ eos_token }}"
    own.save_pretrained(tmp_path)
    assert load(server, "grown", tmp_path).is_success

    def post(path, name, **body):
        return server.http.post(path, json={"model": name, **body})

    def chat(**options):
        return server.openai.chat.completions.create(model="grown", messages=user("SELECT"), **options)

    assert post("/tokenize", "grown", messages=user("SELECT")).json()["tokens"] == [259, 260, 261]
    first = chat(max_tokens=1, temperature=0, logprobs=True).choices[0].logprobs.content[0]
    expected = tiny.reference_logprobs(model, tmp_path, [259, 260, 261])[-1].max().item()
    assert first.logprob == pytest.approx(expected, abs=1e-3)
    assert chat(max_tokens=2, logit_bias={260: 100}).choices[0].message.content == "SELECTSELECT"
    assert chat(logit_bias={261: 100}).choices[0].finish_reason == "stop"
    held = chat(logit_bias={260: 100}, extra_body={"structured_outputs": {"choice": ["SELECT 1"]}})
    assert held.choices[0].message.content == "SELECT 1"
    # The tables are padded past the tokenizer's last token.
    assert [post("/v1/completions", "grown", prompt=[id]).status_code for id in (263, 264)] == [200, 400]

    for name in ("base", "small"):
        assert post("/tokenize", name, prompt="SELECT").json()["count"] == 6
        assert post("/v1/completions", name, prompt=[260]).status_code == 400
        assert post("/detokenize", name, tokens=[260]).status_code == 400
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"model": "grown"}):
        ids = {"logprobs": 20, "return_tokens_as_token_ids": True, "ignore_eos": True}
        (choice,) = post("/v1/completions", "base", prompt="Hi", max_tokens=100, **ids).json()["choices"]
    assert max(int(token[9:]) for top in choice["logprobs"]["top_logprobs"] for token in top) < 259
    unload(server, "grown")


def test_truncation_that_a_trainer_saved_does_not_cut_prompts(server, copy):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.save_pretrained(copy)
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=64)
    tokenizer.backend_tokenizer.save(str(copy / "tokenizer.json"))
    load(server, "own", copy)
    assert answer(server, "own").usage.prompt_tokens == 5


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("chat_template.jinja", "\ufeffHel{{ messages[0].content }}"),
        ("tokenizer_config.json", json.dumps({"chat_template": "Hel{{ messages[0].content }}"})),
    ],
)
def test_a_template_alone_is_used_with_the_base_models_tokenizer(server, copy, file, content):
    (copy / file).write_text(content)
    load(server, "own", copy)
    chat = server.openai.chat.completions.create(
        model="own", messages=user("lo"), temperature=0, max_tokens=16
    )
    assert chat.choices[0].message.content == answer(server, "small").choices[0].text


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("tokenizer.json", "{", "tokenizer.json: "),
        ("tokenizer_config.json", '{"eos_token": "a",}', "tokenizer_config.json: "),
        ("chat_template.jinja", "\n", "template is empty"),
        ("generation_config.json", '{"top_p": 7}', "top_p"),
        ("chat_template.jinja", "Hello\n{% endif %}", "error in line 2"),
    ],
)
def test_an_adapter_with_a_broken_text_file_is_not_loaded(server, copy, file, content, reason):
    (copy / file).write_text(content)
    response = load(server, "own", copy)
    assert (response.status_code, reason in response.text) == (400, True)
    assert server.http.get("/v1/models/own").status_code == 404


def test_what_a_template_has_against_a_conversation_is_a_400(server, copy):
    (copy / "chat_template.jinja").write_text("{{ raise_exception('no users here') }}")
    assert load(server, "own", copy).is_success
    response = server.http.post("/v1/chat/completions", json={"model": "own", "messages": user("?")})
    assert (response.status_code, "no users here" in response.text) == (400, True)
