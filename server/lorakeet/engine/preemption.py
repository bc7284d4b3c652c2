"""Chooses which sequences are preempted. Importing this loads no torch."""

from collections.abc import Callable, Collection

from lorakeet.engine.flows import Flow
from lorakeet.engine.sequence import Sequence

_SERVICE_PER_LOST_TOKEN = 5
"""So at most a fifth of a flow's service goes to computing again what it has lost to other adapters."""


def tokens_held(flow: Flow) -> int:
    return sum(sequence.num_tokens for sequence in flow.running)


def victim_for_decode(flows: Collection[Flow]) -> Sequence:
    """When the KV cache is full: the last sequence of the flow that holds the most of it.

    A flow keeps its first sequence for as long as another has two, so every flow makes progress.
    """
    if several := [flow for flow in flows if len(flow.running) > 1]:
        return max(several, key=lambda flow: tokens_held(flow) / flow.weight).running[-1]
    return max(
        (flow.running[0] for flow in flows if flow.running), key=lambda sequence: sequence.arrival_time
    )


def victim_for_admission(
    flows: Collection[Flow], starved: Flow, size: Callable[[Sequence], int]
) -> Sequence | None:
    """A sequence to make way for the starved flow's first waiting one. `size` measures what is short.

    Its flow has been served more, and afterwards still holds four times what the starved flow has, plus what
    that asks for. So busy flows do not preempt each other: their shares even out as their sequences end.
    """

    def share_left(flow: Flow) -> float:
        return sum(map(size, flow.running[:-1])) / flow.weight

    ahead = [flow for flow in flows if flow is not starved and flow.virtual_time >= starved.virtual_time]
    largest = max(ahead, key=share_left, default=None)
    wanted_share = (4 * sum(map(size, starved.running)) + size(starved.waiting[0])) / starved.weight
    return largest.running[-1] if largest and share_left(largest) >= wanted_share else None


def flow_to_evict(flows: Collection[Flow], starved: Flow) -> Flow | None:
    """A flow whose sequences all make way, so that its adapter's room can go to the starved flow's.

    That wastes much work, so it is done only to a flow that has most of the running sequences with adapters,
    for one that asks for far less, and not again until the work that was lost is small beside the work done.
    """
    with_adapters = [flow for flow in flows if flow.running and flow.running[0].adapter]
    largest = max(with_adapters, key=lambda flow: len(flow.running), default=None)
    if largest is None or largest.virtual_time < max(starved.virtual_time, largest.protected_until):
        return None
    others = sum(len(flow.running) for flow in with_adapters) - len(largest.running)
    return (
        largest
        if len(largest.running) > max(others, 2 * len(starved.waiting)) and largest is not starved
        else None
    )


def protect(flow: Flow, num_lost_tokens: int) -> None:
    """An evicted flow is not evicted again until it has been served several times what it has lost."""
    flow.protected_until = flow.virtual_time + _SERVICE_PER_LOST_TOKEN * num_lost_tokens / flow.weight


def credit_cache_hit(flow: Flow, num_tokens: int) -> None:
    """What a preempted sequence finds in the prefix cache was not lost after all."""
    flow.protected_until -= _SERVICE_PER_LOST_TOKEN * num_tokens / flow.weight
