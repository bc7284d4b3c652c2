from contextlib import closing

import pytest

from lorakeet.storage.places import Places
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
def places(tmp_path):
    return Places(tmp_path / "cache", tmp_path / "claims")


@pytest.fixture
def store(places):
    with closing(AdapterStore(places)) as store:
        store.transfer = Transfer(backoff_seconds=(0.01, 0.01))
        yield store
