"""One step's input, as the host describes it to a back end. Importing this loads no torch."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorakeet.kernels.kv_cache import BLOCK_SIZE
from lorakeet.kernels.packed import VocabOverride

Ints = NDArray[np.int32]

NO_ADAPTER = -1
NO_SLOT = -1


def exclusive_cumsum(counts: Ints) -> Ints:
    return np.cumsum(counts, dtype=np.int32) - counts


def expand_counts(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 3]: each item's group, [0, 0, 1, 1, 1], and its index in that group, [0, 1, 0, 1, 2]."""
    groups = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return groups, np.arange(len(groups), dtype=np.int32) - exclusive_cumsum(counts)[groups]


class BlockTables(NamedTuple):
    """The block tables of a batch's sequences for one cache group, concatenated.

    Position p of sequence i is in block `blocks[offsets[i] + p // BLOCK_SIZE]`. Blocks that have left a
    sliding window are left out, so an offset can be negative.
    """

    blocks: Ints
    offsets: Ints

    def slots(self, seq_indices: Ints, positions: Ints) -> Ints:
        blocks: Ints = self.blocks[self.offsets[seq_indices] + positions // BLOCK_SIZE]
        return blocks * BLOCK_SIZE + positions % BLOCK_SIZE


class StateSlots(NamedTuple):
    """Where a batch's sequences keep their recurrent states (see `StateSpec`).

    Several sequences may read one slot. A slot that one of them writes is read by no other.
    """

    sources: Ints
    """For each sequence, the slot with its state before these rows. With NO_SLOT that state is zeros."""
    targets: Ints
    """The slot for its state after them, which is usually its source. With NO_SLOT nothing is stored."""
    repeats: Ints
    """1 for a decode whose token is in the state already: it computes that token's output again, and leaves
    the state as it is. Its target is its source."""
    snapshots: Ints
    """[snapshots, 3], sorted: a sequence's index, a number of its rows, and a slot that gets the state after
    those rows. That number is above 0 and below the sequence's query length, so only prefills have any."""


class AdapterSegments(NamedTuple):
    """The runs of consecutive rows that have the same adapter, or none."""

    first_rows: Ints
    num_rows: Ints
    adapters: Ints
    lora_ranks: Ints


@dataclass(frozen=True)
class Batch:
    """Each token is a row. Decodes come before prefills, and each of the two is sorted by adapter."""

    token_ids: Ints
    """For each row. -1 - i stands for the previous step's i-th sampled token, which is still on the GPU."""
    query_lens: Ints
    """For each sequence, its rows."""
    context_lens: Ints
    """For each sequence, the tokens before those, which are in the KV cache already."""
    adapters: Ints
    """For each sequence, its adapter's address in the pool (see `packed`), or NO_ADAPTER."""
    lora_ranks: Ints
    """For each sequence, the largest rank that `ForwardOps.linear` will meet in its adapter."""
    block_tables: tuple[BlockTables, ...]
    """For each cache group, in the order of `BackendConfig.cache_specs`."""
    has_dora_bias_or_norm: bool = False
    """Some adapter has DoRA, a LoRA bias or a saved norm, which take extra work in the kernels."""
    vocab_overrides: dict[int, VocabOverride] = field(default_factory=dict)
    """By address, the adapters that change the embedding or the LM head."""
    rope_offsets: Ints | None = None
    """For each sequence, what is added to its positions to index the RoPE table. Only LongRoPE needs it."""
    states: StateSlots | None = None
    """Only for models with recurrent layers. Back ends read `state_slots`."""

    @cached_property
    def state_slots(self) -> StateSlots:
        """Without `states`, as in warm-up, every sequence starts from zeros and stores nothing."""
        if self.states:
            return self.states
        nowhere = np.full_like(self.query_lens, NO_SLOT)
        return StateSlots(nowhere, nowhere, np.zeros_like(nowhere), np.empty((0, 3), np.int32))

    @cached_property
    def num_decodes(self) -> int:
        return int((self.query_lens == 1).sum())

    @cached_property
    def has_prefill(self) -> bool:
        return self.num_decodes < len(self.query_lens)

    @cached_property
    def has_adapter(self) -> bool:
        return bool((self.adapters != NO_ADAPTER).any())

    @cached_property
    def seq_lens(self) -> Ints:
        return self.context_lens + self.query_lens

    @cached_property
    def query_starts(self) -> Ints:
        return exclusive_cumsum(self.query_lens)

    @cached_property
    def row_adapters(self) -> Ints:
        return np.repeat(self.adapters, self.query_lens)

    @cached_property
    def _seq_indices_and_positions(self) -> tuple[Ints, Ints]:
        seq_indices, offsets = expand_counts(self.query_lens)
        return seq_indices, self.context_lens[seq_indices] + offsets

    @cached_property
    def last_rows(self) -> Ints:
        return self.query_starts + self.query_lens - 1

    def last_tokens(self) -> "Batch":
        """The batch of each sequence's last row alone, for the layers after the last that writes a cache."""
        return replace(
            self,
            token_ids=self.token_ids[self.last_rows],
            query_lens=np.ones_like(self.query_lens),
            context_lens=self.seq_lens - 1,
            states=None,
        )

    def rope_positions(self) -> Ints:
        """For each row, its row of the RoPE table."""
        seq_indices, positions = self._seq_indices_and_positions
        return positions if self.rope_offsets is None else positions + self.rope_offsets[seq_indices]

    def slot_mapping(self, cache_group: int) -> Ints:
        """For each row, where its key and value are stored: block * BLOCK_SIZE + offset in the block."""
        return self.block_tables[cache_group].slots(*self._seq_indices_and_positions)

    @cached_property
    def segments(self) -> AdapterSegments:
        firsts = np.flatnonzero(np.diff(self.adapters, prepend=NO_ADAPTER - 1))
        return AdapterSegments(
            first_rows=self.query_starts[firsts],
            num_rows=np.add.reduceat(self.query_lens, firsts, dtype=np.int32),
            adapters=self.adapters[firsts],
            lora_ranks=self.lora_ranks[firsts],
        )
