"""Decides what each step computes: continuous batching, chunked prefill, fair queuing and preemption.

Every running sequence that is decoding gets one token. The rest of the step's token budget goes to prefills,
flow by flow in the order of `flows`. Importing this loads no torch.
"""

import heapq
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, Protocol

from lorakeet.engine import preemption
from lorakeet.engine.block_manager import BlockManager
from lorakeet.engine.flows import Flow, Flows
from lorakeet.engine.sequence import Sequence, SequenceStatus

PATIENCE_STEPS = 4
"""How long a flow waits for room to come free by itself, before another flow is preempted for it."""


class ScheduledChunk(NamedTuple):
    """The tokens of one sequence that one step computes."""

    sequence: Sequence
    start: int
    size: int


class AdapterPins(Protocol):
    """What the scheduler needs of the `AdapterCache`."""

    def pin(self, request_id: int) -> bool: ...
    def unpin(self, request_id: int) -> None: ...


class _Obstacle(Enum):
    """Why a sequence cannot be admitted now."""

    NO_ADAPTER_ROOM = auto()
    NOT_READY = auto()
    """Its adapter is being loaded, or the host has not yet read its last token."""
    NO_SEQUENCE_SLOT = auto()
    NO_BLOCKS = auto()


_SHORT_RESOURCE: dict[_Obstacle, Callable[[Sequence], int]] = {
    _Obstacle.NO_SEQUENCE_SLOT: lambda _: 1,
    _Obstacle.NO_BLOCKS: lambda sequence: sequence.num_tokens,
}


class Scheduler:
    def __init__(
        self,
        block_manager: BlockManager,
        adapters: AdapterPins,
        *,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        long_rope_threshold: int = 0,
    ) -> None:
        """A sequence that grows past `long_rope_threshold` is prefilled again, with LongRoPE's long
        frequencies. 0 disables that."""
        self.block_manager, self._adapters = block_manager, adapters
        self._max_num_seqs, self._max_num_batched_tokens = max_num_seqs, max_num_batched_tokens
        self._long_rope_threshold = long_rope_threshold
        self._flows = Flows()
        self.running: dict[Sequence, Flow] = {}
        """The RUNNING and the PAUSED, in the order of their admission."""
        self.num_preemptions = 0
        self._step = 0
        self._chunks: dict[Sequence, ScheduledChunk] = {}
        self._budget = 0

    def add(self, sequence: Sequence) -> None:
        self._enqueue(sequence, SequenceStatus.WAITING)

    def finish(self, sequence: Sequence) -> None:
        """For a sequence in any status."""
        if sequence in self.running:
            self._stop_running(sequence)
        if sequence.status not in (SequenceStatus.WAITING_FOR_ADAPTER, SequenceStatus.WAITING_FOR_GRAMMAR):
            self._flows.remove(sequence)
        sequence.status = SequenceStatus.FINISHED

    def pause(self, sequence: Sequence) -> None:
        """The logits of its last token could not be used. After `resume`, that token is computed again."""
        sequence.status = SequenceStatus.PAUSED
        sequence.num_computed_tokens -= 1

    def resume(self, sequence: Sequence) -> None:
        sequence.status = SequenceStatus.RUNNING

    def schedule(self) -> list[ScheduledChunk]:
        self._chunks, self._budget = {}, self._max_num_batched_tokens
        # Blocks are taken from others only in these first three parts, before any chunk is scheduled.
        if self._long_rope_threshold:
            for sequence in [sequence for sequence in self.running if self._needs_long_rope(sequence)]:
                self._requeue(sequence)
        cache_is_full = self._extend_running()
        self._admit_starved_flow()
        for sequence, flow in self.running.items():
            if (
                sequence.status is SequenceStatus.RUNNING
                and sequence.num_uncomputed_tokens == 1
                and not _is_done(sequence)
            ):
                self._schedule_chunk(sequence, flow)
        if flows := self._flows.backlogged():
            if not cache_is_full and any(flow.prefilling for flow in flows):
                self._schedule_short_prompts(flows)
            self._schedule_prefills(flows, may_admit=not cache_is_full)
        self._step += bool(self._chunks)
        return list(self._chunks.values())

    def _extend_running(self) -> bool:
        """Gives each running sequence blocks for its next chunk. True if that took a preemption."""
        before = self.num_preemptions
        for sequence in list(self.running):
            while (
                sequence in self.running
                and not _is_done(sequence)
                and not self.block_manager.extend(sequence)
            ):
                self._preempt(preemption.victim_for_decode(self._flows.by_name.values()))
        return self.num_preemptions > before

    def _admit_starved_flow(self) -> None:
        """If the flow whose turn it is has waited too long, flows that hold over their share make way."""
        waiting = [flow for flow in self._flows.by_name.values() if flow.waiting and not flow.prefilling]
        flow = min(waiting, key=self._finish_time, default=None)
        if flow is None or self._step - flow.waiting_since < PATIENCE_STEPS:
            return
        flows, sequence = self._flows.by_name.values(), flow.waiting[0]
        while obstacle := self._admit(sequence, flow):
            if size := _SHORT_RESOURCE.get(obstacle):
                if not (victim := preemption.victim_for_admission(flows, flow, size)):
                    return
                self._preempt(victim)
            elif obstacle is _Obstacle.NO_ADAPTER_ROOM and (evicted := preemption.flow_to_evict(flows, flow)):
                preemption.protect(evicted)
                if evicted.waiting:
                    self._adapters.unpin(evicted.waiting[0].id)
                for victim in list(evicted.running):
                    self._preempt(victim)
            else:
                return

    def _schedule_short_prompts(self, flows: list[Flow]) -> None:
        """While a long prompt is being prefilled, prompts that fit whole may take half of the step."""
        reserved = self._budget // 2
        for flow in sorted(flows, key=lambda flow: flow.virtual_time):
            while flow.waiting and (sequence := flow.waiting[0]).num_tokens <= self._budget - reserved:
                # An adapter that is not resident takes its turn for room in the fair order, not here.
                if (sequence.adapter and not sequence.adapter.pins) or self._admit(sequence, flow):
                    break
                self._schedule_chunk(sequence, flow)

    def _schedule_prefills(self, flows: list[Flow], may_admit: bool) -> None:
        """A sequence that lacks room holds back later ones, which would otherwise take that room for ever."""
        queue = [
            (self._finish_time(flow), index, flow) for index, flow in enumerate(flows) if self._next(flow)
        ]
        heapq.heapify(queue)
        lacks_adapter_room: Flow | None = None
        while queue and self._budget:
            _, index, flow = heapq.heappop(queue)
            sequence = self._next(flow)
            assert sequence
            if sequence not in self.running:
                if not may_admit or (
                    lacks_adapter_room and self._must_yield_adapter_room(flow, lacks_adapter_room)
                ):
                    continue
                if obstacle := self._admit(sequence, flow):
                    may_admit = obstacle not in _SHORT_RESOURCE
                    if obstacle is _Obstacle.NO_ADAPTER_ROOM:
                        lacks_adapter_room = lacks_adapter_room or flow
                    continue
            self._schedule_chunk(sequence, flow)
            if self._next(flow):
                heapq.heappush(queue, (self._finish_time(flow), index, flow))

    def _must_yield_adapter_room(self, flow: Flow, blocked: Flow) -> bool:
        """Swapping adapters at every turn would keep batches tiny, so older requests may run ahead."""
        sequence = flow.waiting[0]
        if not sequence.adapter or sequence.id in sequence.adapter.pins:
            return False
        lead = (flow.virtual_time - blocked.virtual_time) * flow.weight
        return (
            sequence.arrival_time > blocked.waiting[0].arrival_time or lead > 4 * self._max_num_batched_tokens
        )

    def _next(self, flow: Flow) -> Sequence | None:
        """The prompt that a flow computes next: one that it has begun, or else the first in its queue."""
        begun = (sequence for sequence in flow.prefilling if sequence not in self._chunks)
        return next(begun, flow.waiting[0] if flow.waiting else None)

    def _finish_time(self, flow: Flow) -> float:
        """The flow's virtual time after its next chunk.

        Among flows that are level, short prompts go first.
        """
        sequence = self._next(flow)
        assert sequence
        return (
            flow.virtual_time
            + min(sequence.num_uncomputed_tokens, self._max_num_batched_tokens) / flow.weight
        )

    def _admit(self, sequence: Sequence, flow: Flow) -> _Obstacle | None:
        if sequence.adapter and not self._adapters.pin(sequence.id):
            return _Obstacle.NO_ADAPTER_ROOM
        if sequence.pending_token_index is not None or (sequence.adapter and not sequence.adapter.on_device):
            return _Obstacle.NOT_READY
        if len(self.running) >= self._max_num_seqs:
            return _Obstacle.NO_SEQUENCE_SLOT
        if self._needs_long_rope(sequence):
            sequence.rope_offset = self._long_rope_threshold
            sequence.cache_scope, sequence.block_hashes = sequence.cache_scope + b"long", []
        if not self.block_manager.admit(sequence):
            return _Obstacle.NO_BLOCKS
        if sequence.first_scheduled_time is None:
            sequence.first_scheduled_time = time.perf_counter()
            sequence.num_cached_tokens = sequence.num_computed_tokens
        sequence.status, self.running[sequence], flow.waiting_since = SequenceStatus.RUNNING, flow, self._step
        flow.start(sequence)
        return None

    def _schedule_chunk(self, sequence: Sequence, flow: Flow) -> None:
        size = min(sequence.num_uncomputed_tokens, self._budget, self.block_manager.max_chunk_size)
        self._chunks[sequence] = ScheduledChunk(sequence, sequence.num_computed_tokens, size)
        self._budget -= size
        flow.charge(size)
        sequence.num_computed_tokens += size
        self.block_manager.register_full_blocks(sequence)
        if flow.prefilling and not sequence.num_uncomputed_tokens and sequence in flow.prefilling:
            flow.prefilling.remove(sequence)

    def _needs_long_rope(self, sequence: Sequence) -> bool:
        return (
            0 < self._long_rope_threshold < sequence.num_tokens < sequence.max_len
            and not sequence.rope_offset
        )

    def _preempt(self, sequence: Sequence) -> None:
        self.num_preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self._stop_running(sequence).discard(sequence)
        self._adapters.unpin(sequence.id)
        self._enqueue(sequence, SequenceStatus.PREEMPTED)

    def _stop_running(self, sequence: Sequence) -> Flow:
        self.block_manager.free(sequence)
        return self.running.pop(sequence)

    def _enqueue(self, sequence: Sequence, status: SequenceStatus) -> None:
        sequence.status = status
        waiting = self._flows.enqueue(sequence, self._step).waiting
        # Of a flow's queue only the first may pin an adapter, or it could keep the room from one ahead of it.
        if waiting[0] is sequence and len(waiting) > 1:
            self._adapters.unpin(waiting[1].id)


def _is_done(sequence: Sequence) -> bool:
    """Its last token has been sampled. It finishes when the host reads it."""
    return sequence.num_tokens >= sequence.max_len
