"""Weighted fair queuing among flows, by tokens served. Importing this loads no torch.

A flow is whoever must not be starved by the others: an adapter, or the base model. Each has a virtual time,
the tokens that it has been served divided by its weight, and the flow that is furthest behind goes first. A
flow that had nothing waiting starts level with those that have, so idle time earns no credit.
"""

import heapq
import math
from bisect import bisect_left, insort
from dataclasses import dataclass, field

from lorakeet.engine.sequence import Sequence

_BUSY_FACTOR = 4
"""A flow is busy beside one that, for its weight, runs under a quarter as many sequences."""


def _order(sequence: Sequence) -> tuple[int, float, int]:
    return sequence.priority, sequence.arrival_time, sequence.id


@dataclass(eq=False, slots=True)
class Flow:
    name: str
    weight: float
    virtual_time: float = 0.0
    waiting: list[Sequence] = field(default_factory=list)
    running: list[Sequence] = field(default_factory=list)
    """Both are sorted by priority and then by arrival."""
    prefilling: list[Sequence] = field(default_factory=list)
    """Those of `running` whose prompt has not been scheduled to its end, in the order of their admission."""
    waiting_since: int = 0
    """The step at which it last had a sequence admitted, or began to wait."""
    waiting_since_arrival: float = 0.0
    """The same moment as an arrival time: sequences that arrived later were not yet queued."""
    protected_until: float = 0.0
    """Before this virtual time, it is not preempted again to make room for another flow's adapter."""

    def charge(self, num_tokens: int) -> None:
        self.virtual_time += num_tokens / self.weight

    def discard(self, sequence: Sequence) -> None:
        for sequences in self.waiting, self.running:
            index = bisect_left(sequences, _order(sequence), key=_order)
            if sequences[index : index + 1] == [sequence]:
                del sequences[index]
        if sequence in self.prefilling:
            self.prefilling.remove(sequence)


class Flows:
    def __init__(self) -> None:
        self.by_name: dict[str, Flow] = {}
        """Those that have a sequence."""
        self._latest_arrival = 0.0

    def backlogged(self) -> list[Flow]:
        return [flow for flow in self.by_name.values() if flow.waiting or flow.prefilling]

    def enqueue(self, sequence: Sequence, step: int) -> Flow:
        flow = self.by_name.get(sequence.flow) or Flow(sequence.flow, sequence.weight)
        if not (flow.waiting or flow.prefilling):
            flow.virtual_time = max(flow.virtual_time, self._virtual_time())
        self._latest_arrival = max(self._latest_arrival, sequence.arrival_time)
        if not flow.waiting:
            flow.waiting_since, flow.waiting_since_arrival = step, sequence.arrival_time
        flow.weight, self.by_name[flow.name] = sequence.weight, flow
        insort(flow.waiting, sequence, key=_order)
        return flow

    def start(self, sequence: Sequence, step: int) -> None:
        flow = self.by_name[sequence.flow]
        del flow.waiting[bisect_left(flow.waiting, _order(sequence), key=_order)]
        insort(flow.running, sequence, key=_order)
        flow.prefilling.append(sequence)
        flow.waiting_since, flow.waiting_since_arrival = step, self._latest_arrival

    def remove(self, sequence: Sequence) -> None:
        flow = self.by_name[sequence.flow]
        flow.discard(sequence)
        if not (flow.waiting or flow.running):
            del self.by_name[flow.name]

    def _virtual_time(self) -> float:
        """That of the backlogged flow that is furthest behind. If nobody waits, nobody is owed anything."""
        if backlogged := self.backlogged():
            return min(flow.virtual_time for flow in backlogged)
        return max((flow.virtual_time for flow in self.by_name.values()), default=0.0)


def take_turns(decodes: list[Sequence], flows: list[Flow], per_flow: int, step: int) -> list[Sequence]:
    """Those of the decodes that run in this step, on a device where each one lengthens it.

    A busy flow is held to about `per_flow`, and those of its sequences go first that have waited longest. The
    limits are in proportion to the weights. They do not bind a lone flow, nor flows that are equally busy.
    """
    per_weight = max(
        per_flow / max(flow.weight for flow in flows),
        _BUSY_FACTOR * min(len(flow.running) / flow.weight for flow in flows),
    )
    ready = set(decodes)
    chosen: set[Sequence] = set()
    for flow in flows:
        own = (sequence for sequence in flow.running if sequence in ready)
        chosen.update(heapq.nsmallest(math.ceil(per_weight * flow.weight), own, lambda one: one.last_turn))
    for sequence in chosen:
        sequence.last_turn = step
    return [sequence for sequence in decodes if sequence in chosen]
