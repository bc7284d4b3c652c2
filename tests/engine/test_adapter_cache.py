"""The adapter cache's policy, on a store whose tasks end when the test says so."""

import pytest

from lorakeet.engine.messages import Failed, Loaded
from tests.support.simulation import FakeStore, adapter_cache, adapter_ref


class Harness:
    def __init__(self, host_units=10, device_units=4):
        self.store, self.events = FakeStore(), []
        self.cache = adapter_cache(self.store, self.events, host_units, device_units)

    def settle(self, fail_stage=None):
        """Returns the requests that failed."""
        failed = self.cache.poll()[1]
        while self.store.tasks:
            self.store.complete(task := self.store.tasks[0], fail=task.stage == fail_stage)
            failed += self.cache.poll()[1]
        return failed

    def pinned(self, request_id, name):
        adapter = self.cache.add_request(request_id, adapter_ref(name))
        self.settle()
        assert self.cache.pin(request_id)
        self.settle()
        assert adapter.on_device
        return adapter

    def used_once(self, *names):
        adapters = []
        for name in names:
            adapters.append(self.pinned(0, name))
            self.cache.remove_request(0)
        return adapters


def test_requests_for_one_adapter_share_one_load():
    harness = Harness()
    for request_id in range(3):
        harness.cache.add_request(request_id, adapter_ref("dora"))
    harness.settle()
    stages = ["inspect", "squared_norms", "pack", "upload"]
    assert harness.store.started == {(stage, "dora"): 1 for stage in stages}


def test_a_pin_is_refused_until_the_last_pin_of_another_adapter_has_gone():
    harness = Harness()
    for request_id in 1, 2:
        harness.pinned(request_id, "a*3")
    harness.cache.add_request(3, adapter_ref("b*2"))
    harness.settle()
    for request_id in 1, 2:
        assert not harness.cache.pin(3)
        harness.cache.unpin(request_id)
    assert harness.cache.pin(3)


def test_a_queued_request_and_a_load_evict_nothing_from_the_device():
    harness = Harness()
    (resident,) = harness.used_once("a*4")
    harness.cache.add_request(1, adapter_ref("b"))
    harness.cache.load(2, adapter_ref("c"))
    harness.settle()
    assert resident.on_device
    assert [event.id for event in harness.events if isinstance(event, Loaded)] == [2]


def test_eviction_takes_idle_adapters_first_then_requested_ones_and_warm_ones_last():
    harness = Harness()
    harness.cache.keep_warm = frozenset(["warm"])
    adapters = harness.used_once("warm", "queued", "old", "new")
    harness.cache.add_request(9, adapter_ref("queued"))
    left = []
    for request_id, name in enumerate("wxy", 1):
        harness.pinned(request_id, name)
        left.append([adapter.revision for adapter in adapters if adapter.on_device])
    assert left == [["warm", "queued", "new"], ["warm", "queued"], ["warm"]]


def test_an_adapter_returns_to_the_device_without_being_read_again():
    harness = Harness()
    harness.used_once("a*4", "b*4", "a*4")
    assert (harness.store.started["pack", "a*4"], harness.store.started["upload", "a*4"]) == (1, 2)


def test_pinned_adapters_are_moved_to_open_a_hole():
    harness = Harness()
    adapters = [harness.pinned(request_id, name) for request_id, name in enumerate("abcd")]
    for request_id in 0, 2:
        harness.cache.remove_request(request_id)
    for adapter in adapters[1], adapters[3], harness.pinned(4, "e*2"):
        assert harness.store.device[adapter.device.start] == adapter.revision


@pytest.mark.parametrize("stage", ["inspect", "squared_norms", "pack", "upload"])
def test_a_failed_stage_fails_every_waiter_once_and_frees_the_memory_for_another_try(stage):
    harness = Harness(host_units=4)
    harness.cache.add_request(1, adapter_ref("dora*4"))
    harness.cache.load(2, adapter_ref("dora*4"))
    assert harness.settle(fail_stage=stage) == [1]
    assert [event.id for event in harness.events if isinstance(event, Failed)] == [1, 2]
    assert not harness.cache.busy
    harness.pinned(3, "dora*4")


def in_host_memory(harness, tenant):
    return sum(bool(one.host) for one in harness.cache._adapters.values() if one.tenant == tenant)


@pytest.mark.parametrize("at_once", [False, True])
def test_a_tenant_that_cycles_through_adapters_leaves_another_its_share(at_once):
    harness = Harness(host_units=10)
    for index in range(3):
        harness.cache.load(index, adapter_ref(f"quiet{index}"), "quiet")
    harness.settle()
    for index in range(3, 40):
        harness.cache.load(index, adapter_ref(f"busy{index}"), "busy")
        if not at_once:
            harness.settle()
    harness.settle()
    assert sum(isinstance(event, Loaded) for event in harness.events) == 40
    assert (in_host_memory(harness, "quiet"), in_host_memory(harness, "busy")) == (3, 7)


def test_a_tenant_that_comes_late_gets_half_of_a_full_tier():
    harness = Harness(host_units=10)
    for index in range(40):
        tenant = "early" if index < 20 else "late"
        harness.cache.load(index, adapter_ref(f"{tenant}{index}"), tenant)
        harness.settle()
    assert (in_host_memory(harness, "early"), in_host_memory(harness, "late")) == (5, 5)


def test_a_tenants_only_adapter_stays_though_it_is_the_largest_and_the_oldest():
    harness = Harness(host_units=10, device_units=10)
    harness.cache.load(0, adapter_ref("large*7"), "quiet")
    harness.settle()
    for index in range(1, 9):
        harness.cache.add_request(index, adapter_ref(f"busy{index}"), "busy")
        harness.settle()
        assert harness.cache.pin(index)
        harness.settle()
        harness.cache.remove_request(index)
    assert harness.cache._adapters["large*7"].on_device
    assert in_host_memory(harness, "quiet") == 1
