"""One step's work, as the host describes it to a back end."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lorakeet.kernels.packed import VocabOverride

Ints = NDArray[np.int32]

BLOCK_SIZE = 16
"""Tokens in one page of the KV cache."""

NO_ADAPTER = -1


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 3]: each item's owner, [0, 0, 1, 1, 1], and its place there, [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return owners, np.arange(len(owners), dtype=np.int32) - starts(counts)[owners]


def starts(counts: Ints) -> Ints:
    return np.cumsum(counts, dtype=np.int32) - counts


@dataclass(frozen=True)
class Batch:
    """Each token is a row. Sequences with one token come first, and those of one adapter stand together."""

    token_ids: Ints
    """A negative value, -1 - i, stands for the token that the previous step drew for its i-th output."""
    query_lens: Ints
    """For each sequence, its rows."""
    context_lens: Ints
    """For each sequence, its tokens that are in the KV cache already."""
    adapters: Ints
    """For each sequence, where its adapter starts in the pool (see `packed`), or NO_ADAPTER."""
    lora_ranks: Ints
    """For each sequence, the largest rank that `ForwardOps.linear` will meet in its adapter."""
    block_tables: Ints
    """The sequences' pages, end to end: just enough to hold `context_lens + counts` tokens each."""
    has_dora_bias_or_norm: bool = False
    """Some adapter has gains or shifts."""
    vocabularies: dict[int, VocabOverride] = field(default_factory=dict)
    """By address, the adapters that change the embedding or the head."""
    rope_offsets: Ints | None = None
    """For each sequence, the row of the rotary table that stands for its first position."""

    @cached_property
    def num_decodes(self) -> int:
        return int((self.query_lens == 1).sum())

    @cached_property
    def has_adapter(self) -> bool:
        return bool((self.adapters != NO_ADAPTER).any())

    @cached_property
    def seq_lens(self) -> Ints:
        return self.context_lens + self.query_lens

    @cached_property
    def query_starts(self) -> Ints:
        return starts(self.query_lens)

    @cached_property
    def first_pages(self) -> Ints:
        return starts(-(-self.seq_lens // BLOCK_SIZE))

    def positions_and_slots(self) -> tuple[Ints, Ints]:
        """For each row, its row of the rotary table and its slot in the KV cache."""
        owners, offsets = spread(self.query_lens)
        positions = self.context_lens[owners] + offsets
        slots = (
            self.block_tables[self.first_pages[owners] + positions // BLOCK_SIZE] * BLOCK_SIZE
            + positions % BLOCK_SIZE
        )
        return positions if self.rope_offsets is None else positions + self.rope_offsets[owners], slots

    @cached_property
    def row_adapters(self) -> Ints:
        return np.repeat(self.adapters, self.query_lens)

    def runs(self) -> tuple[Ints, Ints, Ints, Ints]:
        """Stretches of rows with one adapter, or with none: their first rows, counts, adapters and ranks."""
        heads = np.flatnonzero(np.diff(self.adapters, prepend=NO_ADAPTER - 1))
        counts = np.add.reduceat(self.query_lens, heads, dtype=np.int32)
        return self.query_starts[heads], counts, self.adapters[heads], self.lora_ranks[heads]
