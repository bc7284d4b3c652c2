"""Decides what each step computes: continuous batching, chunked prefill, fair queuing and preemption.

Running sequences that are decoding get one token each. The rest of the step's token budget goes to prefills,
flow by flow in the order of `flows`. Importing this loads no torch.
"""

import heapq
import math
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, Protocol

from lorakeet.engine import preemption
from lorakeet.engine.block_manager import BlockManager
from lorakeet.engine.flows import Flow, Flows, take_turns
from lorakeet.engine.sequence import Sequence, SequenceStatus

PATIENCE_STEPS = 4
"""How long a flow waits for room to come free by itself, before another flow is preempted for it."""
PREFILL_SHARE = 0.25
"""Of a step's tokens, the most that one flow's prompts take while another flow is decoding."""
_MAX_STARVED_FLOWS = 16
"""The most flows that others make way for in one step."""
_LOOKAHEAD = 16
"""How far into a flow's queue short prompts are looked for, to share a step with its long one."""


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
    """Its adapter is being loaded, the host has not yet read its last token, or its state is not ready."""
    NO_SEQUENCE_SLOT = auto()
    NO_BLOCKS = auto()


def _one_slot(_: Sequence) -> int:
    return 1


_SHORT_RESOURCE: dict[_Obstacle, Callable[[Sequence], int]] = {
    _Obstacle.NO_SEQUENCE_SLOT: _one_slot,
    _Obstacle.NO_BLOCKS: lambda sequence: sequence.num_tokens,
}
"""For the obstacles that preempting one sequence can remove: how much of the resource a sequence holds."""


class Scheduler:
    def __init__(
        self,
        block_manager: BlockManager,
        adapters: AdapterPins,
        *,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        long_rope_threshold: int = 0,
        decodes_per_flow: int = 0,
    ) -> None:
        """A sequence that grows past `long_rope_threshold` is prefilled again, with LongRoPE's long
        frequencies. Beside a quiet flow, a busy one decodes `decodes_per_flow` sequences in a step. 0
        disables either."""
        self.block_manager, self._adapters = block_manager, adapters
        self._max_num_seqs, self._max_num_batched_tokens = max_num_seqs, max_num_batched_tokens
        self._long_rope_threshold, self._decodes_per_flow = long_rope_threshold, decodes_per_flow
        self._flows = Flows()
        self.running: dict[Sequence, Flow] = {}
        """The RUNNING and the PAUSED, in the order of their admission."""
        self.num_preemptions = 0
        self._step = 0
        self._chunks: dict[Sequence, ScheduledChunk] = {}
        self._budget = 0
        self._allowances: dict[Flow, int] = {}
        """The prompt tokens that each flow may still add to this step, if it has a limit of its own."""
        self._min_chunk_cost = decodes_per_flow and math.ceil(
            PREFILL_SHARE * max_num_batched_tokens / decodes_per_flow
        )
        """What a tiny prompt takes of that limit. It is sampled too, so it costs as much as a decode."""
        self._room_is_short = False
        """In the last step a sequence could not be admitted, for lack of a slot, blocks or adapter memory."""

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
        self._chunks, self._budget, self._allowances = {}, self._max_num_batched_tokens, {}
        self.block_manager.begin_step()
        # Blocks are taken from others only in these first three parts, before any chunk is scheduled.
        if self._long_rope_threshold:
            for sequence in [sequence for sequence in self.running if self._needs_long_rope(sequence)]:
                self._requeue(sequence)
        cache_is_full = self._extend_running()
        if self._room_is_short or cache_is_full:
            self._admit_starved_flows()
        self._schedule_decodes()
        self._room_is_short = self._schedule_prefills(may_admit=not cache_is_full)
        # Time passes also while every running sequence is paused, or those could keep their room for ever.
        self._step += bool(self.running)
        return list(self._chunks.values())

    def _extend_running(self) -> bool:
        """Gives each running sequence blocks for its next chunk. True if that took a preemption."""
        before = self.num_preemptions
        for sequence in [one for one in self.running if one.num_tokens > one.num_covered_tokens]:
            while (
                sequence in self.running
                and not _is_done(sequence)
                and not self.block_manager.extend(sequence)
            ):
                self._preempt(preemption.victim_for_decode(self._running_flows()))
        return self.num_preemptions > before

    def _schedule_decodes(self) -> None:
        decodes = [
            sequence
            for sequence in self.running
            if sequence.status is SequenceStatus.RUNNING
            and sequence.num_computed_tokens + 1 == sequence.num_tokens < sequence.max_len
        ]
        if 0 < self._decodes_per_flow < len(decodes):
            decodes = take_turns(decodes, self._running_flows(), self._decodes_per_flow, self._step)
        for sequence in decodes:
            self._add_chunk(sequence, self.running[sequence], 1)

    def _running_flows(self) -> list[Flow]:
        return list(dict.fromkeys(self.running.values()))

    def _admit_starved_flows(self) -> None:
        """Flows that hold over their share make way for those that have waited too long."""
        flows = self._running_flows()
        if all(len(flow.running) == 1 for flow in flows):
            return
        waiting = [flow for flow in self._flows.by_name.values() if flow.waiting and not flow.prefilling]
        for turn, flow in enumerate(heapq.nsmallest(_MAX_STARVED_FLOWS, waiting, key=self._finish_time)):
            # Out of turn, a flow would take the room that is being freed for the first. Only a quiet one may.
            if self._step - flow.waiting_since >= PATIENCE_STEPS and (
                turn == 0 or preemption.victim_for_admission(flows, flow, _one_slot)
            ):
                self._admit_by_preempting(flow, flows)

    def _admit_by_preempting(self, flow: Flow, running_flows: list[Flow]) -> None:
        sequence = flow.waiting[0]
        while obstacle := self._admit(sequence, flow):
            if size := _SHORT_RESOURCE.get(obstacle):
                if not (victim := preemption.victim_for_admission(running_flows, flow, size)):
                    return
                self._preempt(victim)
            elif obstacle is _Obstacle.NO_ADAPTER_ROOM and (
                evicted := preemption.flow_to_evict(running_flows, flow)
            ):
                preemption.protect(evicted, num_lost_tokens=preemption.tokens_held(evicted))
                if evicted.waiting:
                    self._adapters.unpin(evicted.waiting[0].id)
                for victim in list(evicted.running):
                    self._preempt(victim)
            else:
                return

    def _schedule_prefills(self, may_admit: bool) -> bool:
        """Returns whether room was short.

        A sequence that lacks room holds back later ones, which would otherwise take that room for ever.
        """
        flows = [flow for flow in self._flows.backlogged() if self._next(flow)]
        self._limit_prefills(flows)
        queue = [(self._finish_time(flow), index, flow) for index, flow in enumerate(flows)]
        heapq.heapify(queue)
        lacks_adapter_room: Flow | None = None
        while queue and self._budget:
            _, index, flow = heapq.heappop(queue)
            sequence = self._next(flow)
            assert sequence
            if sequence not in self.running:
                if not may_admit:
                    queue = sorted(entry for entry in queue if entry[-1].prefilling)
                    continue
                if lacks_adapter_room and self._must_yield_adapter_room(flow, lacks_adapter_room):
                    continue
                if obstacle := self._admit(sequence, flow):
                    may_admit = obstacle not in _SHORT_RESOURCE
                    if obstacle is _Obstacle.NO_ADAPTER_ROOM:
                        lacks_adapter_room = lacks_adapter_room or flow
                    continue
            if may_admit and not lacks_adapter_room and self._is_long(sequence):
                self._schedule_short_prompts(flow, beside=sequence)
            self._schedule_chunk(sequence, flow)
            if self._next(flow) and self._budget_of(flow):
                heapq.heappush(queue, (self._finish_time(flow), index, flow))
        return not may_admit or lacks_adapter_room is not None

    def _limit_prefills(self, flows: list[Flow]) -> None:
        """A step that is full of prompts is slow, so one flow may not fill it beside another's stream.

        The limits are in proportion to the weights, or they would level the flows' shares.
        """
        if not flows:
            return
        decoding = {self.running[sequence] for sequence in self._chunks}
        per_weight = PREFILL_SHARE * self._max_num_batched_tokens / max(flow.weight for flow in flows)
        for flow in flows:
            if len(decoding) > (flow in decoding):
                self._allowances[flow] = math.ceil(per_weight * flow.weight)

    def _budget_of(self, flow: Flow) -> int:
        return min(self._budget, self._allowances.get(flow, self._budget))

    def _cost(self, size: int, flow: Flow) -> int:
        """What a chunk takes of `_budget_of` its flow."""
        return max(size, self._min_chunk_cost) if flow in self._allowances else size

    def _is_long(self, sequence: Sequence) -> bool:
        return sequence.num_uncomputed_tokens > self._max_num_batched_tokens

    def _schedule_short_prompts(self, flow: Flow, beside: Sequence) -> None:
        """Prompts that fit whole may take half of the turn of a long prompt of their own flow.

        Those of other flows need no such rule: each chunk of the long prompt ends its flow's turn.
        """
        reserved, candidates = (self._budget_of(flow) + 1) // 2, flow.waiting[:_LOOKAHEAD]
        for sequence in candidates:
            if (
                self._cost(sequence.num_tokens, flow) <= self._budget_of(flow) - reserved
                and sequence.priority == candidates[0].priority
                and sequence.adapter is beside.adapter
            ):
                if self._admit(sequence, flow):
                    self._adapters.unpin(sequence.id)
                    return
                self._schedule_chunk(sequence, flow)

    def _must_yield_adapter_room(self, flow: Flow, blocked: Flow) -> bool:
        """Swapping adapters at every turn would keep batches tiny.

        So requests that were already queued when the blocked flow began to wait may run a few steps ahead.
        """
        sequence = flow.waiting[0]
        if not sequence.adapter or sequence.id in sequence.adapter.pins:
            return False
        lead = (flow.virtual_time - blocked.virtual_time) * flow.weight
        return (
            sequence.arrival_time > blocked.waiting_since_arrival or lead > 4 * self._max_num_batched_tokens
        )

    def _next(self, flow: Flow) -> Sequence | None:
        """The prompt that a flow computes next: one that it has begun, or else the first in its queue."""
        for sequence in flow.prefilling:
            if sequence not in self._chunks:
                return sequence
        return flow.waiting[0] if flow.waiting else None

    def _finish_time(self, flow: Flow) -> float:
        """The flow's virtual time after its next chunk.

        Among flows that are level, short prompts go first. A chunk counts for less the longer its flow has
        waited, or a stream of new flows with short prompts would keep a long one waiting for ever.
        """
        sequence = self._next(flow)
        assert sequence
        size = min(sequence.num_uncomputed_tokens, self._max_num_batched_tokens)
        return flow.virtual_time + size / flow.weight / (1 + self._step - flow.waiting_since)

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
        if self.block_manager.must_wait(sequence):
            return _Obstacle.NOT_READY
        if not self.block_manager.admit(sequence):
            return _Obstacle.NO_BLOCKS
        if sequence.first_scheduled_time is None:
            sequence.first_scheduled_time = time.perf_counter()
            sequence.num_cached_tokens = sequence.num_computed_tokens
        else:
            preemption.credit_cache_hit(flow, sequence.num_computed_tokens)
        sequence.status, self.running[sequence] = SequenceStatus.RUNNING, flow
        self._flows.start(sequence, self._step)
        return None

    def _schedule_chunk(self, sequence: Sequence, flow: Flow) -> None:
        size = min(sequence.num_uncomputed_tokens, self._budget_of(flow), self.block_manager.max_chunk_size)
        if flow in self._allowances:
            self._allowances[flow] = max(self._allowances[flow] - self._cost(size, flow), 0)
        self._add_chunk(sequence, flow, size)

    def _add_chunk(self, sequence: Sequence, flow: Flow, size: int) -> None:
        self._chunks[sequence] = ScheduledChunk(sequence, sequence.num_computed_tokens, size)
        self._budget -= size
        flow.charge(size)
        sequence.num_computed_tokens += size
        self.block_manager.advance(sequence)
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
