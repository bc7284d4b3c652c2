import random

import numpy as np
import pytest

from lorakeet.adapters.allocator import PoolAllocator


@pytest.mark.parametrize("sliding", [True, False], ids=["in one piece", "in several"])
def test_whatever_fits_the_free_total_is_placed_and_nothing_is_overwritten(sliding):
    choose, space, memory, held = random.Random(0), PoolAllocator(1000), np.zeros(1000, int), {}
    for name in range(1, 2001):
        size = choose.choice([1, 3, 8, 50, 170, 400])
        while space.free < size:
            for extent in held.pop(choose.choice(list(held))):
                space.release(extent)
        if sliding:
            for source, target, length in space.compact_for(size):
                memory[target : target + length] = memory[source : source + length].copy()
        held[name] = [space.take(size)] if sliding else space.allocate_scattered(size)
        assert sum(extent.size for extent in held[name]) == size
        for extent in held[name]:
            memory[extent.start : extent.end] = name
        pieces = [(owner, memory[own.start : own.end]) for owner, extents in held.items() for own in extents]
        assert all((piece == owner).all() for owner, piece in pieces)
        assert sum(len(piece) for _, piece in pieces) == 1000 - space.free
