"""Decides what each step computes: continuous batching, chunked prefill and preemption."""

import time
from bisect import insort
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from lorakeet.engine.block_manager import BlockManager
from lorakeet.engine.sequence import Sequence
from lorakeet.kernels.batch import BLOCK_SIZE, NO_ADAPTER, Batch


class Chunk(NamedTuple):
    """The tokens of one sequence that one step computes."""

    sequence: Sequence
    start: int
    size: int


class Scheduler:
    """First come, first served. When the cache is full, the youngest sequence gives up its pages."""

    def __init__(
        self, pages: BlockManager, max_num_seqs: int, max_tokens: int, long_rope_threshold: int = 0
    ) -> None:
        """`long_rope_threshold` is that of the model's `Rotary`."""
        self.pages, self._long_rope_threshold = pages, long_rope_threshold
        self._max_num_seqs, self._max_tokens = max_num_seqs, max_tokens
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=attrgetter("arrived"))

    def remove(self, sequence: Sequence) -> None:
        if sequence.block_table:
            self.running.remove(sequence)
            self.pages.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget, preemptions = self._max_tokens, self.preemptions
        # A sequence that outgrows its rotary frequencies needs all of its keys made again.
        outgrown = (
            [sequence for sequence in self.running if self._outgrown(sequence)]
            if self._long_rope_threshold
            else []
        )
        for sequence in outgrown:
            self.remove(sequence)
            self.add(sequence)
        # Preemption shortens the list from its end while this walks it from its start.
        for sequence in self.running:
            length = sequence.length
            if length < sequence.max_length and budget:
                size = min(length - sequence.computed, budget)
                if self._find_room(sequence, sequence.computed + size):
                    chunks.append(self._take(sequence, size))
                    budget -= size
        # One that has just been put back may still lack the token of the step under way.
        while budget and preemptions == self.preemptions and not outgrown and (admitted := self._admit()):
            size = min(admitted.length - admitted.computed, budget)
            chunks.append(self._take(admitted, size))
            budget -= size
        return chunks

    def _outgrown(self, sequence: Sequence) -> bool:
        return (
            0 < self._long_rope_threshold < sequence.length < sequence.max_length and not sequence.rope_offset
        )

    def _find_room(self, sequence: Sequence, length: int) -> bool:
        while length > len(sequence.block_table) * BLOCK_SIZE and not self.pages.grow(sequence, length):
            youngest = self.running.pop()
            self.pages.release(youngest)
            self.add(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _admit(self) -> Sequence | None:
        """Takes the room for a whole prompt at once: one that fits only in part would be preempted again."""
        if not self.waiting or len(self.running) >= self._max_num_seqs:
            return None
        sequence = self.waiting[0]
        if self._outgrown(sequence):
            sequence.rope_offset, sequence.scope = self._long_rope_threshold, sequence.scope + b"long"
        self.pages.reuse(sequence)
        if not self.pages.grow(sequence, sequence.length):
            self.pages.release(sequence)
            return None
        if sequence.first_scheduled is None:
            sequence.first_scheduled, sequence.cached_tokens = time.perf_counter(), sequence.computed
        self.running.append(self.waiting.pop(0))
        return sequence

    def _take(self, sequence: Sequence, size: int) -> Chunk:
        chunk = Chunk(sequence, sequence.computed, size)
        sequence.computed += size
        self.pages.publish(sequence)
        return chunk


def _address(sequence: Sequence) -> int:
    slot = sequence.adapter
    return slot.device.start if slot and slot.device else NO_ADAPTER


def describe(chunks: list[Chunk]) -> Batch:
    """Puts the chunks, in place, into the order that a batch needs, and describes them."""
    chunks.sort(key=lambda chunk: (chunk.size > 1, _address(chunk.sequence)))
    tokens: list[int] = []
    pages = bytearray()
    for sequence, start, size in chunks:
        if sequence.drawing is None:
            tokens += sequence.tokens[start : start + size]
        else:
            tokens.append(-1 - sequence.drawing)
        pages += sequence.block_table[: -(-(start + size) // BLOCK_SIZE)]
    sequences, starts, sizes = zip(*chunks, strict=True)
    addresses = [_address(sequence) for sequence in sequences]
    own = {address: s.adapter.metadata for address, s in zip(addresses, sequences, strict=True) if s.adapter}
    return Batch(
        token_ids=np.array(tokens, np.int32),
        query_lens=np.array(sizes, np.int32),
        context_lens=np.array(starts, np.int32),
        adapters=np.array(addresses, np.int32),
        lora_ranks=np.array(
            [own[address].linear_rank if address in own else 0 for address in addresses], np.int32
        ),
        block_tables=np.frombuffer(pages, np.int32),
        has_dora_bias_or_norm=any(metadata.has_dora_bias_or_norm for metadata in own.values()),
        vocabularies={
            address: metadata.vocabulary for address, metadata in own.items() if metadata.vocabulary
        },
        rope_offsets=np.array([sequence.rope_offset for sequence in sequences], np.int32),
    )
