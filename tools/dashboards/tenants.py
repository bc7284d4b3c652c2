"""What the Tenants dashboard shows: usage, latency and refusals."""

from tools.dashboards.grafana import Dashboard, Panel
from tools.dashboards.promql import percentile, rate, series, total

CHOSEN = 'tenant=~"$tenant"'
TOKENS, REQUESTS = "lorakeet_tenant_tokens_total", "lorakeet_tenant_requests_total"
FIRST_TOKEN = "lorakeet_tenant_time_to_first_token_seconds"
IN_FLIGHT = total("lorakeet_tenant_requests_in_flight", CHOSEN, by="tenant")


def tokens(kind: str) -> str:
    return rate(TOKENS, CHOSEN, f'kind=~"{kind}"', by="tenant")


def limit(name: str) -> str:
    """Every pod reports the whole deployment's limit."""
    matcher = f'limit="{name}"'
    return f"max by (tenant) ({series('lorakeet_tenant_limit', CHOSEN, matcher)})"


def panel(title: str, unit: str, description: str, expression: str, legend: str = "{{tenant}}") -> Panel:
    """Keys with full access have no tenant, and so would have no legend."""
    named = f'label_replace({expression}, "tenant", "(full access)", "tenant", "")'
    return Panel(title, unit, description, {legend: named})


PANELS = [
    panel("Output tokens per second", "short", "Cancelled requests are included.", tokens("output")),
    panel("Prompt tokens per second", "short", "Cached tokens are included.", tokens("prompt")),
    panel(
        "Prompt tokens from the prefix cache",
        "percentunit",
        "Tenants share no cached prefix.",
        f"{tokens('cached')} / {tokens('prompt')}",
    ),
    panel(
        "Tokens used in the 24 hours before",
        "short",
        "Prompt tokens include the cached ones.",
        f"sum by (tenant, kind) (increase({series(TOKENS, CHOSEN)}[24h]))",
        legend="{{tenant}} {{kind}}",
    ),
    *(
        panel(
            f"Time to first token, p{rank}",
            "s",
            "From arrival. It includes the queue and the load of a cold adapter.",
            percentile(rank, FIRST_TOKEN, CHOSEN, by="le, tenant"),
        )
        for rank in (50, 99)
    ),
    panel("Requests", "reqps", "Requests that ended, in any way.", rate(REQUESTS, CHOSEN, by="tenant")),
    panel("Requests in flight", "short", "Over all pods.", IN_FLIGHT),
    panel(
        "Requests that did not succeed",
        "reqps",
        "Limited: a 429 for the tenant's own limit. Rejected: any other 4xx.",
        rate(REQUESTS, CHOSEN, 'result!="success"', by="tenant, result") + " > 0",
        legend="{{tenant}} {{result}}",
    ),
    panel(
        "Use of concurrentRequests",
        "percentunit",
        "Of tenants that have this limit.",
        f"{IN_FLIGHT} / {limit('concurrent_requests')}",
    ),
    panel(
        "Use of tokensPerMinute",
        "percentunit",
        "Prompt and output tokens, of tenants that have this limit.",
        f"60 * {tokens('prompt|output')} / {limit('tokens_per_minute')}",
    ),
    panel(
        "Refusals by limit",
        "reqps",
        "Which of its limits a tenant ran into.",
        rate("lorakeet_tenant_limited_total", CHOSEN, by="tenant, limit"),
        legend="{{tenant}} {{limit}}",
    ),
    Panel(
        "Requests with a wrong key",
        "reqps",
        "They belong to no tenant. The gateway also counts those that it relays from a server.",
        {
            "servers": rate("lorakeet_unauthorized_requests_total"),
            "gateway": rate("lorakeet_gateway_requests_total", 'code="401"'),
        },
    ),
]

TENANTS = Dashboard("Tenants", PANELS, label="tenant", label_source=series(TOKENS, 'tenant!=""'))
