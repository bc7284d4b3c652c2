from contextlib import closing

import pytest

from lorakeet.storage.paths import StoragePaths
from lorakeet.storage.store import AdapterStore
from lorakeet.storage.transfer import Transfer
from tests.storage.hub import Hub
from tests.support.buckets import s3  # noqa: F401


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
async def hub():
    async with Hub() as server:
        yield server


@pytest.fixture
def storage_paths(tmp_path):
    return StoragePaths(tmp_path / "cache", tmp_path / "claims")


@pytest.fixture
def store(storage_paths):
    with closing(AdapterStore(storage_paths)) as store:
        store.transfer = Transfer(backoff_seconds=(0.01, 0.01))
        yield store
