import random
import subprocess
import sys

import numpy as np
import pytest

from lorakeet.adapters.allocator import PoolAllocator


@pytest.mark.parametrize("compacting", [True, False], ids=["contiguous", "scattered"])
def test_whatever_fits_the_free_total_is_placed_and_nothing_is_overwritten(compacting):
    rng, allocator, memory, held = random.Random(0), PoolAllocator(1000), np.zeros(1000, int), {}
    for name in range(1, 2001):
        size = rng.choice([1, 3, 8, 50, 170, 400])
        while allocator.free < size:
            for extent in held.pop(rng.choice(list(held))):
                allocator.release(extent)
        if compacting:
            for source, target, length in allocator.compact_for(size):
                memory[target : target + length] = memory[source : source + length].copy()
        held[name] = [allocator.take(size)] if compacting else allocator.allocate_scattered(size)
        assert sum(extent.size for extent in held[name]) == size
        for extent in held[name]:
            memory[extent.start : extent.end] = name
        pieces = [
            (owner, memory[extent.start : extent.end])
            for owner, extents in held.items()
            for extent in extents
        ]
        assert all((piece == owner).all() for owner, piece in pieces)
        assert sum(len(piece) for _, piece in pieces) == 1000 - allocator.free


def test_the_allocator_and_the_metadata_import_no_torch():
    code = (
        "import sys, lorakeet.adapters.allocator, lorakeet.adapters.metadata; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
