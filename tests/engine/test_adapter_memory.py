"""Adapters come and go under traffic, in budgets that hold few of them."""

import shutil
import threading
from concurrent.futures import wait
from pathlib import Path

import pytest

from lorakeet.adapters import store
from lorakeet.engine.messages import Abort, Drop, KeepWarm, Load, Loaded, Residency, Started
from tests.support import tiny
from tests.support.engine import answers, drain, generate, mixed, prompt, ref, request, running, scored


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny_model):
    return [tiny.save_adapter(tmp_path_factory.mktemp("same"), tiny_model, seed=seed) for seed in range(5)]


@pytest.fixture(scope="module")
def size(tiny_model, folders):
    with running(tiny_model) as engine:
        return next(event.info.size_bytes for event in load(engine, folders[0]) if isinstance(event, Loaded))


def load(engine, *folders):
    events = []
    for folder in folders:
        engine.send(Load(0, ref(folder)))
        events += drain(engine)
    return events


def held(events, tier="device"):
    sizes = {e.revision: e.size_bytes for e in events if isinstance(e, Residency) and e.tier == tier}
    return {revision for revision, size in sizes.items() if size}


def test_more_adapters_than_fit_and_a_base_request_all_get_their_own_answers(tiny_model, folders, size):
    with running(tiny_model, adapter_device_bytes=2 * size, adapter_host_bytes=size) as engine:
        tiny.assert_matches(generate(engine, mixed([*folders, None, *folders])), tiny_model)


def test_reused_memory_keeps_nothing_of_the_last_adapter(tiny_model, tiny_adapters, folders, size):
    with running(tiny_model, adapter_device_bytes=size, adapter_host_bytes=size) as engine:
        for folder in folders[0], tiny_adapters["partial"], folders[0]:
            tiny.assert_matches(generate(engine, mixed([folder])), tiny_model)


def test_a_cold_adapter_waits_only_for_requests_that_came_before_it(tiny_model, folders, size):
    with running(tiny_model, adapter_device_bytes=size) as engine:
        events = load(engine, *folders[:2])
        engine.send(first := request([5], folders[0], max_tokens=20))
        engine.send(cold := request([5], folders[1]))
        for _ in range(30):
            engine.send(request([5], folders[0], max_tokens=20))
            events += engine.step()
        events += drain(engine)
    assert [event.id for event in events if isinstance(event, Started)][:2] == [first.id, cold.id]


def test_a_load_that_hangs_stops_only_its_own_requests(tiny_model, folders, monkeypatch):
    go, read = threading.Event(), store.read_adapter
    with running(tiny_model) as engine:
        load(engine, folders[0])
        monkeypatch.setattr(store, "read_adapter", lambda *arguments: go.wait() and read(*arguments))
        requests = mixed([folders[1], folders[0], None])
        for one in requests:
            engine.send(one)
        events = [event for _ in range(10) for event in engine.step()]
        finished = [answer.finish for answer in answers(requests, events)]
        go.set()
        events += drain(engine)
    assert finished == [None, "length", "length"]
    tiny.assert_matches(answers(requests, events), tiny_model)


def test_an_adapter_that_is_moved_to_make_room_goes_on_answering_rightly(tiny_model, folders, size, tmp_path):
    larger = tiny.save_adapter(tmp_path, tiny_model, rank=15)
    with running(tiny_model, adapter_device_bytes=3 * size) as engine:
        events = load(engine, *folders[:3])
        engine.step_loop.overlap = True
        engine.send(long := scored(prompt(9), folders[1], max_tokens=400))
        events += engine.step()
        engine.send(late := scored(prompt(9), larger))
        events += drain(engine)
    assert held(events) == {str(folders[1]), str(larger)}
    tiny.assert_matches(answers([long, late], events), tiny_model)


def test_a_loads_stages_start_after_the_sampling_of_the_step_in_flight(tiny_model, folders, monkeypatch):
    launched = []

    def record(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: launched.append(name) or method(*arguments))

    with running(tiny_model) as engine:
        engine.step_loop.overlap = True
        for name in "forward", "inspect", "pack", "upload":
            record(engine.executor, name)
        record(engine.executor.runner.backend, "sample")
        engine.send(request([5], max_tokens=50))
        engine.step()
        engine.send(Load(0, ref(folders[0])))
        for stage in "inspect", "pack", "upload":
            wait(engine._adapters.futures)
            engine.step()
            assert launched[-3:] == ["sample", stage, "forward"]


def test_a_loader_thread_waits_longer_for_the_gil_than_the_step_loop(tiny_model, folders, monkeypatch):
    def timer_slack():
        return int(Path(f"/proc/{threading.get_native_id()}/timerslack_ns").read_text())

    in_loader, read = [], store.read_adapter
    monkeypatch.setattr(store, "read_adapter", lambda *args: in_loader.append(timer_slack()) or read(*args))
    with running(tiny_model) as engine:
        load(engine, folders[0])
    assert timer_slack() < 50_000 < in_loader[0]


def test_dropping_waits_for_running_requests_but_not_for_cancelled_ones(tiny_model, folders):
    with running(tiny_model) as engine:
        events = load(engine, *folders[:2])
        kept, cancelled = (scored(prompt(9), folder, max_tokens=9) for folder in folders[:2])
        for command in kept, cancelled, *(Drop(str(folder)) for folder in folders[:2]):
            engine.send(command)
        events += engine.step()
        engine.send(Abort(cancelled.id))
        events += engine.step()
        assert held(events) == {str(folders[0])}
        events += drain(engine)
    assert held(events) == held(events, "host") == set()
    tiny.assert_matches(answers([kept], events), tiny_model)


def test_the_least_recently_used_goes_first_and_a_warm_one_last(tiny_model, folders, size):
    with running(tiny_model, adapter_device_bytes=3 * size) as engine:
        engine.send(KeepWarm([str(folders[0])]))
        events = []
        for index in 0, 1, 2, 1, 3:
            engine.send(request([5], folders[index], max_tokens=1))
            events += drain(engine)
    assert held(events) == {str(folders[index]) for index in (0, 1, 3)}


@pytest.mark.parametrize("tier", ["host", "device"])
def test_an_adapter_larger_than_a_budget_names_the_flag(tiny_model, tiny_adapters, folders, size, tier):
    with running(tiny_model, **{f"adapter_{tier}_bytes": size}) as engine:
        large, fitting = generate(engine, mixed([tiny_adapters["large"], folders[0]]))
    assert f"--adapter-{tier}-memory" in large.failure.message
    tiny.assert_matches([fitting], tiny_model)


def test_a_missing_file_fails_its_own_requests_and_a_later_try_works(tiny_model, folders, tmp_path):
    with running(tiny_model) as engine:
        missing, good = generate(engine, mixed([tmp_path / "late", folders[0]]))
        shutil.copytree(folders[1], tmp_path / "late")
        tiny.assert_matches([good, *generate(engine, mixed([tmp_path / "late"]))], tiny_model)
    assert (missing.failure.cause, missing.tokens) == ("adapter", [])
