"""Which pods keep which adapters warm."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

WARM_SHARE = 0.75
"""Of a pod's host budget. The rest is for adapters that requests bring in."""
UNEVEN = 0.75
"""A pod with less than this share of the mean fill takes adapters from the others."""


class Wish(NamedTuple):
    name: str
    size: int
    copies: int
    placed_on: Sequence[str] = ()
    held_on: Collection[str] = ()
    """Pods that have it in memory already."""


def place(
    wishes: Sequence[Wish], budgets: Mapping[str, int], absent: Collection[str]
) -> dict[str, list[str]]:
    """Earlier wishes get room first. `budgets` has the pods that can take more; an `absent` pod, such as
    one whose container restarts, only keeps what it has."""
    room = {pod: max(1, budget * WARM_SHARE) for pod, budget in sorted(budgets.items())}
    used = Counter[str]()
    placed: dict[str, list[str]] = {wish.name: [] for wish in wishes}

    def put(wish: Wish, pod: str) -> None:
        placed[wish.name].append(pod)
        used[pod] += wish.size

    def fits(wish: Wish, pod: str) -> bool:
        return pod not in placed[wish.name] and used[pod] + wish.size <= room[pod]

    for wish in wishes:
        for pod in wish.placed_on:
            if len(placed[wish.name]) < wish.copies and (pod in absent or (pod in room and fits(wish, pod))):
                put(wish, pod)
    for wish in wishes:
        if missing := wish.copies - len(placed[wish.name]):
            free = [pod for pod in room if fits(wish, pod)]
            free.sort(key=lambda pod: (pod not in wish.held_on, used[pod] - room[pod]))
            for pod in free[:missing]:
                put(wish, pod)

    mean = sum(used[pod] for pod in room) / max(1, sum(room.values()))
    for taker in [pod for pod in room if used[pod] < UNEVEN * mean * room[pod]]:
        for wish in wishes:
            givers = [pod for pod in placed[wish.name] if pod in room and used[pod] > mean * room[pod]]
            if not givers or not fits(wish, taker) or used[taker] >= mean * room[taker]:
                continue
            giver = max(givers, key=lambda pod: used[pod] / room[pod])
            # The taker must stay below where the giver was, or the adapter would move back next time.
            if (used[taker] + wish.size) / room[taker] < used[giver] / room[giver]:
                placed[wish.name].remove(giver)
                used[giver] -= wish.size
                put(wish, taker)
    return {name: sorted(pods) for name, pods in placed.items()}
