"""Blocks, the prefix cache, and how memory is divided among cache groups."""

import random
from collections import Counter

import pytest
import torch

from lorakeet.engine import block_manager, kv_budget
from lorakeet.engine.block_pool import BlockPool
from lorakeet.kernels.kv_cache import BLOCK_SIZE, AttentionHeads, CacheSpec
from tests.support.simulation import Simulation

TEXT = list(range(1000))
HEADS = AttentionHeads(num_heads=1, num_kv_heads=1, head_dim=8, scale=1.0)


def cached_tokens(simulation, prompt, **fields):
    sequence = simulation.add(prompt, **fields)
    simulation.drain()
    return sequence.num_cached_tokens


def test_a_pool_takes_empty_blocks_first_and_then_the_least_recently_used():
    pool = BlockPool(3)
    old, new, unhashed = (pool.allocate() for _ in range(3))
    pool.register(old, b"old")
    pool.register(new, b"new")
    for block in old, new, unhashed:
        pool.free(block)
    assert [pool.allocate(), pool.allocate()] == [unhashed, old]
    assert (pool.lookup(b"old"), pool.lookup(b"new")) == (None, new)


def test_a_hit_is_whole_blocks_and_leaves_the_last_token_to_compute():
    simulation = Simulation({0: 64}, check_reads=True)
    prompts = [TEXT[:64], TEXT[:64], TEXT[:65], TEXT[:40] + [5] * 40, TEXT[16:64]]
    assert [cached_tokens(simulation, prompt) for prompt in prompts] == [0, 48, 64, 32, 0]


def test_prompts_in_one_step_share_their_blocks():
    simulation = Simulation({0: 8}, check_reads=True)
    for _ in range(4):
        simulation.add(TEXT[:65], max_tokens=3)
    assert [chunk.size for chunk in simulation.step()] == [65, 1, 1, 1]
    simulation.drain()


def test_a_cached_prefix_loses_its_end_first():
    simulation = Simulation({0: 6}, check_reads=True)
    assert [cached_tokens(simulation, prompt) for prompt in (TEXT[:96], 30, TEXT[:96])] == [0, 0, 64]


def test_blocks_behind_a_sliding_window_are_freed():
    simulation = Simulation({0: 64, 32: 64}, max_num_batched_tokens=64, check_reads=True)
    sequence = simulation.add(500, max_tokens=200)
    most_held = Counter()
    while simulation.step():
        phase = "decode" if sequence.num_output_tokens else "prefill"
        for pool in simulation.pools:
            most_held[phase, pool.window] = max(most_held[phase, pool.window], 64 - pool.num_free)
    assert most_held == {("prefill", 0): 32, ("prefill", 32): 7, ("decode", 0): 44, ("decode", 32): 3}


def test_a_sliding_window_needs_only_the_end_of_a_prefix_to_be_cached():
    simulation = Simulation({0: 64, 32: 8}, max_num_batched_tokens=32, check_reads=True)
    prompts = [TEXT[:400], TEXT[:410], TEXT[:200]]
    assert [cached_tokens(simulation, prompt) for prompt in prompts] == [0, 400, 0]


def test_long_prompts_do_not_preempt_each_other_as_their_windows_fill():
    simulation = Simulation({256: 24}, max_num_batched_tokens=32, check_reads=True)
    for flow in "abc":
        simulation.add(600, flow=flow)
    simulation.drain()
    assert simulation.scheduler.num_preemptions == 0


def test_a_waiting_prompt_is_hashed_once(monkeypatch):
    hashed, blake2b = [], block_manager.blake2b
    monkeypatch.setattr(
        block_manager, "blake2b", lambda data, **options: hashed.append(data) or blake2b(data, **options)
    )
    simulation = Simulation({0: 40})
    simulation.add(TEXT[:481], max_tokens=15)
    waiting = simulation.add(TEXT[:480] + [5] * 160)
    assert simulation.steps_to_first_token(waiting) > 15
    assert len(hashed) == 30 + 40


def divide(windows, num_blocks, **settings):
    """The memory is `num_blocks` blocks of every layer. Returns each window's blocks, and the context."""
    layers = [CacheSpec(HEADS, torch.float32, window) for window in windows]
    defaults = {"length_is_required": False, "max_num_seqs": 16, "max_num_batched_tokens": 512}
    budget = kv_budget.divide(layers, num_blocks * len(layers) * layers[0].block_bytes, **defaults | settings)
    return {spec.window: blocks for spec, blocks in budget.num_blocks.items()}, budget.max_model_len


def test_full_attention_limits_the_context_to_its_blocks():
    assert divide([0, 0], 100, max_model_len=4096) == ({0: 100}, 1600)


def test_sliding_windows_alone_serve_any_context_once_a_window_fits():
    assert divide([128, 128], 10, max_model_len=100_000) == ({128: 10}, 100_000)
    assert divide([128, 128], 9, max_model_len=100_000) == ({128: 9}, 144)


def test_sliding_groups_give_up_half_for_a_long_context_and_more_if_it_is_required():
    windows = [128, 128, 128, 0]
    assert divide(windows, 100, max_model_len=1024) == ({128: 100, 0: 100}, 1024)
    assert divide(windows, 100, max_model_len=5920) == ({128: 50, 0: 250}, 4000)
    assert divide(windows, 100, max_model_len=5920, length_is_required=True) == ({128: 10, 0: 370}, 5920)


@pytest.mark.parametrize("seed", range(40))
def test_any_division_fits_its_memory_and_serves_the_context_that_it_promises(seed):
    rng = random.Random(seed)
    windows = rng.choices([0, 0, 7, 32, 100], k=rng.randint(1, 5))
    num_blocks, wanted = rng.choice([2, 3, 5, 9, 20, 200]), rng.randint(101, 600)
    pools, max_model_len = divide(
        windows, num_blocks, max_model_len=wanted, length_is_required=rng.random() < 0.5
    )
    assert sum(pools[window] for window in windows) <= num_blocks * len(windows)
    assert min(wanted, num_blocks * BLOCK_SIZE) <= max_model_len <= wanted
    simulation = Simulation(pools, max_num_batched_tokens=rng.choice([16, 512]), max_num_seqs=4)
    for prompt_len in max_model_len - 1, max_model_len // 2, 1:
        simulation.add(prompt_len, max_tokens=max_model_len - prompt_len)
    simulation.drain()
