"""Random traffic through the scheduler, the block manager and the adapter cache, with every read checked."""

import random
import subprocess
import sys

import pytest

from lorakeet.engine.block_manager import sliding_window_blocks
from lorakeet.engine.messages import Failed, Loaded, Residency
from lorakeet.engine.sequence import SequenceStatus
from lorakeet.kernels.kv_cache import BLOCK_SIZE, blocks_for
from tests.support.simulation import Simulation, adapter_ref

ADAPTERS = ["a", "b*2", "c*3", "d*2", "dora*2", "e"]
MAX_LEN = 160


def test_importing_them_loads_no_torch():
    imports = "import sys; from lorakeet.engine import adapter_cache, kv_budget, scheduler, state_manager"
    subprocess.run([sys.executable, "-c", f"{imports}; sys.exit('torch' in sys.modules)"], check=True)


def random_simulation(rng, recurrent):
    def blocks(window):
        least = sliding_window_blocks(window, BLOCK_SIZE) if window else blocks_for(MAX_LEN)
        return least + rng.choice([0, 1, 5, 40])

    windows = [0] if recurrent else rng.choice([[0], [0], [12], [33], [0, 16], [0, 17, 50], [2, 40]])
    max_num_seqs = rng.choice([1, 2, 5, 12])
    return Simulation(
        {window: blocks(window) for window in windows},
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max(rng.choice([7, 32, 200]), max_num_seqs),
        device_units=rng.choice([3, 4, 6, 20]),
        host_units=rng.choice([3, 5, 20]),
        prefix_cache=rng.random() < 0.8,
        long_rope_threshold=rng.choice([0, 0, 48, 61]),
        overlap=rng.random() < 0.5,
        check_reads=True,
        state_slots=max_num_seqs + rng.choice([1, 2, 6, 40]) if recurrent else 0,
        decodes_per_flow=rng.choice([0, 1]),
    )


@pytest.mark.parametrize("seed", range(100))
def test_every_request_ends_reads_only_its_own_keys_and_leaks_nothing(seed):
    rng = random.Random(seed)
    simulation = random_simulation(rng, recurrent=seed >= 60)
    store, scheduler = simulation.store, simulation.scheduler
    failure_rate, late_rate = rng.choice([0, 0, 0.1]), rng.choice([0, 0.2])

    def run_background_work():
        for task in store.tasks:
            if rng.random() < 0.5:
                store.complete(task, fail=rng.random() < failure_rate)
        for sequence in scheduler.running:
            if sequence.status is SequenceStatus.PAUSED and rng.random() < 0.3:
                scheduler.resume(sequence)

    ended_early, sequences, loads = set(), [], []
    simulation.run_store = run_background_work
    simulation.is_late = lambda _: rng.random() < late_rate
    simulation.stops = lambda sequence: rng.random() < 0.02 and not ended_early.add(sequence.id)
    texts = [[rng.randrange(7) for _ in range(MAX_LEN)] for _ in range(2)]
    for _ in range(40):
        prompt = rng.choice(texts)[: rng.choice([1, 16, 17, 32, rng.randrange(1, MAX_LEN)])]
        if sequences and rng.random() < 0.2:
            prompt = rng.choice(sequences).token_ids[: MAX_LEN - 1]  # The next turn of a chat.
        sequence = simulation.add(
            prompt,
            max_tokens=rng.randint(1, min(40, MAX_LEN - len(prompt))),
            flow=rng.choice(["", "", "tenant"]),
            adapter=rng.choice([None, None, "a", "a", *ADAPTERS]),
            weight=rng.choice([0.5, 1.0, 4.0]),
            priority=rng.choice([0, 0, -1, 1]),
        )
        sequences.append(sequence)
        simulation.run(rng.choice([0, 0, 1, 8]))
        if simulation.unfinished and rng.random() < 0.15:
            simulation.finish(aborted := rng.choice(list(simulation.unfinished.values())))
            ended_early.add(aborted.id)
        if rng.random() < 0.1:
            simulation.adapters.drop(rng.choice(ADAPTERS))
        if rng.random() < 0.1:
            loads.append(-1 - len(loads))
            simulation.adapters.load(loads[-1], adapter_ref(rng.choice(ADAPTERS)))
    simulation.drain()

    answered = [event.id for event in simulation.events if isinstance(event, Failed | Loaded)]
    assert len(answered) == len(set(answered))
    assert set(loads) <= set(answered)
    assert failure_rate or not any(isinstance(event, Failed) for event in simulation.events)
    for sequence in sequences:
        assert len(sequence.token_ids) == sequence.max_len or sequence.id in {*ended_early, *answered}

    for name in ADAPTERS:
        simulation.adapters.drop(name)
    simulation.drain()
    held = {(e.revision, e.tier): e.size_bytes for e in simulation.events if isinstance(e, Residency)}
    assert not any(held.values())
    assert all(pool.free == pool.capacity for pool in simulation.adapters._pools.values())
    assert not simulation.adapters._adapters
