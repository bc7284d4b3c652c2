from contextlib import closing

import pytest

from lorakeet.storage.origins import bucket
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


@pytest.fixture
def environment(monkeypatch):
    """Sets the pod's own variables, which a store reads when it is made."""
    bucket._open.cache_clear()
    yield lambda **variables: [monkeypatch.setenv(name, value) for name, value in variables.items()]
    bucket._open.cache_clear()
