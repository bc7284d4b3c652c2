"""Which pod gets a request. No I/O and no clock."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from typing import Literal

from lorakeet.common.routing import Occupancy
from lorakeet_operator.gateway.affinity import Affinity

# How far above the mean load a request may take a pod: the more it saves by going there, the further.
ADAPTER_BOUND = 1.5
"""To spare it a cold load."""
PREFERENCE_BOUND = 1.25
"""To find its prefix, or its adapter on the disk."""
LIGHT_LOAD = 4
"""Up to this many requests no bound applies: so few share a batch at almost no cost."""
PREFIXES_PER_POD = 8192

Match = Literal["prefix", "adapter", "none"]


class Pod:
    """What one gateway believes of one server pod."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.ready = False
        self.catalog_number = -1
        self.in_flight = 0
        self._from_others = 0
        self._models: set[str] = set()
        self._asked_for: set[str] = set()
        self._prefixes = OrderedDict[int, None]()

    @property
    def load(self) -> int:
        return self.in_flight + self._from_others

    def observe(self, occupancy: Occupancy, own: int) -> None:
        """`own` of its requests are this gateway's."""
        self.ready = occupancy.ready
        self.catalog_number = -1 if occupancy.catalog_number is None else occupancy.catalog_number
        self._from_others = max(0, occupancy.requests - own)
        # What it was asked for lately may be loading, or have come after it answered.
        self._models, self._asked_for = {*occupancy.models, *self._asked_for}, set()

    def remember(self, wanted: Affinity) -> None:
        self._models.add(wanted.model)
        self._asked_for.add(wanted.model)
        for prefix in reversed(wanted.prefixes):
            self._prefixes[prefix] = None
            self._prefixes.move_to_end(prefix)
        while len(self._prefixes) > PREFIXES_PER_POD:
            self._prefixes.popitem(last=False)

    def holds(self, model: str) -> bool:
        return model in self._models

    def shared_prefixes(self, wanted: Affinity) -> int:
        return next(
            (n for n, p in enumerate(wanted.prefixes) if p not in self._prefixes), len(wanted.prefixes)
        )


def choose(pods: Sequence[Pod], wanted: Affinity) -> tuple[Pod, Match]:
    mean = (sum(pod.load for pod in pods) + 1) / len(pods)

    def within(bound: float, pod: Pod) -> bool:
        return pod.load + 1 <= max(LIGHT_LOAD, bound * mean)

    def prefixes(pod: Pod) -> int:
        return pod.shared_prefixes(wanted) if within(PREFERENCE_BOUND, pod) else 0

    if not wanted.model:
        return min(pods, key=lambda pod: (pod.load, random.random())), "none"
    if holders := [pod for pod in pods if pod.holds(wanted.model) and within(ADAPTER_BOUND, pod)]:
        best = min(holders, key=lambda pod: (-prefixes(pod), pod.load, random.random()))
        return best, "prefix" if best.shared_prefixes(wanted) else "adapter"
    # Rendezvous hashing: every gateway picks the same pod, which is also the one that has it on its disk.
    # The least loaded pod is always within the bound.
    open_pods = [pod for pod in pods if within(PREFERENCE_BOUND, pod)]
    return max(open_pods, key=lambda pod: blake2b(f"{pod.url} {wanted.model}".encode()).digest()), "none"
