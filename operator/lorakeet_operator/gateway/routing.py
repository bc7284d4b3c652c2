"""Picks the pod for a request: by adapter and prefix affinity, with bounded load. No I/O and no clock."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from typing import Literal

from lorakeet.common.routing import Occupancy
from lorakeet_operator.gateway.affinity import Affinity

# Affinity may load a pod up to these multiples of the mean. The more it saves, the higher the bound.
ADAPTER_BOUND = 1.5
"""For a pod that has the adapter in memory, which saves a cold load."""
PREFERENCE_BOUND = 1.25
"""For a pod that has the prompt's prefix cached, or probably has the adapter on disk."""
LIGHT_LOAD = 4
"""Up to this many requests no bound applies: so few share a batch at almost no cost."""
PREFIXES_PER_POD = 8192

Match = Literal["prefix", "adapter", "none"]


class Pod:
    """This gateway's view of one server pod."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.ready = False
        self.draining = False
        """It has answered a request with 503, and has not been ready since."""
        self.failing_since: float | None = None
        """When the first of the probes that have failed in a row was sent. None while it answers."""
        self.catalog_number = -1
        self.has_tenants = False
        self.in_flight = 0
        self._other_gateways_load = 0
        self._models: set[str] = set()
        self._recently_routed: set[str] = set()
        self._prefixes = OrderedDict[int, None]()

    @property
    def load(self) -> int:
        return self.in_flight + self._other_gateways_load

    def observe(self, occupancy: Occupancy, own_requests: int) -> None:
        """Takes a probe's result. `own_requests` of the pod's requests came from this gateway."""
        self.ready = occupancy.ready
        self.has_tenants = occupancy.has_tenants
        self.draining &= not occupancy.ready
        self.catalog_number = -1 if occupancy.catalog_number is None else occupancy.catalog_number
        self._other_gateways_load = max(0, occupancy.requests - own_requests)
        # Keep recently routed adapters for one more probe: they may be loading, or newer than this report.
        self._models, self._recently_routed = {*occupancy.models, *self._recently_routed}, set()

    def record_request(self, affinity: Affinity) -> None:
        self._models.add(affinity.model)
        self._recently_routed.add(affinity.model)
        for prefix in reversed(affinity.prefixes):
            self._prefixes[prefix] = None
            self._prefixes.move_to_end(prefix)
        while len(self._prefixes) > PREFIXES_PER_POD:
            self._prefixes.popitem(last=False)

    def holds(self, model: str) -> bool:
        return model in self._models

    def shared_prefixes(self, affinity: Affinity) -> int:
        return next(
            (n for n, p in enumerate(affinity.prefixes) if p not in self._prefixes), len(affinity.prefixes)
        )


def choose(pods: Sequence[Pod], affinity: Affinity) -> tuple[Pod, Match]:
    mean = (sum(pod.load for pod in pods) + 1) / len(pods)

    def within(bound: float, pod: Pod) -> bool:
        return pod.load + 1 <= max(LIGHT_LOAD, bound * mean)

    def prefixes(pod: Pod) -> int:
        return pod.shared_prefixes(affinity) if within(PREFERENCE_BOUND, pod) else 0

    if not affinity.model:
        return min(pods, key=lambda pod: (pod.load, random.random())), "none"
    if holders := [pod for pod in pods if pod.holds(affinity.model) and within(ADAPTER_BOUND, pod)]:
        best = min(holders, key=lambda pod: (-prefixes(pod), pod.load, random.random()))
        return best, "prefix" if best.shared_prefixes(affinity) else "adapter"
    # Rendezvous hashing: every gateway picks the same pod, which is also the one that has it on its disk.
    # The least loaded pod is always within the bound.
    open_pods = [pod for pod in pods if within(PREFERENCE_BOUND, pod)]
    return max(open_pods, key=lambda pod: blake2b(f"{pod.url} {affinity.model}".encode()).digest()), "none"
