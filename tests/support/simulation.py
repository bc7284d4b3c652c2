"""The scheduler, block manager and adapter cache, driven as the engine drives them, with no model.

The simulated memory records what each slot holds, so every read that a model would make is checked.
"""

import itertools
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass

from lorakeet.adapters.metadata import AdapterMetadata
from lorakeet.common.errors import AdapterError
from lorakeet.engine.adapter_cache import AdapterCache
from lorakeet.engine.block_manager import BlockManager
from lorakeet.engine.block_pool import BlockPool
from lorakeet.engine.messages import AdapterRef, SamplingParams
from lorakeet.engine.scheduler import Scheduler
from lorakeet.engine.sequence import Sequence, SequenceStatus
from lorakeet.engine.state_manager import StateManager
from lorakeet.kernels.batch import NO_SLOT
from lorakeet.kernels.kv_cache import BLOCK_SIZE, first_visible_block
from lorakeet.kernels.packed import UNIT


def adapter_ref(name):
    """An adapter named `a*3` takes 3 units, and one named `a` takes 1."""
    return AdapterRef(name, name)


def addresses(extents):
    return [address for extent in extents for address in range(extent.start, extent.end)]


@dataclass
class StoreTask:
    stage: str
    folder: str
    future: Future
    result: object
    writes: list
    """(memory, address) pairs, which hold garbage until the task has succeeded."""
    reads: list


class FakeStore:
    """An adapter store whose tasks end when the test says so. Each unit of memory holds its owner's name."""

    def __init__(self):
        self.host, self.device, self.tasks, self.started = {}, {}, [], Counter()

    def inspect(self, folder):
        units = int(folder.partition("*")[2] or 1)
        metadata = AdapterMetadata(
            units=units,
            rank=8,
            linear_rank=8,
            has_dora_bias_or_norm=False,
            needs_norm_reduction="dora" in folder,
            vocabulary=None,
        )
        return self._start("inspect", folder, result=metadata)

    def squared_norms(self, folder):
        return self._start("squared_norms", folder, result={0: folder})

    def pack(self, folder, extents, squared_norms):
        assert squared_norms == ({0: folder} if "dora" in folder else None)
        return self._start("pack", folder, writes=[(self.host, at) for at in addresses(extents)])

    def upload(self, extents, target):
        reads, writes = addresses(extents), [(self.device, at) for at in addresses([target])]
        assert len(reads) == len(writes)
        return self._start("upload", self.host[reads[0]], writes=writes, reads=reads)

    def compact(self, moves):
        assert not any(task.stage == "upload" for task in self.tasks)
        for source, target, size in moves:
            for offset in range(size):
                self.device[target + offset] = self.device[source + offset]

    def complete(self, task, fail=False):
        self.tasks = [other for other in self.tasks if other is not task]
        if fail:
            task.future.set_exception(AdapterError(f"{task.stage} failed"))
            return
        assert all(self.host[address] == task.folder for address in task.reads)
        for memory, address in task.writes:
            memory[address] = task.folder
        task.future.set_result(task.result)

    def complete_all(self):
        for task in self.tasks:
            self.complete(task)

    def _start(self, stage, folder, result=None, writes=(), reads=()):
        for memory, address in writes:
            memory[address] = None
        self.started[stage, folder] += 1
        self.tasks.append(StoreTask(stage, folder, Future(), result, writes, reads))
        return self.tasks[-1].future


def adapter_cache(store, events, host_units, device_units):
    return AdapterCache(
        store,
        events.append,
        host_bytes=host_units * UNIT,
        device_bytes=device_units * UNIT,
        tp_size=1,
        vocab_size=100,
    )


class Simulation:
    """`pools` maps each cache group's window to its number of blocks. `state_slots` adds recurrent layers."""

    def __init__(
        self,
        pools=None,
        *,
        max_num_seqs=256,
        max_num_batched_tokens=8192,
        device_units=64,
        host_units=64,
        prefix_cache=True,
        long_rope_threshold=0,
        overlap=True,
        check_reads=False,
        state_slots=0,
        decodes_per_flow=0,
    ):
        self.store, self.events = FakeStore(), []
        self.adapters = adapter_cache(self.store, self.events, host_units, device_units)
        self.pools = [BlockPool(blocks, window) for window, blocks in (pools or {0: 30_000}).items()]
        settings = self.pools, max_num_batched_tokens, prefix_cache
        self.scheduler = Scheduler(
            StateManager(*settings, state_slots) if state_slots else BlockManager(*settings),
            self.adapters,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            long_rope_threshold=long_rope_threshold,
            decodes_per_flow=decodes_per_flow,
        )
        self.max_num_seqs, self.max_num_batched_tokens = max_num_seqs, max_num_batched_tokens
        self.device_units, self.long_rope_threshold = device_units, long_rope_threshold
        self.overlap, self.check_reads = overlap, check_reads
        self.unfinished, self.num_steps = {}, 0
        self.served = Counter()
        """Tokens computed, by flow."""
        self.first_token_step = {}
        self.run_store = self.store.complete_all
        self.is_late = self.stops = lambda sequence: False
        """Whether its bitmask is late, and whether the token that was just read is a stop token."""
        self._ids, self._unsampled = itertools.count(1), []
        self._slots = [{} for _ in self.pools]
        self._states = {} if state_slots else None

    def add(self, prompt, max_tokens=1, flow="", adapter=None, **fields):
        """`prompt` is a list of tokens, or the length of one that shares no prefix with any other."""
        request_id = next(self._ids)
        token_ids = [request_id] * prompt if isinstance(prompt, int) else list(prompt)
        sequence = self.unfinished[request_id] = Sequence(
            id=request_id,
            token_ids=token_ids,
            num_prompt_tokens=len(token_ids),
            max_len=len(token_ids) + max_tokens,
            sampling=SamplingParams(max_tokens=max_tokens),
            arrival_time=float(request_id),
            flow=flow or adapter or "",
            cache_scope=(adapter or "").encode().ljust(16),
            status=SequenceStatus.WAITING_FOR_ADAPTER,
            **fields,
        )
        if adapter:
            sequence.adapter = self.adapters.add_request(request_id, adapter_ref(adapter))
        else:
            self.scheduler.add(sequence)
        return sequence

    def finish(self, sequence):
        del self.unfinished[sequence.id]
        self.scheduler.finish(sequence)
        self.adapters.remove_request(sequence.id)

    def step(self):
        """In the order of `Engine.step` and `StepLoop.advance`. Returns the chunks."""
        self.num_steps += 1
        self.run_store()
        sampled = self._sample()
        inspected, failed = self.adapters.poll()
        for request_id in inspected:
            self.scheduler.add(self.unfinished[request_id])
        for request_id in failed:
            self.finish(self.unfinished[request_id])
        chunks = self.scheduler.schedule()
        self._forward(chunks)
        self._read(sampled if self.overlap else self._sample())
        return chunks

    def run(self, steps):
        for _ in range(steps):
            self.step()

    def steps_to_first_token(self, *sequences, limit=200):
        start = self.num_steps
        while not all(sequence in self.first_token_step for sequence in sequences):
            assert self.num_steps < start + limit, "starved"
            self.step()
        return self.num_steps - start

    def drain(self, limit=20_000):
        """Runs until every request has ended, and checks that nothing has leaked."""
        limit += self.num_steps
        while self.unfinished or self.adapters.busy:
            assert self.num_steps < limit, "deadlock or livelock"
            self.step()
        assert [pool.num_free for pool in self.pools] == [pool.num_blocks for pool in self.pools]
        assert not any(pool.is_used(block) for pool in self.pools for block in range(pool.num_blocks))
        assert not (self.scheduler.running or self.scheduler._flows.by_name or self.adapters.requested)
        assert self.adapters._pinned_units == 0
        if self._states is not None:
            (manager := self.scheduler.block_manager).begin_step()
            assert manager.slots.num_free == manager.slots.num_blocks
            assert not (manager._planned or manager._num_running)

    def _forward(self, chunks):
        assert sum(chunk.size for chunk in chunks) <= self.max_num_batched_tokens
        assert len({chunk.sequence for chunk in chunks}) == len(chunks)
        assert len(self.scheduler.running) <= self.max_num_seqs
        for sequence, start, size in chunks:
            assert sequence.status is SequenceStatus.RUNNING
            assert 0 < size <= sequence.num_tokens - start
            assert size == 1 or sequence.pending_token_index is None
            for pool, table in zip(self.pools, sequence.block_tables, strict=True):
                assert table.first >= first_visible_block(start, pool.window), "a block has left its window"
            self.served[sequence.flow] += size
            if start + size == sequence.num_tokens:
                self._unsampled.append(sequence)
        if self.check_reads:
            self._attend(chunks)

    def _attend(self, chunks):
        """As in a layer, all of the step's keys are stored before any is read."""
        contents = {chunk.sequence: self._contents(chunk.sequence) for chunk in chunks}
        for group, (pool, slots) in enumerate(zip(self.pools, self._slots, strict=True)):
            for sequence, start, size in chunks:
                for position in range(start, start + size):
                    slots[_slot(sequence, group, position)] = contents[sequence][position]
            for sequence, start, size in chunks:
                for position in range(max(start - pool.window + 1, 0) if pool.window else 0, start + size):
                    assert slots.get(_slot(sequence, group, position)) == contents[sequence][position]
        if self._states is not None:
            self._recur(chunks, contents)
        for adapter in {chunk.sequence.adapter for chunk in chunks} - {None}:
            assert adapter.device.end <= self.device_units
            assert {self.store.device[at] for at in addresses([adapter.device])} == {adapter.folder}

    def _recur(self, chunks, contents):
        """A slot holds what the last token in its state holds. A step's sequences may run in any order."""
        written = {}
        for sequence, start, size in chunks:
            state, chain = sequence.state, [None, *contents[sequence]]
            found = None if state.source == NO_SLOT else self._states[state.source]
            assert found == chain[start + state.repeats]
            assert not state.repeats or (size == 1 and state.source == state.target)
            assert all(0 < rows < size and slot != state.source for rows, slot in state.snapshots)
            for rows, slot in [*state.snapshots, (size, state.target)]:
                assert slot not in written
                written[slot] = chain[start + rows]
        assert not any(one.state.target != one.state.source in written for one in contents)
        self._states |= written

    def _contents(self, sequence):
        """A token's keys depend on the adapter, the rotary frequencies and all tokens up to it."""
        is_long = 0 < self.long_rope_threshold < sequence.num_tokens
        assert bool(sequence.rope_offset) == is_long
        pending = [] if sequence.pending_token_index is None else [_next_token(sequence)]
        scope = hash((sequence.adapter and sequence.adapter.revision, is_long))
        chain = itertools.accumulate(sequence.token_ids + pending, lambda *pair: hash(pair), initial=scope)
        return list(chain)[1:]

    def _sample(self):
        sequences, self._unsampled = self._unsampled, []
        for index, sequence in enumerate(sequences):
            if sequence.status is SequenceStatus.RUNNING:
                if self.is_late(sequence):
                    self.scheduler.pause(sequence)
                else:
                    sequence.pending_token_index = index
        return [sequence for sequence in sequences if sequence.pending_token_index is not None]

    def _read(self, sampled):
        for sequence in sampled:
            sequence.pending_token_index = None
            sequence.token_ids.append(_next_token(sequence))
            self.first_token_step.setdefault(sequence, self.num_steps)
            if len(sequence.token_ids) == sequence.max_len or self.stops(sequence):
                self.finish(sequence)


def _next_token(sequence):
    return (sequence.token_ids[-1] + len(sequence.token_ids)) % 7


def _slot(sequence, group, position):
    table = sequence.block_tables[group]
    assert table.first <= position // BLOCK_SIZE
    return table.blocks[position // BLOCK_SIZE - table.first] * BLOCK_SIZE + position % BLOCK_SIZE
