import time
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from lorakeet.api.metrics.adapters import SCRAPE_SECONDS, UsageByAdapter
from lorakeet.api.metrics.exposition import Histograms
from tests.api.script import ENDLESS
from tests.support.server import wait_until

PROMISED = {
    "lorakeet_adapter_load_seconds_count": {"stage"},
    "lorakeet_adapter_loads_total": {"result"},
    "lorakeet_adapter_lookups_total": {"tier"},
    "lorakeet_adapter_bytes": {"tier"},
    "lorakeet_adapters": {"tier"},
    "lorakeet_prompt_tokens_total": {"adapter", "track"},
    "lorakeet_generation_tokens_total": {"adapter", "track"},
    "lorakeet_requests_total": {"adapter", "track", "result"},
    "lorakeet_adapter_request_seconds_sum": {"adapter", "track"},
    "lorakeet_time_to_first_token_seconds_bucket": {"lora", "le"},
    "lorakeet_inter_token_seconds_bucket": {"lora", "le"},
    "lorakeet_request_seconds_bucket": {"lora", "le"},
    "lorakeet_queue_seconds_bucket": {"lora", "le"},
    "lorakeet_step_seconds_bucket": {"phase", "lora", "le"},
    "lorakeet_cpu_limit_cores": set(),
    "lorakeet_cpu_periods_total": set(),
    "lorakeet_cpu_throttled_periods_total": set(),
    "lorakeet_cpu_throttled_seconds_total": set(),
    "lorakeet_threads": {"pool"},
    "vllm:num_requests_waiting": set(),
    "vllm:num_requests_running": set(),
    "vllm:kv_cache_usage_perc": set(),
    "vllm:cache_config_info": {"block_size", "num_gpu_blocks", "kv_cache_size_tokens"},
    "vllm:lora_requests_info": {"max_lora", "running_lora_adapters", "waiting_lora_adapters"},
}


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_every_promised_metric_has_its_labels(server):
    found = {sample.name: set(sample.labels) for sample in server.samples()}
    assert {name: found.get(name) for name in PROMISED} == PROMISED


def test_a_request_is_counted_under_its_adapter(server):
    expected = [
        ("lorakeet_prompt_tokens_total", {"adapter": "large", "track": "stable"}, 3),
        ("lorakeet_generation_tokens_total", {"adapter": "large"}, 10),
        ("lorakeet_generation_tokens_total", {"adapter": ""}, 0),
        ("lorakeet_requests_total", {"adapter": "large", "result": "success"}, 1),
        ("lorakeet_requests_total", {"adapter": "large", "result": "rejected"}, 1),
        ("lorakeet_requests_total", {"adapter": "_other", "result": "rejected"}, 1),
        ("lorakeet_adapter_request_seconds_count", {"adapter": "large"}, 1),
        ("lorakeet_time_to_first_token_seconds_count", {"lora": "true"}, 2),
        ("lorakeet_queue_seconds_count", {"lora": "true"}, 2),
        ("lorakeet_inter_token_seconds_count", {"lora": "true"}, 8),
        ("lorakeet_request_seconds_count", {"lora": "true"}, 1),
    ]
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    before = [server.metric(name, **labels) for name, labels, _ in expected]
    steps = server.metric("lorakeet_step_seconds_count", phase="decode", lora="true")
    body = {"model": "large", "prompt": "abc", "max_tokens": 5, "n": 2, "ignore_eos": True}
    for change in ({}, {"prompt": ""}, {"model": "stranger"}):
        server.http.post("/v1/completions", json=body | change)
    grown = [
        server.metric(name, **labels) - old for (name, labels, _), old in zip(expected, before, strict=True)
    ]
    assert grown == [amount for *_, amount in expected]
    assert server.metric("lorakeet_step_seconds_count", phase="decode", lora="true") > steps
    assert "stranger" not in server.http.get("/metrics").text


def test_the_pickers_gauges_follow_what_runs_and_an_idle_adapter_stays_warm(server):
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"model": "small", "n": 34}):
        wait_until(lambda: server.metric("vllm:num_requests_running") == 32)
        assert server.metric("vllm:num_requests_waiting") == 2
        assert 0 < server.metric("vllm:kv_cache_usage_perc") <= 1
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    (info,) = [sample for sample in server.samples() if sample.name == "vllm:lora_requests_info"]
    resident = info.labels["running_lora_adapters"].split(",")
    assert "small" in resident and len(resident) == server.metric("lorakeet_adapters", tier="device")
    assert info.labels["waiting_lora_adapters"] == ""
    assert server.metric("vllm:lora_requests_info") == info.value <= time.time()


def test_adapters_past_the_limit_share_a_label_until_one_is_unloaded():
    usages = UsageByAdapter(max_adapters=2)
    usages.serve(dict.fromkeys("abc", False))

    def counts():
        found = samples(usages.text())
        return {s.labels["adapter"]: s.value for s in found if s.name == "lorakeet_prompt_tokens_total"}

    for name in "abcc":
        usages.of(name, "stable").prompt_tokens += 1
    assert counts() == {"": 0, "a": 1, "b": 1, "_other": 2}
    usages.serve(dict.fromkeys("bc", False))
    usages.of("c", "stable").prompt_tokens += 1
    assert counts() == {"": 0, "b": 1, "c": 1, "_other": 2}


def test_a_called_adapter_takes_an_idle_ones_label_and_shows_zero_before_it_counts(monkeypatch):
    usages = UsageByAdapter(max_adapters=2)
    usages.serve({"a": False, "b": False, "c": True})

    def counts():
        found = [s for s in samples(usages.text()) if s.name == "lorakeet_prompt_tokens_total"]
        return {s.labels["adapter"]: s.value for s in found if s.labels["track"] == "stable"}

    assert counts() == {"": 0, "_other": 0, "a": 0, "b": 0}
    usages.of("c", "stable").prompt_tokens += 1
    assert counts() == {"": 0, "_other": 1, "a": 0, "c": 0}
    later = time.monotonic() + SCRAPE_SECONDS
    monkeypatch.setattr("lorakeet.api.metrics.adapters.time", SimpleNamespace(monotonic=lambda: later))
    usages.of("c", "stable").prompt_tokens += 1
    assert counts() == {"": 0, "_other": 1, "a": 0, "c": 1}


def test_a_histogram_counts_a_value_on_a_bound_within_it():
    histograms = Histograms("h_seconds", "Help.", [1, 2], kind=["x"])
    for value in (1, 1.5, 7):
        histograms.text()
        histograms.of("x").observe(value)
    found = [(sample.labels.get("le"), sample.value) for sample in samples(histograms.text())]
    assert found == [("1.0", 1), ("2.0", 2), ("+Inf", 3), (None, 3), (None, 9.5)]
