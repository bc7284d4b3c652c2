import asyncio
import os
import shutil
from pathlib import Path

import pytest

from lorakeet.api.registry.errors import NameTakenError, UnknownAdapterError
from lorakeet.api.registry.lora_modules import load_lora_modules
from lorakeet.api.registry.registry import Registry
from lorakeet.common.errors import AdapterError
from tests.support.eventually import eventually
from tests.support.files import WEIGHTS, adapter_bytes, left_in, read

pytestmark = pytest.mark.anyio


async def test_a_request_ends_on_the_weights_that_it_began_with(registry, engine, publish):
    await registry.load("a", publish("a", 1))
    old = await registry.acquire("a")
    await registry.load("a", publish("a", 2), replace=True)
    with await registry.acquire("a") as new:
        assert [read(lease.adapter.folder) for lease in (old, new)] == [adapter_bytes(1), adapter_bytes(2)]
        assert len(engine.memory) == 2
        old.release()
        old.release()
    assert list(engine.memory) == list(registry.disk.sizes) == [new.adapter.revision]


async def test_the_name_moves_only_once_the_new_revision_is_loaded(registry, engine, publish):
    await registry.load("a", publish("one", 1))
    engine.may_load.clear()
    replacing = asyncio.create_task(registry.load("a", publish("two", 2), replace=True))
    await eventually(lambda: len(engine.loads) == 2)
    with await registry.acquire("a") as lease:
        assert read(lease.adapter.folder) == adapter_bytes(1)
    engine.may_load.set()
    await replacing
    assert registry.sources() == {"a": "pvc://claim/two"}


async def test_a_bad_replacement_leaves_the_old_one_and_nothing_else(registry, store, publish):
    await registry.load("a", publish("good"))
    with pytest.raises(AdapterError, match="adapter 'a': it has no tensor"):
        await registry.load("a", publish("bad", size=0), replace=True)
    assert registry.sources() == {"a": "pvc://claim/good"}
    await eventually(lambda: len(left_in(store)) == 1)


async def test_files_that_the_engine_does_not_read_can_refuse_an_adapter_too(engine, store, publish):
    async def inspect(adapter):
        if read(adapter.folder) == adapter_bytes(2):
            raise AdapterError("its tokenizer is broken")

    registry = Registry(engine, store, inspect=inspect)
    await registry.load("a", publish("good", 1))
    with pytest.raises(AdapterError, match="adapter 'a': its tokenizer is broken"):
        await registry.load("a", publish("bad", 2), replace=True)
    with await registry.acquire("a") as lease:
        assert list(engine.memory) == list(store.disk.sizes) == [lease.adapter.revision]
        assert registry.info(lease.adapter.revision).rank == 8
    await registry.close()


async def test_unloading_frees_everything_after_the_last_request(registry, engine, store, publish):
    await registry.load("a", publish("a"))
    with await registry.acquire("a"):
        registry.unload("a")
        assert engine.memory
        with pytest.raises(UnknownAdapterError):
            await registry.acquire("a")
    assert not engine.memory
    await eventually(lambda: not left_in(store))
    with pytest.raises(UnknownAdapterError):
        registry.unload("a")


async def test_two_names_for_the_same_bytes_share_them(registry, engine, publish):
    for name in "ab":
        await registry.load(name, publish(name))
    (revision,) = engine.memory
    assert registry.names_of(revision) == {"a", "b"}
    registry.unload("a")
    assert (list(engine.memory), registry.names_of(revision)) == ([revision], {"b"})


async def test_of_two_loads_of_one_name_at_once_one_wins(registry, engine, publish):
    loads = [registry.load("a", publish(str(seed), seed)) for seed in range(2)]
    results = await asyncio.gather(*loads, return_exceptions=True)
    assert {type(result) for result in results} == {type(None), NameTakenError}
    assert len(engine.memory) == 1


@pytest.mark.parametrize(
    ("name", "error"),
    [("base", NameTakenError), *((name, AdapterError) for name in ("", "a,b", "a\n", "\ud800", "x" * 257))],
)
async def test_some_names_cannot_be_had(registry, publish, name, error):
    with pytest.raises(error):
        await registry.load(name, publish("a"), replace=True)


async def test_an_adapter_evicted_from_every_tier_comes_back(registry, engine, store, publish):
    store.disk.budget_bytes = engine.info.adapter_host_bytes = 2500
    for seed in range(6):
        await registry.load(str(seed), publish(str(seed), seed))

    async def request(seed):
        with await registry.acquire(str(seed)) as lease:
            await asyncio.sleep(0)
            return read(lease.adapter.folder)

    seeds = [*range(6)] * 5
    assert await asyncio.gather(*map(request, seeds)) == list(map(adapter_bytes, seeds))


def overwrite(file):
    """In place, with the same size and modification time."""
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # file times advance in ticks of a few ms
        file.write_bytes(bytes(before.st_size))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "weights deleted": lambda folder: (folder / WEIGHTS).unlink(),
    "config deleted": lambda folder: (folder / "adapter_config.json").unlink(),
    "truncated": lambda folder: os.truncate(folder / WEIGHTS, 10),
    "overwritten": lambda folder: overwrite(folder / WEIGHTS),
    "file added": lambda folder: (folder / "tokenizer.json").write_text("{}"),
    "folder deleted": shutil.rmtree,
    "cache deleted": lambda folder: shutil.rmtree(folder.parents[3]),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("then", ["request", "eviction", "reload"])
async def test_a_damaged_cached_copy_is_fetched_again(registry, engine, store, publish, damage, then):
    await registry.load("a", source := publish("a"))
    (revision,) = engine.memory
    DAMAGE[damage](store.disk.folder(revision))
    if then == "eviction":
        engine.evict(revision)
    if then == "reload":
        await registry.load("a", source, replace=True)
    for lease in await asyncio.gather(registry.acquire("a"), registry.acquire("a")):
        with lease:
            assert read(lease.adapter.folder) == adapter_bytes()


async def test_a_copy_damaged_during_its_load_is_fetched_again(registry, engine, store, publish):
    await registry.load("a", publish("a"))
    engine.evict(revision := engine.loads[0])
    engine.may_load.clear()
    acquiring = asyncio.create_task(registry.acquire("a"))
    await eventually(lambda: len(engine.loads) == 2)
    os.truncate(store.disk.folder(revision) / WEIGHTS, 0)
    engine.may_load.set()
    with await acquiring as lease:
        assert read(lease.adapter.folder) == adapter_bytes()


async def test_a_copy_that_was_only_touched_needs_no_source(registry, engine, store, publish, tmp_path):
    await registry.load("a", publish("a"))
    shutil.rmtree(tmp_path / "claims")
    file = store.disk.folder(engine.loads[0]) / WEIGHTS
    Path(shutil.copy(file, tmp_path / "copy")).rename(file)
    with await registry.acquire("a") as lease:
        assert read(lease.adapter.folder) == adapter_bytes()


async def test_a_pattern_serves_each_checkpoint_under_a_name_of_its_own(registry, publish, caplog):
    for step in (500, 1000):
        publish(f"run/checkpoint-{step}", step)
    publish("run/checkpoint-1500", size=0)
    publish("run/final")
    modules = [("sql", "pvc://claim/run/checkpoint-*"), ("none", "pvc://claim/run/step-*/")]
    await load_lora_modules(registry, [*modules, ("plain", "pvc://claim/run/final")])
    assert registry.sources() == {
        "sql-checkpoint-500": "pvc://claim/run/checkpoint-500",
        "sql-checkpoint-1000": "pvc://claim/run/checkpoint-1000",
        "plain": "pvc://claim/run/final",
    }
    assert "'sql-checkpoint-1500' is not served" in caplog.text
    assert "it has no folder like step-*, only checkpoint-500/" in caplog.text
