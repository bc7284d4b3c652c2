"""Turns the scheduler's chunks into the `Batch` that a back end runs. Importing this loads no torch."""

import numpy as np

from lorakeet.engine.scheduler import ScheduledChunk
from lorakeet.engine.sequence import Sequence
from lorakeet.kernels.batch import NO_ADAPTER, Batch, BlockTables, StateSlots
from lorakeet.kernels.kv_cache import blocks_for


def _adapter_address(sequence: Sequence) -> int:
    adapter = sequence.adapter
    return adapter.device.start if adapter and adapter.device else NO_ADAPTER


def in_batch_order(chunks: list[ScheduledChunk]) -> list[ScheduledChunk]:
    return sorted(chunks, key=lambda chunk: (chunk.size > 1, _adapter_address(chunk.sequence)))


def build_batch(chunks: list[ScheduledChunk]) -> Batch:
    """The chunks must be `in_batch_order`."""
    token_ids: list[int] = []
    for sequence, start, size in chunks:
        if start < len(sequence.token_ids):
            token_ids += sequence.token_ids[start : start + size]
        else:
            assert sequence.pending_token_index is not None
            token_ids.append(-1 - sequence.pending_token_index)
    sequences, starts, sizes = zip(*chunks, strict=True)
    addresses = [_adapter_address(sequence) for sequence in sequences]
    adapters = {
        address: sequence.adapter.metadata
        for address, sequence in zip(addresses, sequences, strict=True)
        if sequence.adapter
    }
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        query_lens=np.array(sizes, np.int32),
        context_lens=np.array(starts, np.int32),
        adapters=np.array(addresses, np.int32),
        lora_ranks=np.array(
            [adapters[at].linear_rank if at in adapters else 0 for at in addresses], np.int32
        ),
        block_tables=tuple(_block_tables(chunks, group) for group in range(len(sequences[0].block_tables))),
        has_dora_bias_or_norm=any(adapter.has_dora_bias_or_norm for adapter in adapters.values()),
        vocab_overrides={at: adapter.vocabulary for at, adapter in adapters.items() if adapter.vocabulary},
        rope_offsets=np.array([sequence.rope_offset for sequence in sequences], np.int32),
        states=_state_slots(sequences) if sequences[0].state else None,
    )


def _state_slots(sequences: tuple[Sequence, ...]) -> StateSlots:
    states = [sequence.state for sequence in sequences if sequence.state]
    snapshots = [(index, *snapshot) for index, state in enumerate(states) for snapshot in state.snapshots]
    return StateSlots(
        sources=np.array([state.source for state in states], np.int32),
        targets=np.array([state.target for state in states], np.int32),
        repeats=np.array([state.repeats for state in states], np.int32),
        snapshots=np.array(snapshots, np.int32).reshape(-1, 3),
    )


def _block_tables(chunks: list[ScheduledChunk], group: int) -> BlockTables:
    blocks, offsets = bytearray(), []
    for sequence, start, size in chunks:
        table = sequence.block_tables[group]
        offsets.append(len(blocks) // table.blocks.itemsize - table.first)
        blocks += table.blocks[: blocks_for(start + size) - table.first]
    return BlockTables(np.frombuffer(blocks, np.int32), np.array(offsets, np.int32))
