"""How many pods `spec.autoscaling` asks for."""

import math

from lorakeet.common.routing import Demand
from lorakeet_operator.plan.pods import ServerPod
from lorakeet_operator.resources.deployment import Autoscaling


class Autoscaler:
    """Computes the replica count from the load, with stabilization windows like an HPA's.

    It scales up to the lowest recommendation of the scale-up window, and down to the highest of the
    scale-down window.
    """

    def __init__(self, replicas: int, now: float) -> None:
        self._replicas = replicas
        # A new operator has seen no load yet, so it starts both windows from the present count.
        self._last_recommended = {replicas: now}

    def decide(
        self,
        spec: Autoscaling,
        servers: list[ServerPod],
        gateways: list[Demand | None],
        needs_pod: bool,
        now: float,
    ) -> int:
        """Returns the replica count.

        `gateways` has None for a gateway that does not answer. `needs_pod` keeps one pod even with no load,
        for example to check a new adapter.
        """
        demands = [demand for demand in gateways if demand]
        load = sum(one.report.running + one.report.waiting for one in servers if one.report and one.reachable)
        load += sum(demand.held for demand in demands)
        recommended = max(math.ceil(load / spec.target_requests), int(needs_pod))
        if any(server.ready and not server.reachable for server in servers):
            recommended = max(recommended, self._replicas)
        recommended = min(recommended, spec.max_replicas)
        self._last_recommended[recommended] = now

        low, high = (
            min(self._recommendations_within(spec.scale_up_seconds, now)),
            max(self._recommendations_within(spec.scale_down_seconds, now)),
        )
        # Polling can miss short requests, so scale to zero only when every gateway reports being idle.
        idle = 0 < len(demands) == len(gateways) and all(
            demand.idle_seconds >= spec.scale_down_seconds for demand in demands
        )
        keeps_one = recommended > 0 or (self._replicas > 0 and not idle)
        replicas = max(min(max(self._replicas, low), high), int(keeps_one), spec.min_replicas)
        self._replicas = min(replicas, spec.max_replicas)
        return self._replicas

    def _recommendations_within(self, window: float, now: float) -> list[int]:
        return [count for count, when in self._last_recommended.items() if now - when <= window]
