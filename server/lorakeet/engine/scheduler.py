"""Decides what each step computes: continuous batching, chunked prefill and preemption."""

import time
from bisect import insort
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from lorakeet.engine.pages import Pages
from lorakeet.engine.sequence import Sequence
from lorakeet.kernels.batch import NO_ADAPTER, PAGE, Batch


class Chunk(NamedTuple):
    """The tokens of one sequence that one step computes."""

    sequence: Sequence
    start: int
    size: int


class Scheduler:
    """First come, first served. When the cache is full, the youngest sequence gives up its pages."""

    def __init__(self, pages: Pages, max_sequences: int, max_tokens: int, switch: int = 0) -> None:
        """`switch` is that of the model's `Rotary`."""
        self.pages, self._switch = pages, switch
        self._max_sequences, self._max_tokens = max_sequences, max_tokens
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=attrgetter("arrived"))

    def remove(self, sequence: Sequence) -> None:
        if sequence.pages:
            self.running.remove(sequence)
            self.pages.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget, preemptions = self._max_tokens, self.preemptions
        # A sequence that outgrows its rotary frequencies needs all of its keys made again.
        outgrown = [sequence for sequence in self.running if self._outgrown(sequence)] if self._switch else []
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
        return 0 < self._switch < sequence.length < sequence.max_length and not sequence.rotary_shift

    def _find_room(self, sequence: Sequence, length: int) -> bool:
        while length > len(sequence.pages) * PAGE and not self.pages.grow(sequence, length):
            youngest = self.running.pop()
            self.pages.release(youngest)
            self.add(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _admit(self) -> Sequence | None:
        """Takes the room for a whole prompt at once: one that fits only in part would be preempted again."""
        if not self.waiting or len(self.running) >= self._max_sequences:
            return None
        sequence = self.waiting[0]
        if self._outgrown(sequence):
            sequence.rotary_shift, sequence.scope = self._switch, sequence.scope + b"long"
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
        pages += sequence.pages[: -(-(start + size) // PAGE)]
    sequences, starts, sizes = zip(*chunks, strict=True)
    addresses = [_address(sequence) for sequence in sequences]
    own = {address: s.adapter.measures for address, s in zip(addresses, sequences, strict=True) if s.adapter}
    return Batch(
        tokens=np.array(tokens, np.int32),
        counts=np.array(sizes, np.int32),
        cached=np.array(starts, np.int32),
        adapters=np.array(addresses, np.int32),
        ranks=np.array(
            [own[address].projected_rank if address in own else 0 for address in addresses], np.int32
        ),
        pages=np.frombuffer(pages, np.int32),
        rare=any(measures.rare for measures in own.values()),
        vocabularies={
            address: measures.vocabulary for address, measures in own.items() if measures.vocabulary
        },
        rotary_shifts=np.array([sequence.rotary_shift for sequence in sequences], np.int32),
    )
