"""One step's work, as the host describes it to a back end."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lorakeet.kernels.packed import OwnVocabulary

Ints = NDArray[np.int32]

PAGE = 16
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

    tokens: Ints
    """A negative value, -1 - i, stands for the token that the previous step drew for its i-th output."""
    counts: Ints
    """For each sequence, its rows."""
    cached: Ints
    """For each sequence, its tokens that are in the KV cache already."""
    adapters: Ints
    """For each sequence, where its adapter starts in the pool (see `packed`), or NO_ADAPTER."""
    ranks: Ints
    """For each sequence, the largest rank that `Step.project` will meet in its adapter."""
    pages: Ints
    """The sequences' pages, end to end: just enough to hold `cached + counts` tokens each."""
    rare: bool = False
    """Some adapter has gains or shifts."""
    vocabularies: dict[int, OwnVocabulary] = field(default_factory=dict)
    """By address, the adapters that change the embedding or the head."""
    rotary_shifts: Ints | None = None
    """For each sequence, the row of the rotary table that stands for its first position."""

    @cached_property
    def decodes(self) -> int:
        return int((self.counts == 1).sum())

    @cached_property
    def has_adapter(self) -> bool:
        return bool((self.adapters != NO_ADAPTER).any())

    @cached_property
    def lengths(self) -> Ints:
        return self.cached + self.counts

    @cached_property
    def first_rows(self) -> Ints:
        return starts(self.counts)

    @cached_property
    def first_pages(self) -> Ints:
        return starts(-(-self.lengths // PAGE))

    def places(self) -> tuple[Ints, Ints]:
        """For each row, its row of the rotary table and its slot in the KV cache."""
        owners, offsets = spread(self.counts)
        positions = self.cached[owners] + offsets
        slots = self.pages[self.first_pages[owners] + positions // PAGE] * PAGE + positions % PAGE
        return positions if self.rotary_shifts is None else positions + self.rotary_shifts[owners], slots

    @cached_property
    def row_adapters(self) -> Ints:
        return np.repeat(self.adapters, self.counts)

    def runs(self) -> tuple[Ints, Ints, Ints, Ints]:
        """Stretches of rows with one adapter, or with none: their first rows, counts, adapters and ranks."""
        heads = np.flatnonzero(np.diff(self.adapters, prepend=NO_ADAPTER - 1))
        counts = np.add.reduceat(self.counts, heads, dtype=np.int32)
        return self.first_rows[heads], counts, self.adapters[heads], self.ranks[heads]
