"""How the scheduler shares steps, sequence slots, the KV cache and adapter memory among flows."""

import itertools
from types import SimpleNamespace

import pytest

from benchmarks.engine import chat
from benchmarks.workload import GREEDY, Driver
from lorakeet.engine.sequence import SequenceStatus
from tests.support.simulation import Simulation, adapter_ref

FULL = {
    "steps": ({}, 2000, 1),
    "sequence slots": ({"max_num_seqs": 64}, 32, 2000),
    "KV cache": ({"pools": {0: 400}}, 200, 2000),
    "sliding window's cache": ({"pools": {0: 30_000, 128: 300}}, 200, 2000),
    "adapter memory": ({"max_num_seqs": 64, "device_units": 16}, 32, 2000),
}
"""What the busy flow fills: the simulation's settings, and the length of its prompts and of its answers."""


def beside_a_busy_flow(resource, **settings):
    defaults, prompt_len, max_tokens = FULL[resource]
    simulation = Simulation(**defaults | settings)
    for _ in range(2048 + 256):
        simulation.add(prompt_len, max_tokens, adapter="busy*16")
    simulation.run(30)
    return simulation


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("num_flows", [1, 12])
@pytest.mark.parametrize("resource", FULL)
def test_quiet_flows_have_their_first_token_within_ten_steps(resource, num_flows, overlap):
    simulation = beside_a_busy_flow(resource, overlap=overlap)
    for _ in range(2):
        quiet = [simulation.add(20, 5, adapter=f"quiet{index}") for index in range(num_flows)]
        assert simulation.steps_to_first_token(*quiet) <= 10
        served = simulation.served["busy*16"]
        simulation.run(80)
        assert simulation.served["busy*16"] > served


def test_a_flow_whose_adapter_never_loads_does_not_stand_in_a_quiet_flows_way():
    simulation = beside_a_busy_flow("sequence slots")
    simulation.add(1, adapter="stuck")
    simulation.run(2)
    simulation.run_store = lambda: None
    simulation.run(20)
    assert simulation.steps_to_first_token(simulation.add(20)) <= 10


def test_a_prompt_that_waits_for_most_of_the_cache_does_not_stand_in_a_quiet_flows_way():
    simulation = beside_a_busy_flow("KV cache")
    simulation.add(6000, flow="huge")
    simulation.run(400)
    assert simulation.steps_to_first_token(simulation.add(20)) <= 10


def test_paused_sequences_cannot_keep_all_sequence_slots():
    simulation = Simulation(max_num_seqs=4)
    simulation.is_late = lambda sequence: sequence.flow == "costly grammar"
    for _ in range(8):
        simulation.add(20, 100, "costly grammar")
    simulation.run(5)
    assert simulation.steps_to_first_token(simulation.add(20)) <= 10


@pytest.mark.parametrize("settings", [{"pools": {0: 40}}, {"max_num_seqs": 4}], ids=["blocks", "slots"])
def test_a_stream_of_new_flows_does_not_starve_a_long_prompt(settings):
    simulation = Simulation(max_num_batched_tokens=512, **settings)
    names = map(str, itertools.count())
    long = None
    while long not in simulation.first_token_step:
        assert simulation.num_steps < 300
        while len(simulation.unfinished) < 8:
            simulation.add(20, 3 + simulation.num_steps % 11, next(names))
        simulation.step()
        long = long or simulation.add(600, flow="long")


@pytest.mark.parametrize(
    ("settings", "light", "heavy"),
    [
        ({}, (100, 1), (100, 1)),
        ({}, (20, 1), (1500, 1)),
        ({}, (1500, 1), (20, 1)),
        ({"max_num_seqs": 16}, (10, 30), (50, 10)),
        ({"pools": {0: 60}}, (30, 30), (60, 10)),
    ],
)
def test_weights_divide_the_tokens(settings, light, heavy):
    simulation = Simulation(max_num_batched_tokens=256, **settings)
    for _ in range(3000):
        simulation.add(*light, "light")
        simulation.add(*heavy, "heavy", weight=3.0)
    simulation.run(250)
    assert simulation.served["heavy"] / simulation.served["light"] == pytest.approx(3, rel=0.1)


def test_idle_time_earns_no_credit():
    simulation = Simulation(max_num_batched_tokens=256)
    for flow in "early", "late":
        simulation.served.clear()
        for _ in range(1000):
            simulation.add(64, flow=flow)
        simulation.run(50)
    assert simulation.served["late"] == pytest.approx(simulation.served["early"], rel=0.05)


def test_priority_orders_requests_within_a_flow_and_not_between_flows():
    simulation = Simulation(max_num_seqs=1)
    own = [simulation.add(10, flow="one", priority=priority) for priority in (0, -5, 3, -5, -9)]
    other = simulation.add(10, flow="other", priority=100)
    simulation.drain()
    assert list(simulation.first_token_step) == [own[4], other, own[1], own[3], own[0], own[2]]


def test_the_lowest_priority_is_preempted_first():
    simulation = Simulation({0: 6})
    low = simulation.add(30, 40, priority=1)
    simulation.step()
    others = [simulation.add(20, 40) for _ in range(2)]
    while not simulation.scheduler.num_preemptions:
        simulation.step()
    assert low.status is SequenceStatus.PREEMPTED
    assert all(sequence.status is SequenceStatus.RUNNING for sequence in others)


@pytest.mark.parametrize("flow", ["long", "other"])
def test_long_prompts_leave_room_for_a_short_one(flow):
    simulation = Simulation(max_num_batched_tokens=256, overlap=False)
    for _ in range(3):
        simulation.add(10_000, flow="long")
    simulation.run(3)
    assert simulation.steps_to_first_token(simulation.add(30, flow=flow)) == 1


def test_short_prompts_leave_a_long_one_half_of_their_flows_share():
    simulation = Simulation(max_num_batched_tokens=256, overlap=False)
    long = simulation.add(1280, flow="mixed")
    for _ in range(1000):
        simulation.add(16, flow="mixed")
        simulation.add(16, flow="other")
    assert simulation.steps_to_first_token(long) <= 21


def test_a_lone_flow_gets_every_token_of_a_step_and_every_sequence_slot():
    simulation = Simulation(max_num_seqs=32, max_num_batched_tokens=256)
    for length in [1000, *[50] * 40]:
        simulation.add(length, 100)
    assert [sum(chunk.size for chunk in simulation.step()) for _ in range(8)] == [256] * 8
    simulation.run(10)
    assert len(simulation.step()) == 32
    simulation.drain()
    assert simulation.scheduler.num_preemptions == 0


def test_one_flows_prompts_take_a_quarter_of_a_step_while_another_flow_decodes():
    simulation = Simulation(max_num_batched_tokens=256)
    stream = simulation.add(5, 20, "stream")
    simulation.run(2)
    for length in [3000, *[50] * 200]:
        simulation.add(length, flow="batch")
    assert [sum(chunk.size for chunk in simulation.step()) for _ in range(10)] == [64 + 1] * 10
    simulation.finish(stream)
    assert sum(chunk.size for chunk in simulation.step()) == 256


def test_weights_divide_the_prefills_beside_a_third_flows_stream():
    simulation = Simulation(max_num_batched_tokens=256)
    simulation.add(5, 1000, "stream")
    simulation.run(2)
    for _ in range(500):
        simulation.add(100, flow="light")
        simulation.add(100, flow="heavy", weight=3.0)
    simulation.run(100)
    assert simulation.served["heavy"] / simulation.served["light"] == pytest.approx(3, rel=0.1)


def decoding(weights_and_counts):
    simulation = Simulation(decodes_per_flow=16, overlap=False)
    for flow, (weight, count) in weights_and_counts.items():
        for _ in range(count):
            simulation.add(2, 1000, flow, weight=weight)
    simulation.run(2)
    simulation.served.clear()
    return simulation


@pytest.mark.parametrize(
    ("flows", "decodes"),
    [
        ({"lone": (1, 128)}, {"lone": 128}),
        ({"busy": (1, 128), "quiet": (1, 2)}, {"busy": 16, "quiet": 2}),
        ({"busy": (1, 128), "half": (1, 64)}, {"busy": 128, "half": 64}),
        ({"light": (1, 60), "heavy": (4, 60), "quiet": (1, 1)}, {"light": 4, "heavy": 16, "quiet": 1}),
    ],
)
def test_where_decodes_lengthen_a_step_a_busy_flow_runs_few_beside_a_quiet_one(flows, decodes):
    simulation = decoding(flows)
    simulation.step()
    assert simulation.served == decodes


def test_tiny_prompts_are_held_back_as_decodes_are():
    simulation = decoding({"quiet": (1, 1)})
    for _ in range(128):
        simulation.add(1, flow="busy")
    assert len(simulation.step()) == 1 + 16


def test_the_sequences_of_a_flow_that_is_held_back_take_turns():
    simulation = decoding({"busy": (1, 64), "quiet": (1, 1)})
    for _ in range(3):
        ran = {chunk.sequence for _ in range(4) for chunk in simulation.step()}
        assert ran == set(simulation.unfinished.values())


def test_busy_flows_that_take_turns_in_adapter_memory_keep_large_batches():
    simulation = Simulation(max_num_seqs=32, max_num_batched_tokens=256, device_units=1)
    for _ in range(200):
        for name in "abc":
            simulation.add(20, 20, adapter=name)
    simulation.drain()
    assert simulation.scheduler.num_preemptions <= 32
    assert 600 * 20 / simulation.num_steps > 12


@pytest.mark.parametrize("seed", range(3))
def test_fairness_preempts_nothing_in_the_chat_workload(seed):
    simulation = Simulation()
    adapters = [adapter_ref(f"adapter{index}") for index in range(chat.NUM_ADAPTERS)]
    driver = Driver(SimpleNamespace(info=SimpleNamespace(vocab_size=128_256)))
    for request in chat.requests(driver, adapters, GREEDY, seed):
        simulation.add(request.prompt, request.sampling.max_tokens, adapter=request.adapter.revision)
    simulation.drain()
    assert simulation.scheduler.num_preemptions == 0
