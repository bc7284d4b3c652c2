"""What the Serving, Adapters and CPU dashboards show."""

from tools.dashboards.grafana import Dashboard, Panel
from tools.dashboards.promql import mean, of_operator, operator_rate, percentile, rate, series, total

CHOSEN = 'adapter=~"$adapter"'
BASE, ADAPTERS = 'adapter=""', f'adapter!="", {CHOSEN}'
LORA = {"base": 'lora="false"', "adapters": 'lora="true"'}


def base_beside_adapters(metric: str, *matchers: str) -> dict[str, str]:
    return {
        f"{who} p{rank}": percentile(rank, metric, lora, *matchers)
        for who, lora in LORA.items()
        for rank in (50, 99)
    }


def of_canaries(expression: str) -> str:
    """Keeps the adapters whose canary has had a request in the time shown."""
    canaries = series("lorakeet_requests_total", 'track="canary"', CHOSEN)
    return f"({expression}) and on (adapter) (increase({canaries}[$__range]) > 0)"


GENERATED, PROMPTED = "lorakeet_generation_tokens_total", "lorakeet_prompt_tokens_total"
REQUESTS, LOAD = "lorakeet_requests_total", "lorakeet_adapter_load_seconds"
LOOKUPS, READY = "lorakeet_adapter_lookups_total", "lorakeet_operator_adapter_ready_seconds"
ADAPTER_SECONDS = "lorakeet_adapter_request_seconds"
WHOLE_LOAD, FAILED, ACCEPTED = 'stage="total"', 'result!="success"', 'result!="rejected"'

SERVING = [
    Panel(
        "Output tokens per second",
        "short",
        "Tokens generated, over all pods.",
        {"base": rate(GENERATED, BASE), "adapters": rate(GENERATED, ADAPTERS)},
    ),
    Panel(
        "Prompt tokens per second",
        "short",
        "Cached tokens are included.",
        {"base": rate(PROMPTED, BASE), "adapters": rate(PROMPTED, ADAPTERS)},
    ),
    Panel(
        "Requests",
        "reqps",
        "Requests that ended, by how.",
        {"{{result}}": rate(REQUESTS, CHOSEN, by="result")},
    ),
    Panel(
        "Time to first token",
        "s",
        "From arrival. It includes the queue and the load of a cold adapter.",
        base_beside_adapters("lorakeet_time_to_first_token_seconds"),
    ),
    Panel(
        "Inter-token latency",
        "s",
        "Between two tokens of one sequence.",
        base_beside_adapters("lorakeet_inter_token_seconds"),
    ),
    Panel(
        "Request latency",
        "s",
        "From arrival to the end, of requests that succeeded.",
        base_beside_adapters("lorakeet_request_seconds"),
    ),
    Panel(
        "Request latency by adapter, mean",
        "s",
        "The ten slowest of those chosen. The histograms above are not kept by adapter.",
        {"{{adapter}}": f"topk(10, {mean(ADAPTER_SECONDS, ADAPTERS, by='adapter')} > 0)"},
    ),
    Panel(
        "Queue",
        "short",
        "Sequences in a batch, and those that wait for room or for an adapter.",
        {"running": total("vllm:num_requests_running"), "waiting": total("vllm:num_requests_waiting")},
    ),
    Panel(
        "Time in the queue",
        "s",
        "A sequence's wait in the engine for its first step.",
        base_beside_adapters("lorakeet_queue_seconds"),
    ),
    Panel(
        "KV cache in use",
        "percentunit",
        "When it is full, sequences wait or are preempted.",
        {"{{pod}}": total("vllm:kv_cache_usage_perc", by="pod")},
    ),
    Panel(
        "Decode step",
        "s",
        "Steps whose batch has no adapter, beside steps whose batch has any.",
        base_beside_adapters("lorakeet_step_seconds", 'phase="decode"'),
    ),
    Panel(
        "Preemptions",
        "ops",
        "Sequences put back for want of KV cache. Their work is done again.",
        {"{{pod}}": rate("lorakeet_preemptions_total", by="pod")},
    ),
    Panel(
        "Server pods",
        "short",
        "As the operator sees them.",
        {"{{state}}": of_operator("lorakeet_operator_replicas")},
    ),
    Panel(
        "Gateway: responses",
        "reqps",
        "By HTTP status.",
        {"{{code}}": rate("lorakeet_gateway_requests_total", by="code")},
    ),
    Panel(
        "Gateway: routes",
        "reqps",
        "What the chosen pod already held: the prompt's prefix, the adapter, or neither.",
        {"{{match}}": rate("lorakeet_gateway_routes_total", by="match")},
    ),
    Panel(
        "Gateway: open requests",
        "short",
        "Held ones wait for a server pod to be ready.",
        {
            "in flight": total("lorakeet_gateway_in_flight_requests"),
            "held": total("lorakeet_gateway_held_requests"),
        },
    ),
]

ADAPTER_PANELS = [
    Panel(
        "Load latency by stage, mean",
        "s",
        "Fetch reads the source, pack converts, and upload copies to the device.",
        {"{{stage}}": mean(LOAD, by="stage")},
    ),
    Panel(
        "Load latency by stage, p99",
        "s",
        "The slowest loads.",
        {"{{stage}}": percentile(99, LOAD, by="le, stage")},
    ),
    Panel(
        "Load latency by stage, mean since pods started",
        "s",
        "Stays between loads, and counts those that came before a pod's first scrape.",
        {"{{stage}}": f"{total(f'{LOAD}_sum', by='stage')} / {total(f'{LOAD}_count', by='stage')}"},
    ),
    Panel(
        "Loads",
        "ops",
        "Refused: the adapter does not fit the base. Error: its source or the pod failed.",
        {"{{result}}": rate("lorakeet_adapter_loads_total", by="result")},
    ),
    Panel(
        "Hit rate by tier",
        "percentunit",
        "Where requests found their adapter. At disk and source they wait for a load.",
        {"{{tier}}": f"{rate(LOOKUPS, by='tier')} / ignoring (tier) group_left {rate(LOOKUPS)}"},
    ),
    Panel(
        "Bytes by tier", "bytes", "Over all pods.", {"{{tier}}": total("lorakeet_adapter_bytes", by="tier")}
    ),
    Panel(
        "Adapters by tier",
        "short",
        "Over all pods: an adapter counts once in each pod that holds it.",
        {"{{tier}}": total("lorakeet_adapters", by="tier")},
    ),
    Panel(
        "Busiest adapters, output tokens per second",
        "short",
        "Past the label limit, adapters count as _other.",
        {"{{adapter}}": f"topk(10, {rate(GENERATED, ADAPTERS, by='adapter')})"},
    ),
    Panel(
        "Requests that did not succeed",
        "reqps",
        "The ten adapters with the most.",
        {"{{adapter}} {{result}}": f"topk(10, {rate(REQUESTS, ADAPTERS, FAILED, by='adapter, result')})"},
    ),
    Panel(
        "Canary beside stable: requests",
        "reqps",
        "Empty while no adapter has a canary.",
        {"{{adapter}} {{track}} {{result}}": of_canaries(rate(REQUESTS, by="adapter, track, result"))},
    ),
    Panel(
        "Canary beside stable: mean latency",
        "s",
        "Of requests that succeeded.",
        {"{{adapter}} {{track}}": of_canaries(mean(ADAPTER_SECONDS, by="adapter, track"))},
    ),
    Panel(
        "Canary beside stable: answer length",
        "short",
        "Output tokens a request, leaving out requests that were rejected.",
        {
            "{{adapter}} {{track}}": of_canaries(
                f"{rate(GENERATED, by='adapter, track')} / {rate(REQUESTS, ACCEPTED, by='adapter, track')}"
            )
        },
    ),
    Panel(
        "LoRAAdapters by state",
        "short",
        "kubectl describe gives the cause of each failure.",
        {"{{state}}": of_operator("lorakeet_operator_adapters")},
    ),
    Panel(
        "Operator: time to Ready, mean",
        "s",
        "From first seeing an adapter's spec, over all deployments.",
        {"mean": f"{operator_rate(f'{READY}_sum')} / {operator_rate(f'{READY}_count')}"},
    ),
    Panel(
        "Operator: passes",
        "ops",
        "Over all deployments. One that ends in an error is tried again.",
        {"{{result}}": operator_rate("lorakeet_operator_reconciles_total", by="result")},
    ),
]

THROTTLED = rate("lorakeet_cpu_throttled_periods_total", by="pod")
PERIODS = rate("lorakeet_cpu_periods_total", by="pod")

CPU = [
    Panel(
        "Throttled periods",
        "percentunit",
        "The share of scheduler periods in which the pod's CPU quota ran out.",
        {"{{pod}}": f"{THROTTLED} / clamp_min({PERIODS}, 1e-9)"},
    ),
    Panel(
        "Adapter load latency, p99",
        "s",
        "If it rises with throttling, the CPU limit is what slows loads.",
        {"{{pod}}": percentile(99, LOAD, WHOLE_LOAD, by="le, pod")},
    ),
    Panel(
        "Inter-token latency, p99",
        "s",
        "A throttled engine stalls every stream.",
        {"{{pod}}": percentile(99, "lorakeet_inter_token_seconds", by="le, pod")},
    ),
    Panel(
        "Request latency, mean",
        "s",
        "Of the adapters chosen. It shows whether they are slower on a throttled pod.",
        {"{{pod}}": mean(ADAPTER_SECONDS, CHOSEN, by="pod")},
    ),
    Panel(
        "Time throttled",
        "short",
        "Seconds a second, summed over cores, spent waiting for the next period.",
        {"{{pod}}": rate("lorakeet_cpu_throttled_seconds_total", by="pod")},
    ),
    Panel(
        "CPU limit",
        "short",
        "In cores: the least of the cgroup's quota and the affinity mask.",
        {"{{pod}}": total("lorakeet_cpu_limit_cores", by="pod")},
    ),
    Panel(
        "Threads by pool",
        "short",
        "The largest of any pod. intra_op is one rank's compute threads.",
        {"{{pool}}": f"max by (pool) ({series('lorakeet_threads')})"},
    ),
]

DASHBOARDS = {
    title.lower(): Dashboard(title, panels, label="adapter", label_source=series(REQUESTS, 'adapter!=""'))
    for title, panels in {"Serving": SERVING, "Adapters": ADAPTER_PANELS, "CPU": CPU}.items()
}
