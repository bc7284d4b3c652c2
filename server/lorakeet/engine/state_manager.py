"""The block manager of a model with recurrent layers. Importing this loads no torch.

Beside its blocks, a running sequence has one slot for its state, which every chunk overwrites. A state cannot
be cut back to a prefix, so a prefix hit needs a snapshot: a slot with the state at the end of one of the
prefix's blocks, under that block's hash. Unused snapshots are evicted as unused blocks are. They are taken

- shortly before a prompt's end, for a chat's next turn and for the other choices of `n`;
- where a prompt leaves the blocks that are cached, since that is where a shared system prompt ends;
- at an answer's latest block, for a next turn that keeps the answer, and for resuming after preemption.

None is copied. Inside a chunk, the kernel stores the state once more. Between chunks, the sequence leaves its
slot behind as the snapshot, and writes its next state to a new one.
"""

from collections.abc import Iterable

from lorakeet.engine.block_manager import BlockManager, block_hash
from lorakeet.engine.block_pool import BlockPool
from lorakeet.engine.sequence import RecurrentState, Sequence
from lorakeet.kernels.batch import NO_SLOT
from lorakeet.kernels.kv_cache import BLOCK_SIZE

PROMPT_TAIL = 8
"""The next turn may lack this many of a prompt's last tokens: templates drop the `<think>` that ends one."""
_MIN_GAIN = 4
"""A snapshot at a branch, or waiting a step for another sequence's, must save this many blocks."""


class StateManager(BlockManager):
    def __init__(
        self, pools: Iterable[BlockPool], max_num_batched_tokens: int, prefix_cache: bool, num_slots: int
    ) -> None:
        super().__init__(pools, max_num_batched_tokens, prefix_cache)
        assert not any(pool.window for pool in self.pools), (
            "a window's blocks may not reach back to a snapshot"
        )
        self.slots = BlockPool(num_slots)
        self._num_running = 0
        self._planned: dict[bytes, Sequence] = {}
        """The snapshots that running sequences are about to take."""
        self._read: list[int] = []
        self._written: list[tuple[int, bytes]] = []
        """The snapshots that the last step reads and writes. Nothing else in that step may write them."""

    def begin_step(self) -> None:
        for slot, key in self._written:
            self.slots.register(slot, key)
            self.slots.free(slot)
            del self._planned[key]
        for slot in self._read:
            self.slots.free(slot)
        self._read, self._written = [], []

    def must_wait(self, sequence: Sequence) -> bool:
        """For a slot that a step has borrowed, or for a snapshot that its own flow is about to take."""
        num_cached, num_hits = self._hits(sequence)
        source = self._snapshot(sequence, num_hits)
        if self.slots.num_free < 1 + (source != NO_SLOT and not self.slots.is_used(source)):
            return True
        owners = (
            self._planned.get(block_hash(sequence, length - 1))
            for length in self._snapshot_lengths(sequence, num_cached, num_hits)
            if length >= num_hits + _MIN_GAIN and sequence.sampling.prompt_logprobs is None
        )
        return any(owner and owner.flow == sequence.flow for owner in owners)

    def admit(self, sequence: Sequence) -> bool:
        num_cached, num_hits = self._hits(sequence)
        # It computes these blocks again, but the next turn will find the cached ones, and needs them all.
        for key in sequence.block_hashes[num_hits:num_cached][::-1]:
            for pool in self.pools:
                pool.touch(key)
        if not self._admit_after(sequence, num_hits):
            return False
        if (source := self._snapshot(sequence, num_hits)) != NO_SLOT:
            self.slots.share(source)
        state = RecurrentState(latest=source, target=self.slots.allocate(), num_tokens=num_hits * BLOCK_SIZE)
        for length in self._snapshot_lengths(sequence, num_cached, num_hits):
            if (key := block_hash(sequence, length - 1)) not in self._planned:
                self._planned[key] = sequence
                state.planned.append(length)
        sequence.state = state
        self._num_running += 1
        return True

    def advance(self, sequence: Sequence) -> None:
        super().advance(sequence)
        state, end = sequence.state, sequence.num_computed_tokens
        assert state
        start = state.num_tokens
        state.source, state.repeats, state.snapshots = state.latest, start == end, []
        if state.source not in (NO_SLOT, state.target):
            self._read.append(state.source)
        elif start % BLOCK_SIZE == 0 and sequence.num_prompt_tokens <= start < end and self._prefix_cache:
            self._snapshot_answer(state, block_hash(sequence, start // BLOCK_SIZE - 1))
        while state.planned and (position := state.planned[0] * BLOCK_SIZE) < end:
            key = block_hash(sequence, state.planned.pop(0) - 1)
            if position == start:
                self._leave_slot(state, key)
            elif self._can_snapshot(key):
                state.snapshots.append((position - start, slot := self.slots.allocate()))
                self._written.append((slot, key))
                continue
            del self._planned[key]
        state.latest, state.num_tokens = state.target, end

    def free(self, sequence: Sequence) -> None:
        super().free(sequence)
        state, sequence.state = sequence.state, None
        assert state
        self._num_running -= 1
        for slot in {state.latest, state.target} - {NO_SLOT}:
            self.slots.free(slot)
        for length in state.planned:
            del self._planned[block_hash(sequence, length - 1)]
        # However long the answer took, the time until the next turn starts now.
        if self._prefix_cache and (length := _prompt_snapshot_length(sequence)) > 0:
            self.slots.touch(block_hash(sequence, length - 1))

    def _hits(self, sequence: Sequence) -> tuple[int, int]:
        """In blocks: the prefix that the KV cache has, and the longest part of that with a snapshot."""
        num_hits = num_cached = self._longest_cached_prefix(sequence)
        while num_hits and self._snapshot(sequence, num_hits) == NO_SLOT:
            num_hits -= 1
        return num_cached, num_hits

    def _snapshot(self, sequence: Sequence, length: int) -> int:
        slot = self.slots.lookup(block_hash(sequence, length - 1)) if length else None
        return NO_SLOT if slot is None else slot

    def _snapshot_lengths(self, sequence: Sequence, num_cached: int, num_hits: int) -> list[int]:
        """In blocks, rising: the prefixes of its prompt that are worth a snapshot."""
        if not self._prefix_cache or (last := _prompt_snapshot_length(sequence)) <= num_hits:
            return []
        return [num_cached, last] if num_hits + _MIN_GAIN <= num_cached < last else [last]

    def _can_snapshot(self, key: bytes) -> bool:
        return self.slots.num_free > 0 and self.slots.lookup(key) is None

    def _leave_slot(self, state: RecurrentState, key: bytes) -> bool:
        if not self._can_snapshot(key):
            return False
        self.slots.register(state.target, key)
        self._read.append(state.target)
        state.target = self.slots.allocate()
        return True

    def _snapshot_answer(self, state: RecurrentState, key: bytes) -> None:
        """Each replaces the one before it. Scarce slots are left to the prompts' snapshots."""
        replaced = state.answer_snapshot is not None and self.slots.evict(state.answer_snapshot)
        if replaced or self.slots.num_free > 2 * self._num_running:
            state.answer_snapshot = key if self._leave_slot(state, key) else None


def _prompt_snapshot_length(sequence: Sequence) -> int:
    return (sequence.num_prompt_tokens - PROMPT_TAIL) // BLOCK_SIZE
