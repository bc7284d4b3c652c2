import asyncio
import gzip

import pytest
from prometheus_client import CollectorRegistry

from lorakeet.api.registry import preloader
from lorakeet.api.registry import registry as registry_module
from lorakeet.api.registry.catalog_file import follow_catalog
from lorakeet.api.registry.errors import NameTakenError
from lorakeet.common.catalog import Candidate, Catalog, Entry
from lorakeet.common.sources import InvalidSourceError
from lorakeet.storage.errors import RevisionLostError
from tests.support.eventually import eventually
from tests.support.files import adapter_bytes, read

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def short_interval(monkeypatch):
    monkeypatch.setattr(preloader, "_INTERVAL_SECONDS", 0.01)


def catalog(number, warm_on=(), **versions):
    entries = [Entry(name=name, stable=version, warm_on=warm_on) for name, version in versions.items()]
    return Catalog(number=number, adapters=entries)


def metric(registry, name, **labels):
    metrics = CollectorRegistry()
    metrics.register(registry.metrics)
    return metrics.get_sample_value(f"lorakeet_{name}", labels)


async def test_a_cold_adapter_is_fetched_once_and_only_its_own_requests_wait(registry, engine, pinned):
    registry.apply(catalog(1, cold=await pinned("cold", 1), hot=await pinned("hot", 2)))
    (await registry.acquire("hot")).release()
    engine.may_load.clear()
    waiting = [asyncio.create_task(registry.acquire("cold")) for _ in range(50)]
    await eventually(lambda: len(engine.loads) == 2)
    (await registry.acquire("hot")).release()
    assert registry.waiting == 50
    waiting.pop(0).cancel()
    engine.may_load.set()
    await asyncio.gather(*waiting)
    assert (len(engine.loads), registry.waiting) == (2, 0)
    assert metric(registry, "adapter_load_seconds_count", stage="fetch") == 2
    assert metric(registry, "adapter_loads_total", result="success") == 2


async def test_lookups_and_bytes_are_counted_by_tier(registry, engine, pinned):
    registry.apply(catalog(1, a=(version := await pinned("a"))))
    for evicted in (False, False, True):
        if evicted:
            engine.evict(version.pin.revision)
        (await registry.acquire("a")).release()
    tiers = ("source", "disk", "host", "device")
    assert [metric(registry, "adapter_lookups_total", tier=tier) for tier in tiers] == [1, 1, 1, 0]
    assert [metric(registry, "adapter_bytes", tier=tier) for tier in tiers[1:]] == [1002, 1000, 0]


async def test_an_adapter_removed_while_its_only_request_is_cancelled_is_freed(registry, engine, pinned):
    registry.apply(catalog(1, a=await pinned("a")))
    engine.may_load.clear()
    request = asyncio.create_task(registry.acquire("a"))
    await eventually(lambda: engine.loads)
    request.cancel()
    registry.apply(catalog(2))
    engine.may_load.set()
    await eventually(
        lambda: metric(registry, "adapter_loads_total", result="success") and not registry.disk.sizes
    )
    assert not engine.memory


async def test_an_older_catalog_is_ignored_and_the_same_one_changes_nothing(registry, engine, pinned):
    latest = catalog(5, a=await pinned("a"))
    registry.apply(latest)
    (await registry.acquire("a")).release()
    registry.apply(catalog(4))
    registry.apply(latest)
    assert (registry.catalog_number, "a" in registry, len(engine.memory), len(engine.loads)) == (
        5,
        True,
        1,
        1,
    )


async def test_a_renamed_adapter_stays_in_memory(registry, engine, pinned):
    registry.apply(catalog(1, old=(version := await pinned("a"))))
    (await registry.acquire("old")).release()
    registry.apply(catalog(2, new=version))
    assert (list(registry.sources()), list(engine.memory)) == (["new"], [version.pin.revision])


async def test_the_replacement_of_an_adapter_in_use_is_loaded_unasked(registry, engine, pinned):
    registry.apply(catalog(1, used=await pinned("a", 1), unused=await pinned("b", 2)))
    (await registry.acquire("used")).release()
    registry.apply(catalog(2, used=(new := await pinned("c", 3)), unused=await pinned("d", 4)))
    await eventually(lambda: list(engine.memory) == [new.pin.revision])


async def test_a_catalog_and_runtime_loads_leave_each_other_alone(registry, pinned, publish):
    await registry.load("by-hand", publish("b", 1))
    registry.apply(catalog(1, a=await pinned("a")))
    with pytest.raises(NameTakenError, match="LoRAAdapter"):
        registry.unload("a")
    registry.apply(catalog(2))
    assert list(registry.sources()) == ["by-hand"]


@pytest.mark.parametrize("percent", [0, 1, 10, 33, 100])
async def test_a_canary_gets_its_exact_share(registry, pinned, percent):
    entry = Entry(
        name="a", stable=await pinned("v1", 1), canary=await pinned("v2", 2), canary_percent=percent
    )
    registry.apply(Catalog(number=1, adapters=[entry]))
    leases = [await registry.acquire("a") for _ in range(200)]
    assert sum(lease.track == "canary" for lease in leases) == 2 * percent
    assert all(lease.adapter.revision == getattr(entry, lease.track).pin.revision for lease in leases)


async def test_a_caller_who_alternates_two_kinds_of_request_sends_both_to_both_tracks(registry, pinned):
    entry = Entry(name="a", stable=await pinned("v1", 1), canary=await pinned("v2", 2), canary_percent=50)
    registry.apply(Catalog(number=1, adapters=[entry]))
    tracks = [(await registry.acquire("a")).track for _ in range(200)]
    assert set(tracks[::2]) == set(tracks[1::2]) == {"stable", "canary"}


async def test_warm_adapters_are_loaded_here_and_again_after_an_eviction(registry, engine, pinned):
    here, there = await pinned("a", 1), await pinned("b", 2)
    entries = [*catalog(1, ["this-pod"], a=here).adapters, *catalog(1, ["another"], b=there).adapters]
    registry.apply(Catalog(number=1, adapters=entries))
    for _ in range(2):
        await eventually(lambda: list(engine.memory) == engine.warm == [here.pin.revision])
        engine.evict(here.pin.revision)


async def test_more_warm_adapters_than_fit_do_not_evict_each_other_for_ever(registry, engine, pinned):
    registry.apply(catalog(1, ["this-pod"], **{str(n): await pinned(str(n), n, 4000) for n in range(3)}))
    await eventually(lambda: metric(registry, "adapter_loads_total", result="success") == 3)
    await asyncio.sleep(20 * preloader._INTERVAL_SECONDS)
    assert len(engine.loads) == 3


async def test_lost_bytes_are_reported_and_the_report_recovers_with_the_source(registry, pinned, publish):
    registry.apply(catalog(1, a=(version := await pinned("a", 1)), b=await pinned("b", 2)))
    await eventually(lambda: registry.has_catalog)
    publish("a", 9)
    for _ in range(20):
        with pytest.raises(RevisionLostError):
            await registry.acquire("a")
    assert metric(registry, "adapter_loads_total", result="error") < 20
    assert {revision: f.reason for revision, f in registry.failures()[""].items()} == {
        version.pin.revision: "RevisionLost"
    }
    assert await registry.acquire("b")
    publish("a", 1)
    await eventually(lambda: not registry.failures())
    assert read((await registry.acquire("a")).adapter.folder) == adapter_bytes(1)


async def test_one_sources_failure_is_not_that_of_another_with_the_same_bytes(registry, pinned, publish):
    registry.apply(catalog(1, lost=await pinned("a"), kept=await pinned("b")))
    await eventually(lambda: registry.has_catalog)
    publish("a", 9)
    with pytest.raises(RevisionLostError):
        await registry.acquire("lost")
    assert await registry.acquire("kept")


async def test_an_admitted_adapter_waits_in_memory_for_its_catalog(registry, engine, publish):
    admitted = await registry.admit(Candidate(source=publish("a")))
    assert (admitted.rank, admitted.size_bytes) == (8, 1000)
    registry.apply(catalog(1))
    registry.apply(catalog(2, a={"source": "pvc://claim/a", "pin": admitted.pin}))
    (await registry.acquire("a")).release()
    assert len(engine.loads) == 1
    registry.apply(catalog(3))
    assert not engine.memory


async def test_an_admitted_adapter_that_no_catalog_names_is_freed(registry, engine, publish, monkeypatch):
    monkeypatch.setattr(registry_module, "ADMITTED_SECONDS", 0.01)
    await registry.admit(Candidate(source=publish("a")))
    await eventually(lambda: not engine.memory and not registry.disk.sizes)


async def test_a_resource_cannot_name_a_folder_of_the_pod(registry, tmp_path, publish):
    publish("a")
    with pytest.raises(InvalidSourceError):
        await registry.admit(Candidate(source=str(tmp_path / "claims/claim/a")))


async def test_the_mounted_file_is_followed_and_a_bad_one_is_passed_over(registry, pinned, tmp_path, caplog):
    path, version = tmp_path / "catalog", await pinned("a")

    def mount(data):
        (tmp_path / "next").write_bytes(data)
        (tmp_path / "next").rename(path)

    following = asyncio.create_task(follow_catalog(registry, path, every_seconds=0.01))
    await asyncio.sleep(0)
    assert not registry.has_catalog
    mount(catalog(1, a=version).encode())
    await eventually(lambda: registry.has_catalog and "a" in registry)
    mount(gzip.compress(b'{"number": 2, "secrets": {"s": "the-password"}}'))
    await eventually(lambda: "cannot be read" in caplog.text)
    assert "a" in registry
    assert "the-password" not in caplog.text
    mount(catalog(3, b=version).encode())
    await eventually(lambda: list(registry.sources()) == ["b"])
    following.cancel()
