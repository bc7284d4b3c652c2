"""Usage by tenant. Every series exists, at zero, from the moment that its tenant does."""

import time
from collections.abc import Callable, Iterable

from lorakeet.api.metrics.exposition import Histogram, family, labels, single
from lorakeet.common.tenants import Tenancy, Tenant

_FIRST_TOKEN = "lorakeet_tenant_time_to_first_token_seconds"
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_KEPT_SECONDS = 600
"""A removed tenant's series stay this long, so that its last tokens are scraped."""


class TenantUsage:
    def __init__(self, name: str) -> None:
        self.labels = labels(tenant=name)
        self.tokens = dict.fromkeys(("prompt", "cached", "output"), 0)
        self.results = dict.fromkeys(("success", "cancelled", "rejected", "limited", "error"), 0)
        self.limited = dict.fromkeys(("concurrent_requests", "tokens_per_minute"), 0)
        self.in_flight = 0
        self.first_token = Histogram(_FIRST_TOKEN, self.labels, _BUCKETS)


class UsageByTenant:
    def __init__(self) -> None:
        self.unauthorized = 0
        self.is_file_valid: Callable[[], bool] | None = None
        self._usages: dict[str, TenantUsage] = {}
        self._tenants: dict[str, Tenant] = {}
        self._removed_at: dict[str, float] = {}

    def apply(self, tenancy: Tenancy | None) -> None:
        """Keys with full access count under the name "", once there are tenants."""
        self._tenants = {tenant.name: tenant for tenant in tenancy.tenants} if tenancy else {}
        names = ["", *self._tenants] if tenancy else []
        self._usages |= {name: TenantUsage(name) for name in names if name not in self._usages}
        removed = self._usages.keys() - names
        self._removed_at = {name: self._removed_at.get(name, time.monotonic()) for name in removed}

    def of(self, tenant: str) -> TenantUsage | None:
        return self._usages.get(tenant)

    def text(self) -> str:
        for name, removed_at in list(self._removed_at.items()):
            if self._usages[name].in_flight:
                self._removed_at[name] = time.monotonic()
            elif time.monotonic() - removed_at > _KEPT_SECONDS:
                del self._usages[name], self._removed_at[name]
        if not self._usages:
            return ""
        text = self.text_of(self._usages) + single(
            "lorakeet_unauthorized_requests_total",
            "counter",
            "Requests with no valid key.",
            self.unauthorized,
        )
        if self.is_file_valid:
            help = "0 while the tenants file is refused, and an earlier one is in force."
            text += single("lorakeet_tenants_file_valid", "gauge", help, int(self.is_file_valid()))
        return text

    def text_of(self, names: Iterable[str]) -> str:
        usages = [self._usages[name] for name in names]
        tenants = [
            (self._usages[name].labels, self._tenants[name]) for name in names if name in self._tenants
        ]

        def series(name: str, kind: str, help: str, values: Iterable[tuple[str, float]]) -> str:
            return family(name, kind, help, [f"{name}{{{labels}}} {value}\n" for labels, value in values])

        def counters(
            name: str, help: str, label: str, counts: Callable[[TenantUsage], dict[str, int]]
        ) -> str:
            lines = [
                f'{name}{{{u.labels},{label}="{key}"}} {n}\n' for u in usages for key, n in counts(u).items()
            ]
            return family(name, "counter", help, lines)

        parts = [
            counters(
                "lorakeet_tenant_tokens_total", "Prompts include cached tokens.", "kind", lambda u: u.tokens
            ),
            counters(
                "lorakeet_tenant_requests_total", "Requests that have ended.", "result", lambda u: u.results
            ),
            counters(
                "lorakeet_tenant_limited_total",
                "Requests that a limit refused.",
                "limit",
                lambda u: u.limited,
            ),
            family(
                _FIRST_TOKEN,
                "histogram",
                "From a request's arrival to its first token.",
                [usage.first_token.text() for usage in usages],
            ),
            series(
                "lorakeet_tenant_requests_in_flight",
                "gauge",
                "Requests that wait or run on this pod.",
                [(usage.labels, usage.in_flight) for usage in usages],
            ),
            series(
                "lorakeet_tenant_limit",
                "gauge",
                "A limit, for the deployment as a whole.",
                [
                    (f'{own},limit="{limit}"', value)
                    for own, tenant in tenants
                    for limit, value in vars(tenant.limits).items()
                    if value is not None
                ],
            ),
            series(
                "lorakeet_tenant_weight",
                "gauge",
                "Its share of a busy engine.",
                [(own, tenant.weight) for own, tenant in tenants],
            ),
        ]
        return "".join(parts)
