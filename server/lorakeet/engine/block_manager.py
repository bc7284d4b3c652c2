"""Gives sequences their blocks of the KV cache, in every cache group. Importing this loads no torch.

A group with full attention holds blocks for all of a sequence's tokens. A group with a sliding window holds
only the window and the next chunk: a block is freed as soon as no later token can attend to it.
"""

from array import array
from collections.abc import Iterable
from hashlib import blake2b

from lorakeet.engine.block_pool import BlockPool
from lorakeet.engine.sequence import BlockTable, Sequence
from lorakeet.kernels.kv_cache import BLOCK_SIZE, blocks_for, first_visible_block


def sliding_window_blocks(window: int, chunk_size: int) -> int:
    """The most blocks that one sequence needs at once, to compute a chunk behind a full window."""
    return blocks_for(window - 1 + chunk_size) + 1


def block_hash(sequence: Sequence, index: int) -> bytes:
    """Each block is hashed once in a sequence's life, however often it is looked up."""
    hashes = sequence.block_hashes
    while len(hashes) <= index:
        start = len(hashes) * BLOCK_SIZE
        tokens = array("i", sequence.token_ids[start : start + BLOCK_SIZE])
        hashes.append(
            blake2b((hashes[-1] if hashes else sequence.cache_scope) + tokens, digest_size=16).digest()
        )
    return hashes[index]


def _covered_tokens(pool: BlockPool, table: BlockTable) -> int:
    """The greatest length at which a table lacks no block, and its first block is still in the window."""
    room = table.end * BLOCK_SIZE
    return min(room, (table.first + 1) * BLOCK_SIZE + pool.window - 2) if pool.window else room


class BlockManager:
    def __init__(self, pools: Iterable[BlockPool], max_num_batched_tokens: int, prefix_cache: bool) -> None:
        self.pools = list(pools)
        self._prefix_cache = prefix_cache
        # A pool that cannot hold a window and a block sets max_model_len, so its window is never left.
        room = [
            (pool.num_blocks - 1) * BLOCK_SIZE - (pool.window - 1)
            for pool in self.pools
            if pool.window and pool.num_blocks >= sliding_window_blocks(pool.window, BLOCK_SIZE)
        ]
        self.max_chunk_size = min([max_num_batched_tokens, *room])
        """The most tokens of one sequence in one step."""

    @property
    def usage(self) -> float:
        """Of the fullest pool."""
        return max(1 - pool.num_free / pool.num_blocks for pool in self.pools)

    def begin_step(self) -> None:
        """Called before a step is scheduled. The last one has been launched by then."""

    def must_wait(self, sequence: Sequence) -> bool:
        """Whether to put off its admission, for a cause that passes without any preemption."""
        return False

    def admit(self, sequence: Sequence) -> bool:
        """Gives a sequence with no blocks its longest cached prefix, and room for the rest; or nothing.

        Room is taken for the whole prompt at once: one that fitted only in part would soon be preempted.
        """
        return self._admit_after(sequence, self._longest_cached_prefix(sequence))

    def _admit_after(self, sequence: Sequence, num_hits: int) -> bool:
        num_computed, tables = num_hits * BLOCK_SIZE, []
        for pool in self.pools:
            first = first_visible_block(num_computed, pool.window)
            hits = [pool.lookup(key) or 0 for key in sequence.block_hashes[first:num_hits]]
            num_new = self._end_block(pool, sequence, num_computed) - num_hits
            if num_new + len(hits) - sum(map(pool.is_used, hits)) > pool.num_free:
                return False
            tables.append(BlockTable(array("i", hits), first))
        for pool, table in zip(self.pools, tables, strict=True):
            for block in table.blocks:
                pool.share(block)
        sequence.block_tables, sequence.num_registered_blocks = tables, num_hits
        sequence.num_computed_tokens = num_computed
        return self.extend(sequence)

    def extend(self, sequence: Sequence) -> bool:
        """Frees the blocks that have left a window, and makes room for the next chunk.

        False if there is none.
        """
        num_computed = sequence.num_computed_tokens
        for pool, table in zip(self.pools, sequence.block_tables, strict=True):
            if pool.window and (passed := first_visible_block(num_computed, pool.window) - table.first) > 0:
                for block in table.blocks[:passed]:
                    pool.free(block)
                del table.blocks[:passed]
                table.first += passed
            if (missing := self._end_block(pool, sequence, num_computed) - table.end) > 0:
                if missing > pool.num_free:
                    return False
                table.blocks.extend(pool.allocate() for _ in range(missing))
        sequence.num_covered_tokens = min(map(_covered_tokens, self.pools, sequence.block_tables))
        return True

    def advance(self, sequence: Sequence) -> None:
        """Called once a chunk counts as computed. Offers its full blocks to the prefix cache.

        This is done as soon as they are scheduled. A layer stores all of a step's keys before it attends, so
        even a sequence in the same step can share them.
        """
        if not self._prefix_cache:
            return
        num_full = min(sequence.num_computed_tokens, len(sequence.token_ids)) // BLOCK_SIZE
        for index in range(sequence.num_registered_blocks, num_full):
            for pool, table in zip(self.pools, sequence.block_tables, strict=True):
                if index >= table.first:
                    pool.register(table.blocks[index - table.first], block_hash(sequence, index))
            sequence.num_registered_blocks = index + 1

    def free(self, sequence: Sequence) -> None:
        # The last block is evicted first, since a cached block is of use only while those before it remain.
        for pool, table in zip(self.pools, sequence.block_tables, strict=True):
            for block in reversed(table.blocks):
                pool.free(block)
        sequence.block_tables, sequence.num_computed_tokens, sequence.num_covered_tokens = [], 0, 0

    def _end_block(self, pool: BlockPool, sequence: Sequence, num_computed: int) -> int:
        """A long prompt takes a whole window's blocks at once, and then only trades old ones for new."""
        end = blocks_for(sequence.num_tokens)
        if not pool.window:
            return end
        most = sliding_window_blocks(pool.window, self.max_chunk_size)
        return min(end, first_visible_block(num_computed, pool.window) + most)

    def _longest_cached_prefix(self, sequence: Sequence) -> int:
        """In blocks. A prefix is cached if every group has the blocks that its next token attends to."""
        if not self._prefix_cache or sequence.sampling.prompt_logprobs is not None:
            return 0
        # The last token is always computed, for its logits.
        length = (len(sequence.token_ids) - 1) // BLOCK_SIZE
        for pool in self.pools:
            if not pool.window:
                misses = (
                    index for index in range(length) if pool.lookup(block_hash(sequence, index)) is None
                )
                length = next(misses, length)
        # A sliding window needs only the end of a prefix. Walking back, each miss moves that end to itself.
        sliding, index = [pool for pool in self.pools if pool.window], length - 1
        while needing := [
            pool for pool in sliding if index >= first_visible_block(length * BLOCK_SIZE, pool.window)
        ]:
            if any(pool.lookup(block_hash(sequence, index)) is None for pool in needing):
                length = index
            index -= 1
        return length
