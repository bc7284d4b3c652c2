import pytest
from aiohttp import web

from lorakeet.common.errors import AdapterError
from lorakeet.storage.errors import SourceDeniedError, SourceNotFoundError
from tests.storage.hub import SOURCE, Hub
from tests.support.files import WEIGHTS, adapter_bytes, read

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
