"""Which pods keep which adapters warm."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

WARM_SHARE = 0.75
"""The share of a pod's host memory budget for warm adapters. The rest is for those loaded on demand."""
REBALANCE_BELOW = 0.75
"""Adapters are moved to a pod whose utilization is below this fraction of the mean."""


class PlacementRequest(NamedTuple):
    name: str
    size: int
    copies: int
    placed_on: Sequence[str] = ()
    held_on: Collection[str] = ()
    """Pods that have it in memory already."""


def place(
    requests: Sequence[PlacementRequest], budgets: Mapping[str, int], absent: Collection[str]
) -> dict[str, list[str]]:
    """Returns the pods that keep each adapter warm: keeps existing placements, fills gaps, then rebalances.

    Earlier requests have priority. `budgets` has the host memory of each pod that can take adapters. An
    `absent` pod, such as one whose container is restarting, keeps its adapters and gets no more.
    """
    capacity = {pod: max(1, budget * WARM_SHARE) for pod, budget in sorted(budgets.items())}
    used = Counter[str]()
    placed: dict[str, list[str]] = {request.name: [] for request in requests}

    def put(request: PlacementRequest, pod: str) -> None:
        placed[request.name].append(pod)
        used[pod] += request.size

    def fits(request: PlacementRequest, pod: str) -> bool:
        return pod not in placed[request.name] and used[pod] + request.size <= capacity[pod]

    for request in requests:
        for pod in request.placed_on:
            if len(placed[request.name]) < request.copies and (
                pod in absent or (pod in capacity and fits(request, pod))
            ):
                put(request, pod)
    for request in requests:
        if missing := request.copies - len(placed[request.name]):
            free = [pod for pod in capacity if fits(request, pod)]
            free.sort(key=lambda pod: (pod not in request.held_on, used[pod] - capacity[pod]))
            for pod in free[:missing]:
                put(request, pod)

    mean = sum(used[pod] for pod in capacity) / max(1, sum(capacity.values()))
    for target in [pod for pod in capacity if used[pod] < REBALANCE_BELOW * mean * capacity[pod]]:
        for request in requests:
            donors = [
                pod for pod in placed[request.name] if pod in capacity and used[pod] > mean * capacity[pod]
            ]
            if not donors or not fits(request, target) or used[target] >= mean * capacity[target]:
                continue
            donor = max(donors, key=lambda pod: used[pod] / capacity[pod])
            # The target must stay less full than the donor was, or the adapter would move back next time.
            if (used[target] + request.size) / capacity[target] < used[donor] / capacity[donor]:
                placed[request.name].remove(donor)
                used[donor] -= request.size
                put(request, target)
    return {name: sorted(pods) for name, pods in placed.items()}
