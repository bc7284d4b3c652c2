"""Who holds which page of the KV cache, and which pages can be found again by their content."""

from array import array
from collections import OrderedDict
from hashlib import blake2b

from lorakeet.engine.sequence import Sequence
from lorakeet.kernels.batch import BLOCK_SIZE


def _next_key(sequence: Sequence) -> bytes:
    start = len(sequence.keys) * BLOCK_SIZE
    earlier = sequence.keys[-1] if sequence.keys else sequence.scope
    return blake2b(earlier + array("i", sequence.tokens[start : start + BLOCK_SIZE]), digest_size=16).digest()


class BlockManager:
    def __init__(self, count: int, prefix_cache: bool) -> None:
        self.count = count
        self._prefix_cache = prefix_cache
        self._users = [0] * count
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Unused pages that still hold a prefix, the least recently used first."""
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def reuse(self, sequence: Sequence) -> None:
        """Gives a sequence with no pages the longest cached prefix that leaves it a token to compute."""
        if not self._prefix_cache or sequence.sampling.prompt_logprobs is not None:
            return
        while sequence.computed + BLOCK_SIZE < len(sequence.tokens):
            if (page := self._by_key.get(key := _next_key(sequence))) is None:
                break
            self._idle.pop(page, None)
            self._users[page] += 1
            sequence.block_table.append(page)
            sequence.keys.append(key)
            sequence.computed += BLOCK_SIZE

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Gives it room for that many tokens, or nothing."""
        missing = -(-length // BLOCK_SIZE) - len(sequence.block_table)
        if missing > self.free:
            return False
        for _ in range(missing):
            if self._blank:
                page = self._blank.pop()
            else:
                page, _ = self._idle.popitem(last=False)
                del self._by_key[self._keys.pop(page)]
            self._users[page] = 1
            sequence.block_table.append(page)
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offers its full pages to others. A step stores all keys before it attends, so the same step can."""
        if not self._prefix_cache:
            return
        for index in range(len(sequence.keys), min(sequence.computed, len(sequence.tokens)) // BLOCK_SIZE):
            sequence.keys.append(key := _next_key(sequence))
            if key not in self._by_key:
                self._by_key[key] = sequence.block_table[index]
                self._keys[sequence.block_table[index]] = key

    def release(self, sequence: Sequence) -> None:
        # The tail goes first, since a page is of use only while all before it remain.
        for page in reversed(sequence.block_table):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._blank.append(page)
        del sequence.block_table[:], sequence.keys[:]
        sequence.computed = 0
