import asyncio
import os
import shutil
from contextlib import closing

import pytest

from lorakeet.common.errors import AdapterError
from lorakeet.storage.disk import DiskCache
from lorakeet.storage.errors import DiskFullError
from lorakeet.storage.store import AdapterStore
from tests.support.eventually import eventually
from tests.support.files import WEIGHTS, adapter_bytes, left_in, read, write

pytestmark = pytest.mark.anyio


@pytest.fixture
def fetch(store, tmp_path):
    """The budget has room for three adapters of the usual size."""
    store.disk.budget_bytes = 3500

    async def fetch(seed, size=1000):
        return (await store.fetch(write(tmp_path / str(seed), adapter_bytes(seed, size)), {})).revision

    return fetch


async def test_the_least_recently_used_goes_first(store, fetch):
    first, _, third = [await fetch(seed) for seed in range(3)]
    store.disk.hold(first)
    store.disk.release(first)
    fourth = await fetch(3)
    assert list(store.disk.sizes) == [third, first, fourth]
    assert len(left_in(store)) == 3


async def test_held_and_warm_adapters_outlast_newer_ones(store, fetch):
    held, warm = await fetch(0), await fetch(1)
    store.disk.hold(held)
    store.disk.evict_last = {warm}
    latest = [await fetch(seed) for seed in range(2, 6)][-1]
    assert set(store.disk.sizes) == {held, warm, latest}
    large = await fetch(6, size=2000)
    assert set(store.disk.sizes) == {held, large}


async def test_an_adapter_larger_than_the_budget_is_refused_and_evicts_nothing(store, fetch):
    kept = await fetch(0)
    with pytest.raises(AdapterError, match="Raise --adapter-disk"):
        await fetch(1, size=4000)
    assert store.disk.has(kept)


async def test_fetches_at_once_stay_within_the_budget(store, fetch, storage_paths):
    fetching, most = asyncio.gather(*map(fetch, range(40))), 0
    while not fetching.done():
        most = max(most, sum(len(names) for _, _, names in os.walk(storage_paths.adapters)) - 1)
        await asyncio.sleep(0)
    assert len(set(await fetching)) == 40
    assert most <= 3 * 2


async def test_a_fetch_waits_for_room_that_requests_hold(store, fetch):
    store.disk.hold(held := await fetch(0, size=3000))
    waiting = asyncio.create_task(fetch(1))
    await eventually(store.disk._reserve_lock.locked)
    store.disk.release(held)
    assert [await waiting] == list(store.disk.sizes)


async def test_the_wait_for_room_has_an_end(tmp_path):
    with closing(DiskCache(tmp_path, 1000, wait_seconds=0.05)) as disk:
        async with disk.staging(800, "first"):
            with pytest.raises(DiskFullError, match="no room for second"):
                await disk.staging(800, "second").__aenter__()


async def test_a_restarted_server_needs_no_source(store, storage_paths, tmp_path):
    source = write(tmp_path / "a", adapter_bytes())
    pin = await store.fetch(source, {})
    store.close()
    shutil.rmtree(source)
    with closing(AdapterStore(storage_paths)) as again:
        await again.restore(source, {}, pin, [])
        assert again.disk.has(pin.revision)


async def test_a_copy_damaged_while_the_server_was_down_is_fetched_again(store, storage_paths, tmp_path):
    source = write(tmp_path / "a", adapter_bytes())
    pin = await store.fetch(source, {})
    store.close()
    (store.disk.folder(pin.revision) / WEIGHTS).write_bytes(bytes(1000))
    with closing(AdapterStore(storage_paths)) as again:
        assert not again.disk.has(pin.revision)
        await again.restore(source, {}, pin, [])
        assert read(again.disk.folder(pin.revision)) == adapter_bytes()


async def test_servers_that_share_a_cache_copy_from_each_other_and_never_remove_each_others(
    store, storage_paths, tmp_path
):
    source = write(tmp_path / "a", adapter_bytes())
    pin = await store.fetch(source, {})
    shutil.rmtree(source)
    with closing(AdapterStore(storage_paths)) as other:
        await other.restore(source, {}, pin, [])
        await other.disk.remove(pin.revision)
    assert read(store.disk.folder(pin.revision)) == adapter_bytes()
