"""What `spec.refreshSeconds` and `spec.revision` ask of a source."""

import pytest

from lorakeet.common.catalog import Pin
from lorakeet.storage import following
from lorakeet.storage.errors import RevisionLostError, SourceUnavailableError
from lorakeet.storage.transfer import Transfer
from tests.support.files import WEIGHTS, adapter_bytes, left_in, read, write

pytestmark = pytest.mark.anyio

NEW_CONFIG = {"adapter_config.json": b'{"lora_alpha": 2}'}


@pytest.mark.parametrize("kind", ["folder", "hub", "versioned", "azure", "registry"])
async def test_a_probe_downloads_nothing_and_sees_a_retrained_adapter(publish, store, monkeypatch, kind):
    source, credentials = publish(kind, adapter_bytes())
    pin = await store.fetch(source, credentials)
    with monkeypatch.context() as patch:
        patch.delattr(Transfer, "copy")
        assert not (await store.probe(source, credentials, pin)).changed
        publish(kind, adapter_bytes(1))
        probe = await store.probe(source, credentials, pin)
    assert probe.changed and probe.settle_seconds <= following.SETTLE_SECONDS
    pin = await store.fetch(source, credentials, fingerprint=probe.fingerprint)
    assert read(store.disk.folder(pin.revision)) == adapter_bytes(1)
    assert not (await store.probe(source, credentials, pin)).changed


async def test_a_new_readme_is_no_change_and_a_new_config_waits_for_its_weights(store, tmp_path):
    pin = await store.fetch(source := write(tmp_path / "run", adapter_bytes()), {})
    write(tmp_path / "run", {"README.md": b"x"})
    assert not (await store.probe(source, {}, pin)).changed
    write(tmp_path / "run", NEW_CONFIG)
    assert (await store.probe(source, {}, pin)).settle_seconds == following.SETTLE_SECONDS_WITH_OLD_WEIGHTS
    write(tmp_path / "run", {WEIGHTS: b"retrained"})
    assert (await store.probe(source, {}, pin)).settle_seconds == following.SETTLE_SECONDS


@pytest.mark.parametrize("during", [False, True])
async def test_an_upload_that_goes_on_after_its_probe_is_not_taken(store, tmp_path, during):
    source = write(tmp_path / "run", adapter_bytes())
    probe, copy = await store.probe(source, {}, Pin(revision="")), store._copy

    async def copy_then_upload(*arguments):
        digests = await copy(*arguments)
        write(tmp_path / "run", NEW_CONFIG)
        return digests

    if during:
        store._copy = copy_then_upload
    else:
        write(tmp_path / "run", NEW_CONFIG)
    with pytest.raises(SourceUnavailableError, match="still being written to"):
        await store.fetch(source, {}, fingerprint=probe.fingerprint)
    assert left_in(store) == []


@pytest.mark.parametrize("kind", ["hub", "versioned", "registry"])
async def test_an_earlier_revision_is_fetched_by_its_locator_and_never_by_its_digest_alone(
    publish, store, kind
):
    source, credentials = publish(kind, adapter_bytes())
    pin = await store.fetch(source, credentials)
    assert await store.fetch(source, credentials, expected=Pin(revision=pin.revision)) == pin
    publish(kind, adapter_bytes(1))
    with pytest.raises(RevisionLostError, match=f"holds blake3:.*, not {pin.revision}"):
        await store.fetch(source, credentials, expected=Pin(revision=pin.revision))
    assert await store.fetch(source, credentials, expected=pin) == pin
