"""How many pods `spec.autoscaling` asks for."""

import math

from lorakeet.common.routing import Demand
from lorakeet_operator.plan.pods import Server
from lorakeet_operator.resources.deployment import Autoscaling


class Autoscaler:
    """Follows the load up once it has stayed high for one window, and down once low for another."""

    def __init__(self, replicas: int, now: float) -> None:
        self._replicas = replicas
        # A new operator has seen no load yet, so it starts both windows from the present count.
        self._last_wanted = {replicas: now}

    def decide(
        self,
        spec: Autoscaling,
        servers: list[Server],
        gateways: list[Demand | None],
        needed: bool,
        now: float,
    ) -> int:
        """`gateways` has None for one that does not answer. `needed`: some pod has other work to do."""
        demands = [demand for demand in gateways if demand]
        load = sum(one.report.running + one.report.waiting for one in servers if one.report and one.answering)
        load += sum(demand.held for demand in demands)
        wanted = max(math.ceil(load / spec.target_requests), int(needed))
        if any(server.ready and not server.answering for server in servers):
            wanted = max(wanted, self._replicas)
        wanted = min(wanted, spec.max_replicas)
        self._last_wanted[wanted] = now

        low, high = (
            min(self._within(spec.scale_up_seconds, now)),
            max(self._within(spec.scale_down_seconds, now)),
        )
        # Short requests fall between reports, so the last pod goes only on the gateways' word.
        idle = 0 < len(demands) == len(gateways) and all(
            demand.idle_seconds >= spec.scale_down_seconds for demand in demands
        )
        keeps_one = wanted > 0 or (self._replicas > 0 and not idle)
        replicas = max(min(max(self._replicas, low), high), int(keeps_one), spec.min_replicas)
        self._replicas = min(replicas, spec.max_replicas)
        return self._replicas

    def _within(self, window: float, now: float) -> list[int]:
        return [count for count, when in self._last_wanted.items() if now - when <= window]
