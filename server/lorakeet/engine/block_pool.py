"""The allocator of one cache group's blocks, with its prefix cache. Importing this loads no torch."""

from collections import OrderedDict


class BlockPool:
    """An unused block keeps its contents, and can be found by its hash, until it is allocated again."""

    def __init__(self, num_blocks: int, window: int = 0) -> None:
        self.num_blocks, self.window = num_blocks, window
        self._ref_counts = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        """Unused blocks that are in the prefix cache, least recently used first."""
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def lookup(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def is_used(self, block: int) -> bool:
        return self._ref_counts[block] > 0

    def allocate(self) -> int:
        """`num_free` must be positive."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_by_hash[self._hash_by_block.pop(block)]
        self._ref_counts[block] = 1
        return block

    def share(self, block: int) -> None:
        """Takes a reference to a block that `lookup` has found."""
        self._evictable.pop(block, None)
        self._ref_counts[block] += 1

    def register(self, block: int, block_hash: bytes) -> None:
        """Puts a full block in the prefix cache, unless another block has the same contents."""
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash

    def touch(self, block_hash: bytes) -> None:
        """Makes a block the last to be evicted, if it is cached and unused."""
        if (block := self.lookup(block_hash)) is not None and not self.is_used(block):
            self._evictable.move_to_end(block)

    def evict(self, block_hash: bytes) -> bool:
        """Makes a block the next to be allocated. False unless it is cached and unused."""
        if (block := self.lookup(block_hash)) is None or self.is_used(block):
            return False
        del self._evictable[block], self._block_by_hash[block_hash], self._hash_by_block[block]
        self._empty.append(block)
        return True

    def free(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        if block in self._hash_by_block:
            self._evictable[block] = None
        else:
            self._empty.append(block)
