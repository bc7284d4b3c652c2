"""Divides the cache's memory among the cache groups and recurrent states. Importing this loads no torch."""

from collections import Counter
from typing import NamedTuple

from lorakeet.engine.block_manager import sliding_window_blocks
from lorakeet.kernels.kv_cache import BLOCK_SIZE, CacheSpec, blocks_for

_SPARE_SEQUENCES = 16
"""Memory beyond that for max_num_seqs sequences serves only the prefix cache, and is limited to this many."""


class KvBudget(NamedTuple):
    num_blocks: dict[CacheSpec, int]
    """For each cache group, in the order of their first layers."""
    max_model_len: int
    """The longest sequence that fits, up to the length that was asked for."""


class StateBudget(NamedTuple):
    num_slots: int
    max_num_seqs: int
    """Each running sequence needs a slot."""


def divide_states(
    slot_bytes: int, memory_bytes: int, *, required_kv_bytes: int, max_num_seqs: int, prefix_cache: bool
) -> StateBudget:
    """States get up to half of the memory, but not what a required length needs, and two slots at least.

    A sequence can use three: its own, and snapshots of its prompt and of its answer. Where there are too few
    for max_num_seqs, fewer sequences run, and an eighth of the slots is left to snapshots.
    """
    useful = 3 * (max_num_seqs + _SPARE_SEQUENCES) if prefix_cache else max_num_seqs
    num_slots = min(max(min(memory_bytes // 2, memory_bytes - required_kv_bytes) // slot_bytes, 2), useful)
    return StateBudget(num_slots, min(max_num_seqs, num_slots - (-(-num_slots // 8) if prefix_cache else 0)))


def divide(
    layers: list[CacheSpec],
    memory_bytes: int,
    *,
    max_model_len: int,
    length_is_required: bool,
    max_num_seqs: int,
    max_num_batched_tokens: int,
) -> KvBudget:
    """Short sequences need as many blocks in every group, so the groups start with equal numbers.

    Sliding-window groups then give up what a full batch of windows cannot use. If one sequence of
    max_model_len still does not fit the other groups, they give up more: up to half, or all but one
    sequence's need if the length is required.
    """
    block_bytes = {spec: count * spec.block_bytes for spec, count in Counter(layers).items()}
    full_bytes = sum(size for spec, size in block_bytes.items() if not spec.window)
    sliding_bytes = sum(block_bytes.values()) - full_bytes
    num_sequences, sequence_blocks = max_num_seqs + _SPARE_SEQUENCES, blocks_for(max_model_len)
    equal = min(memory_bytes // (full_bytes + sliding_bytes), num_sequences * sequence_blocks)

    sliding, lengths = {}, [max_model_len]
    for spec in (spec for spec in block_bytes if spec.window):
        least = sliding_window_blocks(spec.window, BLOCK_SIZE)
        left_by_full = (memory_bytes - sequence_blocks * full_bytes) // sliding_bytes
        wanted = max(left_by_full, least, 0 if length_is_required else equal // 2)
        # With no full-attention group, nothing else could use the memory, and it serves the prefix cache.
        useful = num_sequences * least + 2 * blocks_for(max_num_batched_tokens) if full_bytes else equal
        sliding[spec] = min(equal, wanted, useful)
        if sliding[spec] < least:
            lengths.append(sliding[spec] * BLOCK_SIZE)

    full = 0
    if full_bytes:
        left = memory_bytes - sum(block_bytes[spec] * blocks for spec, blocks in sliding.items())
        full = min(left // full_bytes, num_sequences * sequence_blocks)
        lengths.append(full * BLOCK_SIZE)
    return KvBudget({spec: sliding.get(spec, full) for spec in block_bytes}, min(lengths))
