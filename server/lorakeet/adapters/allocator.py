"""Allocates ranges of a memory pool. It only keeps the books: it touches no memory and loads no torch."""

from bisect import insort
from dataclasses import dataclass


@dataclass(order=True)
class Extent:
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


Move = tuple[int, int, int]
"""One copy of a compaction: source, target, size. The target is always the lower address."""


class PoolAllocator:
    """Best fit. With compaction or scattered allocation, any size up to `free` can be allocated."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.free = capacity
        self._allocated: list[Extent] = []

    def holes(self) -> list[Extent]:
        """The gap before each allocated extent, and the one after the last. Gaps of size 0 are included."""
        starts = [0, *(extent.end for extent in self._allocated)]
        ends = [*(extent.start for extent in self._allocated), self.capacity]
        return [Extent(start, end - start) for start, end in zip(starts, ends, strict=True)]

    def take(self, size: int) -> Extent | None:
        """Allocates one contiguous extent in the smallest hole that fits, or returns None."""
        fitting = [(hole.size, hole.start) for hole in self.holes() if hole.size >= size]
        return self._claim(Extent(min(fitting)[1], size)) if fitting else None

    def allocate_scattered(self, size: int) -> list[Extent]:
        """Allocates `size`, which must not exceed `free`, in as few extents as possible."""
        extents = []
        while not (last := self.take(size)):
            extents.append(self._claim(max(self.holes(), key=lambda hole: hole.size)))
            size -= extents[-1].size
        return [*extents, last]

    def compact_for(self, size: int) -> list[Move]:
        """Opens a hole of `size` by moving as little as possible.

        Updates the allocated extents in place, and returns the copies that the caller must make.
        """
        holes, best = self.holes(), (self.capacity + 1, 0, 0)
        first = free_between = 0
        for last, hole in enumerate(holes):
            free_between += hole.size
            while free_between - holes[first].size >= size:
                free_between -= holes[first].size
                first += 1
            if free_between >= size:
                best = min(best, (hole.end - holes[first].start - free_between, first, last))
        _, first, last = best
        moves, next_start = [], holes[first].start
        for extent in self._allocated[first:last]:
            moves.append((extent.start, next_start, extent.size))
            extent.start = next_start
            next_start = extent.end
        return moves

    def release(self, extent: Extent) -> None:
        self._allocated.remove(extent)
        self.free += extent.size

    def _claim(self, extent: Extent) -> Extent:
        insort(self._allocated, extent)
        self.free -= extent.size
        return extent
