"""A tenant's adapter reads what its own Secret opens, and its tenant's sources with the pod's rights."""

import pytest

from lorakeet.common.catalog import Pin
from lorakeet.common.tenants import Confinement
from lorakeet.storage.errors import RevisionLostError, SourceDeniedError, SourceNotFoundError
from lorakeet.storage.listing import Locator
from lorakeet.storage.origins.opening import open_origin
from tests.storage.hub import SOURCE
from tests.support.files import WEIGHTS, adapter_bytes, read, write

pytestmark = pytest.mark.anyio


def tenant(*prefixes):
    return Confinement(tenant="search", sources=prefixes)


SEARCH = tenant("pvc://adapters/search/", "pvc://adapters/shared", "pvc://other-claim")


@pytest.fixture
def claim(storage_paths):
    root = storage_paths.claims_dir / "adapters"
    for seed, folder in enumerate(("search/sql", "search-old/sql", "support/sql", "shared/sql")):
        write(root / folder, adapter_bytes(seed))
    return root


async def test_a_claim_is_read_within_the_tenants_sources_alone(store, claim):
    assert await store.fetch("pvc://adapters/search/sql", {}, SEARCH)
    for path in ("support/sql", "search-old/sql", "support/absent", ""):
        with pytest.raises(SourceDeniedError, match="outside its tenant's sources"):
            await store.fetch(f"pvc://adapters/{path}", {}, SEARCH)
    with pytest.raises(SourceDeniedError):
        await store.fetch("pvc://adapters/search/sql", {}, tenant())


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize("link", ["", WEIGHTS])
async def test_a_link_to_another_tenants_folder_is_refused_and_tells_nothing(store, claim, link, exists):
    path = claim / "search/new" / link
    if link:
        write(path.parent, adapter_bytes())
        path.unlink()
    path.symlink_to(claim / "support" / ("sql" if exists else "absent") / link)
    with pytest.raises(SourceDeniedError, match="is a link out of this tenant's sources"):
        await store.fetch("pvc://adapters/search/new", {}, SEARCH)


async def test_a_link_between_the_tenants_own_sources_is_followed(store, claim):
    (claim / "search/latest").symlink_to("../shared/sql")
    pin = await store.fetch("pvc://adapters/search/latest", {}, SEARCH)
    assert read(store.disk.folder(pin.revision)) == adapter_bytes(3)


async def test_a_folder_that_turns_into_a_link_after_its_check_is_not_followed(store, claim, storage_paths):
    origin = open_origin("pvc://adapters/search/sql", storage_paths, {}, confinement=SEARCH)
    file, resolve = (await origin.list()).files[WEIGHTS], origin._resolve

    def resolve_then_swap(path):
        real = resolve(path)
        (claim / "search/sql").rename(claim / "search/old")
        (claim / "search/sql").symlink_to("../support/sql")
        return real

    origin._resolve = resolve_then_swap
    with pytest.raises(SourceNotFoundError):
        await anext(origin.read(file))


async def test_a_known_digest_does_not_open_the_cache(store, claim):
    theirs = await store.fetch("pvc://adapters/support/sql", {})
    with pytest.raises(RevisionLostError):
        await store.fetch("pvc://adapters/search/sql", {}, SEARCH, expected=theirs)
    with pytest.raises(SourceDeniedError):
        await store.fetch("pvc://adapters/support/sql", {}, SEARCH, expected=theirs)


@pytest.mark.parametrize("secret", [{}, {"AWS_REGION": "us-east-1"}, {"HF_TOKEN": "hf_x"}])
async def test_the_pods_keys_open_the_tenants_prefix_and_no_other(store, s3, tmp_path, environment, secret):
    folder = write(tmp_path / "up", adapter_bytes())
    ours, theirs = (s3.upload(folder, "alice", f"{team}/sql") for team in ("search", "search-old"))
    environment(**s3.credentials("alice"))
    search, pin = tenant("s3://alice/search"), await store.fetch(theirs, secret)
    assert await store.fetch(ours, secret, search)
    await store.disk.remove(pin.revision)
    for attempt in (
        lambda: store.fetch(theirs, secret, search),
        lambda: store.probe(theirs, secret, pin, search),
        lambda: store.restore(theirs, secret, pin, [], search),
        lambda: store.fetch(ours, secret | {"AWS_ENDPOINT_URL": s3.endpoint}, search),
    ):
        with pytest.raises(SourceDeniedError):
            await attempt()
    assert await store.fetch(theirs, s3.credentials("alice"), search)


async def test_the_pods_hub_token_is_shown_only_for_the_tenants_sources(store, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_of_the_pod")
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.credentials["HF_ENDPOINT"])
    hub.push(adapter_bytes())
    assert await store.fetch(SOURCE, {}, tenant("hf://acm", "hf://acme/pirate/folder"))
    assert await store.fetch(SOURCE, hub.credentials, tenant("hf://acme"))
    assert hub.authorizations == {None}
    hub.token = "hf_of_the_pod"
    assert await store.fetch(SOURCE, {}, tenant("hf://acme/"))


async def test_a_locator_cannot_name_files_outside_its_source():
    for forged in (Locator(versions={"../other/x": "1"}), Locator(commit="../x"), Locator(stamp="/etc")):
        assert Locator.decode(Pin(revision="", locator=forged.encode()).locator) == Locator()
