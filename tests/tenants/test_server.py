"""A real server with a tenants file."""

import json
import re

import openai
import pytest

from tests.support.server import wait_until
from tests.tenants.asking import complete, endless, key_of, models
from tests.tenants.conftest import TENANTS

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
NAMING_A_MODEL = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": {"messages": CHAT["messages"]},
    "/classify": {"input": "Hi"},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}
FULL_ACCESS_ONLY = {
    "/v1/load_lora_adapter": {"lora_name": "tickets", "lora_path": "pvc://teams/sql"},
    "/v1/unload_lora_adapter": {"lora_name": "tickets", "lora_int_id": 3},
    "/pause": {},
    "/resume": {},
}


def test_every_route_but_the_probes_needs_a_key_and_is_tried_here(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    assert {path for path in paths if "post" in paths[path]} == {*NAMING_A_MODEL, *FULL_ACCESS_ONLY}
    open_paths = {
        path
        for path, methods in paths.items()
        for method in methods
        if server.http.request(method, path, headers=key_of("wrong")).status_code != 401
    }
    assert open_paths == {"/health", "/ready", "/metrics"}


@pytest.mark.parametrize("path", NAMING_A_MODEL)
def test_another_tenants_adapter_is_answered_as_one_that_does_not_exist(server, path):
    def ask(tenant, model):
        headers = {"x-api-key": f"{tenant}-key", "Authorization": "Bearer unused", "X-Request-Id": "same"}
        answer = server.http.post(path, json=NAMING_A_MODEL[path] | {"model": model}, headers=headers)
        return answer.status_code, answer.text.replace(model, "NAME"), dict(answer.headers) | {"date": ""}

    assert ask("search", "tickets") == ask("search", "nothing")
    assert ask("search", "tickets")[0] == 404
    assert ask("support", "tickets")[0] == (400 if path == "/classify" else 200)  # it has no head


def test_a_tenant_is_shown_its_models_and_no_source(server):
    assert models(server, "search") == {"base": "base", "sql": "sql"}
    assert set(models(server, "audit")) == set(models(server, "master")) == {"base", "sql", "tickets"}
    assert models(server, "master")["sql"].endswith("claims/teams/sql")
    statuses = [
        server.http.get(f"/v1/models/{name}", headers=key_of("search")).status_code
        for name in ("sql", "tickets")
    ]
    assert statuses == [200, 404]


@pytest.mark.parametrize("path", FULL_ACCESS_ONLY)
def test_no_tenant_may_change_what_is_served(server, path):
    assert server.http.post(path, json=FULL_ACCESS_ONLY[path], headers=key_of("audit")).status_code == 403


def test_metrics_show_a_tenant_only_itself_and_a_gateways_stranger_nothing(server):
    own = server.http.get("/metrics", headers=key_of("search")).text
    assert set(re.findall(r'(?:tenant|adapter)="(\w*)"', own)) == {"search"}
    assert "tickets" in server.http.get("/metrics", headers={"Authorization": ""}).text
    relayed = {"Authorization": "", "Via": "1.1 lorakeet-gateway"}
    assert server.http.get("/metrics", headers=relayed).status_code == 401


def test_tenants_share_no_prefix_whatever_salt_they_send(server):
    def cached(tenant, **body):
        usage = complete(server, tenant, prompt="confidential " * 8, **body).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert (cached("search"), cached("support"), cached("master")) == (0, 0, 0)
    assert (cached("audit", cache_salt="search"), cached("master", cache_salt="search")) == (0, 0)
    assert cached("search") > 64


def test_every_series_exists_before_it_counts(server):
    found = {(s.name, *s.labels.values()): s.value for s in server.samples()}
    for kind in ("prompt", "cached", "output"):
        assert found["lorakeet_tenant_tokens_total", "idle", kind] == 0
    for result in ("success", "cancelled", "rejected", "limited", "error"):
        assert found["lorakeet_tenant_requests_total", "idle", result] == 0
    assert found["lorakeet_tenant_time_to_first_token_seconds_count", "idle"] == 0
    assert found["lorakeet_requests_total", "tickets", "stable", "error"] == 0
    assert found["lorakeet_tenant_limit", "narrow", "concurrent_requests"] == 2


def test_a_tenants_tokens_are_the_sum_of_its_answers_usage(server):
    def counted():
        return [
            server.metric("lorakeet_tenant_tokens_total", tenant="support", kind=kind)
            for kind in ("prompt", "cached", "output")
        ]

    before, long = counted(), "usage " * 20
    bodies = [
        {"prompt": long},
        {"prompt": long, "n": 3},
        {"prompt": ["a", "bc"]},
        {"echo": True, "max_tokens": 0},
    ]
    usages = [complete(server, "support", model="tickets", **body).json()["usage"] for body in bodies]
    rows = [
        (u["prompt_tokens"], u["prompt_tokens_details"]["cached_tokens"], u["completion_tokens"])
        for u in usages
    ]
    expected = [sum(column) for column in zip(*rows, strict=True)]
    assert all(expected)
    assert [now - old for now, old in zip(counted(), before, strict=True)] == expected


def test_a_cancelled_request_is_counted_and_logged_without_its_text(server):
    before = server.metric("lorakeet_tenant_tokens_total", tenant="search", kind="output")
    with endless(server, "search", model="sql", prompt="private words") as answer:
        request_id = answer.headers["X-Request-Id"]
    line = wait_until(lambda: re.search(f"request_id={request_id}.*", server.log))[0]
    fields = dict(pair.split("=") for pair in line.split())
    expected = {"tenant": "search", "adapter": "sql", "result": "cancelled", "prompt_tokens": "13"}
    assert expected.items() <= fields.items() and fields["revision"] == answer.headers["X-Lorakeet-Revision"]
    stages = {name: float(value) for name, value in fields.items() if name.endswith("_seconds")}
    assert {"adapter_load_seconds", "queue_seconds", "prefill_seconds", "decode_seconds"} <= stages.keys()
    assert sum(stages.values()) == pytest.approx(float(fields["seconds"]), abs=0.001)
    output = server.metric("lorakeet_tenant_tokens_total", tenant="search", kind="output") - before
    assert output == int(fields["output_tokens"]) > 0
    assert server.metric("lorakeet_tenant_requests_total", tenant="search", result="cancelled") == 1
    assert "private" not in server.log and "search-key" not in server.log


@pytest.mark.parametrize(("given", "is_kept"), [('a "b" c=d', True), ("x" * 257, False), ("", False)])
def test_a_request_id_is_taken_or_made_and_comes_back_with_errors_too(server, given, is_kept):
    for path in ("/v1/models", "/nowhere"):
        returned = server.http.get(path, headers={"X-Request-Id": given} | key_of("wrong")).headers[
            "X-Request-Id"
        ]
        assert returned == given if is_kept else re.fullmatch("[0-9a-f]{32}", returned)
    wait_until(lambda: f"request_id={json.dumps(given) if is_kept else returned} " in server.log)


def test_a_tenant_at_its_concurrency_is_refused_and_others_are_not(server):
    def limited():
        return server.metric("lorakeet_tenant_limited_total", tenant="narrow", limit="concurrent_requests")

    wait_until(lambda: not server.metric("lorakeet_tenant_requests_in_flight", tenant="narrow"))
    before = limited()
    with endless(server, "narrow") as first, endless(server, "narrow"):
        assert first.headers["x-ratelimit-remaining-requests"] == "1"
        refusal = complete(server, "narrow")
        assert complete(server, "search").status_code == 200
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    expected = {"retry-after": "1", "x-ratelimit-limit-requests": "2", "x-ratelimit-remaining-requests": "0"}
    assert expected.items() <= dict(refusal.headers).items()
    assert limited() == before + 1
    wait_until(lambda: not server.metric("lorakeet_tenant_requests_in_flight", tenant="narrow"))
    assert complete(server, "narrow").status_code == 200


def test_a_tenant_out_of_tokens_is_told_when_to_come_back(server):
    client = server.openai.with_options(api_key="frugal-key")
    assert (
        complete(server, "frugal", prompt="x" * 10, max_tokens=200).headers["x-ratelimit-limit-tokens"]
        == "60"
    )
    with pytest.raises(openai.RateLimitError, match="60 tokens a minute") as refusal:
        client.completions.create(model="base", prompt="Hi")
    headers = refusal.value.response.headers
    assert 100 < int(headers["Retry-After"]) <= 151
    assert headers["x-ratelimit-remaining-tokens"] == "0"
    assert re.fullmatch(r"[23]m[\d.]+s", headers["x-ratelimit-reset-tokens"])
    assert server.metric("lorakeet_tenant_requests_total", tenant="frugal", result="limited") == 1


def test_an_edit_counts_without_a_restart_and_a_bad_one_does_not(server, folder):
    file, newcomer = folder / "tenants.yaml", {"name": "new", "apiKeys": ["new-key"], "adapters": ["sql"]}
    file.write_text(json.dumps([*TENANTS, newcomer]))
    wait_until(lambda: complete(server, "new", model="sql").status_code == 200)
    file.write_text(json.dumps([*TENANTS, newcomer | {"apiKeys": ["search-key"]}]))
    wait_until(lambda: not server.metric("lorakeet_tenants_file_valid"))
    assert "entry 7 (new): apiKeys.0 is also a key of entry 1 (search)" in server.log
    assert [complete(server, tenant).status_code for tenant in ("new", "wrong")] == [200, 401]
    file.write_text(json.dumps(TENANTS))
    wait_until(lambda: complete(server, "new").status_code == 401)
