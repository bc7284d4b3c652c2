"""Which pods keep which adapters warm."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

WARM_SHARE = 0.75
"""Of a pod's host budget. The rest is for adapters that requests bring in."""
UNEVEN = 0.75
"""A pod with less than this share of the mean fill takes adapters from the others."""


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
    """Earlier wishes get room first. `budgets` has the pods that can take more; an `absent` pod, such as
    one whose container restarts, only keeps what it has."""
    room = {pod: max(1, budget * WARM_SHARE) for pod, budget in sorted(budgets.items())}
    used = Counter[str]()
    placed: dict[str, list[str]] = {request.name: [] for request in requests}

    def put(request: PlacementRequest, pod: str) -> None:
        placed[request.name].append(pod)
        used[pod] += request.size

    def fits(request: PlacementRequest, pod: str) -> bool:
        return pod not in placed[request.name] and used[pod] + request.size <= room[pod]

    for request in requests:
        for pod in request.placed_on:
            if len(placed[request.name]) < request.copies and (
                pod in absent or (pod in room and fits(request, pod))
            ):
                put(request, pod)
    for request in requests:
        if missing := request.copies - len(placed[request.name]):
            free = [pod for pod in room if fits(request, pod)]
            free.sort(key=lambda pod: (pod not in request.held_on, used[pod] - room[pod]))
            for pod in free[:missing]:
                put(request, pod)

    mean = sum(used[pod] for pod in room) / max(1, sum(room.values()))
    for taker in [pod for pod in room if used[pod] < UNEVEN * mean * room[pod]]:
        for request in requests:
            givers = [pod for pod in placed[request.name] if pod in room and used[pod] > mean * room[pod]]
            if not givers or not fits(request, taker) or used[taker] >= mean * room[taker]:
                continue
            giver = max(givers, key=lambda pod: used[pod] / room[pod])
            # The taker must stay below where the giver was, or the adapter would move back next time.
            if (used[taker] + request.size) / room[taker] < used[giver] / room[giver]:
                placed[request.name].remove(giver)
                used[giver] -= request.size
                put(request, taker)
    return {name: sorted(pods) for name, pods in placed.items()}
