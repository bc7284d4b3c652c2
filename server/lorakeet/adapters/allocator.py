"""Who has which stretch of a pool. Plain arithmetic: no memory is touched here."""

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
"""From, to, size. Always downward."""


class PoolAllocator:
    """Whatever fits the free total can be placed, however the sizes are mixed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.free = capacity
        self._taken: list[Extent] = []

    def holes(self) -> list[Extent]:
        """The one before each taken extent, and the one after the last. Many are empty."""
        starts = [0, *(extent.end for extent in self._taken)]
        ends = [*(extent.start for extent in self._taken), self.capacity]
        return [Extent(start, end - start) for start, end in zip(starts, ends, strict=True)]

    def take(self, size: int) -> Extent | None:
        """One piece, from the smallest hole that fits."""
        fitting = [(hole.size, hole.start) for hole in self.holes() if hole.size >= size]
        return self._claim(Extent(min(fitting)[1], size)) if fitting else None

    def allocate_scattered(self, size: int) -> list[Extent]:
        """As few pieces as it takes."""
        pieces = []
        while not (last := self.take(size)):
            pieces.append(self._claim(max(self.holes(), key=lambda hole: hole.size)))
            size -= pieces[-1].size
        return [*pieces, last]

    def compact_for(self, size: int) -> list[Move]:
        """Slides as little as it can together to open a hole. The extents are changed in place."""
        holes, best = self.holes(), (self.capacity + 1, 0, 0)
        first = gathered = 0
        for last, hole in enumerate(holes):
            gathered += hole.size
            while gathered - holes[first].size >= size:
                gathered -= holes[first].size
                first += 1
            if gathered >= size:
                best = min(best, (hole.end - holes[first].start - gathered, first, last))
        _, first, last = best
        moves, floor = [], holes[first].start
        for extent in self._taken[first:last]:
            moves.append((extent.start, floor, extent.size))
            extent.start = floor
            floor = extent.end
        return moves

    def release(self, extent: Extent) -> None:
        self._taken.remove(extent)
        self.free += extent.size

    def _claim(self, extent: Extent) -> Extent:
        insort(self._taken, extent)
        self.free -= extent.size
        return extent
