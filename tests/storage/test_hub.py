import asyncio
import ssl

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from filelock import FileLock

from lorakeet.common.errors import AdapterError
from lorakeet.storage.errors import SourceDeniedError, SourceNotFoundError, SourceUnavailableError
from lorakeet.storage.model import open_model
from tests.storage.hub import SOURCE, Hub
from tests.support.files import WEIGHTS, adapter_bytes, read, write

pytestmark = pytest.mark.anyio


async def test_a_folder_of_a_branch_is_fetched_without_the_optimizer(store, hub):
    hub.push(adapter_bytes(1))
    hub.push({f"runs/7/{name}": d for name, d in (adapter_bytes() | {"optimizer.pt": b"x"}).items()}, "a/b")
    pin = await store.fetch(f"{SOURCE}@a%2Fb/runs/7", hub.credentials)
    assert read(store.disk.folder(pin.revision)) == adapter_bytes()
    assert sorted(hub.downloads) == ["runs/7/adapter_config.json", f"runs/7/{WEIGHTS}"]


async def test_a_pin_outlives_a_push(store, hub):
    hub.push(adapter_bytes())
    pin = await store.fetch(SOURCE, hub.credentials)
    await store.disk.remove(pin.revision)
    hub.push(adapter_bytes(1))
    await store.restore(SOURCE, hub.credentials, pin, [])
    assert read(store.disk.folder(pin.revision)) == adapter_bytes()
    assert (await store.fetch(SOURCE, hub.credentials)).revision != pin.revision


@pytest.mark.parametrize(
    ("gated", "error", "words"),
    [(False, SourceNotFoundError, "or is private"), (True, SourceDeniedError, "terms")],
)
async def test_a_closed_repository_opens_to_its_token_alone(store, hub, gated, error, words):
    hub.push(adapter_bytes())
    hub.token, hub.gated = "hf_right", gated
    assert await store.fetch(SOURCE, hub.credentials | {"HF_TOKEN": "hf_right\n"})
    for other in ({}, {"HF_TOKEN": "hf_wrong"}):
        with pytest.raises(error, match=words):
            await store.fetch(SOURCE, hub.credentials | other)


@pytest.mark.parametrize("token", ["hf_one\nhf_two", "hf_é"])
async def test_a_malformed_token_is_named_and_not_shown(store, hub, token):
    with pytest.raises(SourceDeniedError, match=r"^HF_TOKEN must be one line of ASCII$"):
        await store.fetch(SOURCE, hub.credentials | {"HF_TOKEN": token})


async def test_the_pods_own_token_never_goes_to_a_secrets_endpoint(store, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_of_the_pod")
    hub.push(adapter_bytes())
    await store.fetch(SOURCE, hub.credentials)
    assert hub.authorizations == {None}


async def test_the_token_does_not_follow_a_redirect_to_another_server(store, hub):
    async with Hub() as cdn:

        async def redirect(request, data):
            raise web.HTTPFound(cdn.credentials["HF_ENDPOINT"] + request.path)

        for server in (hub, cdn):
            server.push(adapter_bytes())
        hub.faults.append(redirect)
        await store.fetch(SOURCE, hub.credentials | {"HF_TOKEN": "hf_right"})
    assert (cdn.downloads, cdn.authorizations) == ([WEIGHTS], {None})


@pytest.mark.parametrize(("suffix", "words"), [("@nope", "no such branch"), ("/nope", "does not exist")])
async def test_what_is_missing_is_named(store, hub, suffix, words):
    hub.push(adapter_bytes())
    with pytest.raises(SourceNotFoundError, match=words):
        await store.fetch(SOURCE + suffix, hub.credentials)


async def test_a_whole_model_on_the_real_hub_is_refused_from_its_listing(store):
    with pytest.raises(AdapterError, match="a whole model"):
        await store.fetch("HuggingFaceTB/SmolLM2-135M-Instruct", {})


async def test_a_listing_is_read_to_its_last_page(store, hub):
    hub.push(files := adapter_bytes() | {"tokenizer.json": b"t"})
    hub.page_size = 1
    assert read(store.disk.folder((await store.fetch(SOURCE, hub.credentials)).revision)) == files


async def test_a_pinned_adapter_costs_no_call_to_the_api(store, hub):
    hub.push(adapter_bytes())
    await store.disk.remove((pin := await store.fetch(SOURCE, hub.credentials)).revision)
    hub.api_calls.clear()
    await store.restore(SOURCE, hub.credentials, pin, [])
    assert (hub.api_calls, store.disk.has(pin.revision)) == ([], True)


async def test_a_rate_limit_is_waited_out_if_it_is_short_and_else_reported_at_once(store, hub):
    hub.push(adapter_bytes())
    hub.limited = [0, 240]
    with pytest.raises(SourceUnavailableError, match=r"rate-limited .* another 240 s.*HF_TOKEN"):
        await store.fetch(SOURCE, hub.credentials)
    assert len(hub.api_calls) == 2


async def test_a_base_model_waits_for_the_end_of_a_rate_limit(hub, storage_paths, monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(waits.append(seconds) or 0))
    hub.push({"config.json": b"{}"})
    hub.limited = [240]
    assert await open_model(SOURCE, storage_paths, hub.credentials)
    assert 240 < max(waits) < 241


async def test_an_abandoned_download_is_removed_and_a_live_one_is_not(hub, storage_paths):
    repo = "models--acme--pirate"
    write(storage_paths.hub / repo / "blobs", {"dead.1234.incomplete": b"x", "live.1234.incomplete": b"x"})
    hub.push({"config.json": b"{}"})
    with FileLock(storage_paths.hub / ".locks" / repo / "live.lock"):
        await open_model(SOURCE, storage_paths, hub.credentials)
    assert [path.name for path in storage_paths.hub.rglob("*.incomplete")] == ["live.1234.incomplete"]


async def test_a_signed_link_is_followed_byte_for_byte(store, hub):
    link = "/a%7Eb%3Ac?disposition=UTF-8%27%27x%3B%2A&Signature=a%2fb%7E%2C"

    async def cdn(request):
        return web.Response(body=adapter_bytes()[WEIGHTS], status=200 if request.raw_path == link else 403)

    async def redirect(request, data):
        return web.Response(status=302, headers={"Location": f"http://127.0.0.1:{server.port}{link}"})

    async with RawTestServer(cdn) as server:
        hub.push(adapter_bytes())
        hub.faults.append(redirect)
        assert await store.fetch(SOURCE, hub.credentials)


async def test_the_pods_netrc_is_not_shown_to_a_secrets_endpoint(store, hub, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login pod password of-the-pod")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    hub.push(adapter_bytes())
    await store.fetch(SOURCE, hub.credentials)
    assert hub.authorizations == {None}


async def test_a_mirrors_ca_comes_from_the_secret(store, storage_paths, certificates):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificates / "good.crt", certificates / "good.key")
    async with Hub(tls) as hub:
        hub.push(adapter_bytes() | {"base/config.json": b"{}"})
        secret = hub.credentials | {"ca.crt": (certificates / "ca.crt").read_text()}
        assert await store.fetch(SOURCE, secret)
        assert read((await open_model(f"{SOURCE}/base", storage_paths, secret)).folder) == {
            "config.json": b"{}"
        }
        with pytest.raises(SourceDeniedError, match="TLS certificate is not trusted"):
            await store.fetch(SOURCE, hub.credentials)
