import asyncio
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from lorakeet.api.registry.registry import Registry
from lorakeet.common.catalog import Version
from lorakeet.common.errors import AdapterError
from lorakeet.engine.messages import AdapterInfo, Drop, KeepWarm, Residency
from lorakeet.storage.paths import StoragePaths
from lorakeet.storage.store import AdapterStore
from tests.support.buckets import s3  # noqa: F401
from tests.support.files import WEIGHTS, adapter_bytes, write


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


class ScriptedEngine:
    """An engine whose loads can be stopped at will. It refuses weights that are empty."""

    def __init__(self):
        self.info = SimpleNamespace(adapter_host_bytes=10_000)
        self.memory, self.loads, self.warm = {}, [], []
        self.may_load = asyncio.Event()
        self.may_load.set()
        self._subscribers = defaultdict(list)

    def subscribe(self, kind, callback):
        self._subscribers[kind].append(callback)

    def send(self, command):
        match command:
            case Drop(revision):
                self.evict(revision)
            case KeepWarm(revisions):
                self.warm = revisions

    async def load(self, adapter, tenant=""):
        self.loads.append(adapter.revision)
        await self.may_load.wait()
        if not (size := Path(adapter.folder, WEIGHTS).stat().st_size):
            raise AdapterError("it has no tensor")
        while sum(self.memory.values()) + size > self.info.adapter_host_bytes:
            self.evict(next(iter(self.memory)))
        self.memory[adapter.revision] = size
        self._tell(Residency(adapter.revision, "host", size))
        return AdapterInfo(rank=8, size_bytes=size, vocab_size=259)

    def evict(self, revision):
        self.memory.pop(revision, None)
        self._tell(Residency(revision, "host", 0))

    def _tell(self, event):
        for callback in self._subscribers[type(event)]:
            callback(event)


@pytest.fixture
async def engine():
    return ScriptedEngine()


@pytest.fixture
def store(tmp_path):
    with closing(AdapterStore(StoragePaths(tmp_path / "cache", tmp_path / "claims"))) as store:
        yield store


@pytest.fixture
async def registry(engine, store):
    registry = Registry(engine, store, ["base"], "this-pod")
    yield registry
    await registry.close()


@pytest.fixture
def publish(tmp_path):
    def publish(path, seed=0, size=1000):
        write(tmp_path / "claims/claim" / path, adapter_bytes(seed, size))
        return f"pvc://claim/{path}"

    return publish


@pytest.fixture
def pinned(tmp_path, publish):
    """A version that another pod has admitted."""

    async def pinned(path, seed=0, size=1000):
        source = publish(path, seed, size)
        with closing(AdapterStore(StoragePaths(tmp_path / "elsewhere", tmp_path / "claims"))) as other:
            return Version(source=source, pin=await other.fetch(source, {}))

    return pinned
