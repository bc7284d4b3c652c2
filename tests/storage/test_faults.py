import asyncio
import os
import resource
import shutil
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
from aiohttp import web

from lorakeet.storage.errors import DiskFullError, SourceDeniedError, SourceUnavailableError
from lorakeet.storage.origins.opening import open_origin
from lorakeet.storage.store import FETCHES_PER_SERVER, AdapterStore
from lorakeet.storage.transfer import Transfer
from tests.storage.hub import SOURCE
from tests.support.eventually import eventually
from tests.support.files import WEIGHTS, adapter_bytes, left_in, read, write

pytestmark = pytest.mark.anyio

FILES = adapter_bytes(size=4 << 20)


async def half_of(request, data, announced=True):
    response = web.StreamResponse(headers={"Content-Length": str(len(data))} if announced else {})
    await response.prepare(request)
    await response.write(data[: len(data) // 2])
    return response


async def cut_off(request, data):
    response = await half_of(request, data)
    request.transport.close()
    return response


async def ends_early(request, data):
    return await half_of(request, data, announced=False)


async def stalls(request, data):
    await half_of(request, data)
    await asyncio.Event().wait()


async def never_ends(request, data):
    response = await half_of(request, data, announced=False)
    while True:
        await response.write(data)


async def overloaded(request, data):
    return web.Response(status=503)


@pytest.mark.parametrize("fault", [cut_off, ends_early, overloaded])
async def test_a_passing_fault_is_retried(store, hub, fault):
    hub.push(FILES)
    hub.faults = [fault] * 2
    pin = await store.fetch(SOURCE, hub.credentials)
    assert read(store.disk.folder(pin.revision)) == FILES
    assert len(left_in(store)) == 1


@pytest.mark.parametrize(
    ("fault", "words"),
    [(cut_off, "cut off"), (ends_early, "cut off"), (never_ends, "is longer"), (overloaded, "503")],
)
async def test_a_lasting_fault_is_named_and_leaves_nothing(store, hub, fault, words):
    hub.push(FILES)
    hub.faults = [fault] * 3
    with pytest.raises(SourceUnavailableError, match=words):
        await store.fetch(SOURCE, hub.credentials)
    assert (left_in(store), hub.faults) == ([], [])


async def test_a_slow_source_is_given_up(hub, storage_paths):
    hub.push(FILES)
    hub.faults = [stalls]
    origin = open_origin(SOURCE, storage_paths, hub.credentials)
    file = (await origin.list()).files[WEIGHTS]
    with pytest.raises(SourceUnavailableError, match="too slow"):
        await Transfer(stall_seconds=0.2).copy(origin, file, None)


async def test_a_denial_is_not_retried(store, hub):
    async def denies(request, data):
        return web.Response(status=403)

    hub.push(FILES)
    hub.faults = [denies]
    with pytest.raises(SourceDeniedError):
        await store.fetch(SOURCE, hub.credentials)


async def test_a_hung_server_delays_no_other_and_cancelling_leaves_nothing(store, hub, tmp_path):
    hub.push(FILES)
    hub.faults = [stalls] * 20
    hung = [asyncio.create_task(store.fetch(SOURCE, hub.credentials)) for _ in range(20)]
    await eventually(lambda: hub.downloads.count(WEIGHTS) == FETCHES_PER_SERVER)
    assert await store.fetch(write(tmp_path / "a", adapter_bytes()), {})
    for task in hung:
        task.cancel()
    await asyncio.wait(hung)
    assert len(left_in(store)) == 1


async def test_a_file_written_while_it_is_read_is_not_taken(storage_paths, tmp_path):
    origin = open_origin(write(tmp_path / "a", FILES), storage_paths, {})
    file = (await origin.list()).files[WEIGHTS]
    with pytest.raises(SourceUnavailableError, match="changed while it was read"):
        await Transfer().copy(origin, file, None, lambda _: os.utime(tmp_path / "a" / WEIGHTS, (0, 0)))


async def test_a_write_that_fails_is_reported_and_leaves_nothing(store, tmp_path):
    source, limits = write(tmp_path / "a", adapter_bytes()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(DiskFullError, match="the cache cannot be written"):
            await store.fetch(source, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert left_in(store) == []
    assert await store.fetch(source, {})


async def test_a_full_disk_is_cleared_of_idle_adapters_before_it_is_an_error(store, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1500 - store.disk.used_bytes))
    await store.fetch(write(tmp_path / "a", adapter_bytes(1)), {})
    second = await store.fetch(write(tmp_path / "b", adapter_bytes(2)), {})
    store.disk.hold(second.revision)
    with pytest.raises(DiskFullError, match="the disk is full"):
        await store.fetch(write(tmp_path / "c", adapter_bytes(3)), {})
    assert list(store.disk.sizes) == [second.revision]


async def test_a_kill_in_the_middle_of_a_write_leaves_nothing_to_serve(hub, storage_paths):
    hub.push(FILES)
    hub.faults = [stalls]
    code = f"""
import asyncio, pathlib
from lorakeet.storage.store import AdapterStore, StoragePaths
store = AdapterStore(StoragePaths(pathlib.Path({str(storage_paths.cache_dir)!r})))
asyncio.run(store.fetch({SOURCE!r}, {hub.credentials!r}))
"""
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        try:
            await eventually(
                lambda: any(file.stat().st_size for file in storage_paths.adapters.glob(f"*/*/{WEIGHTS}"))
            )
        finally:
            process.kill()
    with closing(AdapterStore(storage_paths)) as store:
        assert (store.disk.sizes, list(storage_paths.adapters.glob("*/*/"))) == ({}, [])
