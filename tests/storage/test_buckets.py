import asyncio
import base64
import json
import logging
import subprocess
from contextlib import asynccontextmanager, suppress

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from yarl import URL

from lorakeet.common.tenants import Confinement
from lorakeet.storage.errors import (
    RevisionLostError,
    SourceDeniedError,
    SourceError,
    SourceNotFoundError,
    SourceUnavailableError,
)
from lorakeet.storage.origins import clouds
from lorakeet.storage.origins.opening import open_origin
from lorakeet.storage.transfer import Transfer
from tests.support.buckets import metadata_at
from tests.support.files import WEIGHTS, adapter_bytes, left_in, read, write

pytestmark = pytest.mark.anyio


@pytest.fixture
def upload(s3, tmp_path):
    return lambda bucket, files: s3.upload(write(tmp_path / "up", files), bucket, f"{tmp_path.name}/run 1+é")


@pytest.mark.parametrize("form", ["{}\r\n", '"{}"', "'{}' "])
async def test_an_adapter_is_fetched_with_keys_as_a_secret_holds_them(store, s3, upload, form):
    files = adapter_bytes(size=9 << 20) | {"merges.txt": b""}
    source = upload("alice", files | {"optimizer.pt": b"x"})
    keys = {key: form.format(value) for key, value in s3.credentials("alice").items()}
    pin = await store.fetch(f"{source}/", keys | {"AWS_SESSION_TOKEN": "", "HF_TOKEN": ""})
    assert read(store.disk.folder(pin.revision)) == files


@asynccontextmanager
async def bad_link(s3, passes, then):
    """Keys for an endpoint whose connections each pass so many bytes of answers, and `then` fail."""

    async def connect(reader, writer):
        async def requests():
            while (data := await reader.read(1 << 16)) and not s3_writer.is_closing():
                s3_writer.write(data)

        s3_reader, s3_writer = await asyncio.open_connection("127.0.0.1", URL(s3.endpoint).port)
        asking, left = asyncio.create_task(requests()), passes
        with suppress(OSError, asyncio.CancelledError):
            while left and (data := await s3_reader.read(left)) and not writer.is_closing():
                writer.write(data)
                left -= len(data)
            if then == "stalls":
                await asking
        asking.cancel()
        s3_writer.close()
        writer.close()

    server = await asyncio.start_server(connect, "127.0.0.1", 0)
    port = server.sockets[0].getsockname()[1]
    try:
        yield s3.credentials("alice") | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
    finally:
        server.close()


async def test_a_file_that_is_cut_off_leaves_nothing(store, s3, upload):
    source = upload("alice", adapter_bytes(size=9 << 20))
    async with bad_link(s3, 1 << 19, "closes") as keys:
        with pytest.raises(SourceUnavailableError, match="cut off"):
            await store.fetch(source, keys)
    assert left_in(store) == []


async def test_a_file_that_stalls_is_given_up(s3, upload, storage_paths):
    source = upload("alice", adapter_bytes(size=9 << 20))
    async with bad_link(s3, 1 << 19, "stalls") as keys:
        origin = open_origin(source, storage_paths, keys)
        file = (await origin.list()).files[WEIGHTS]
        with pytest.raises(SourceUnavailableError, match="too slow"):
            await Transfer(stall_seconds=0.3).copy(origin, file, None)


async def test_gcs_is_read_through_its_xml_api(store, s3, upload):
    source = upload("public", adapter_bytes()).replace("s3://", "gs://")
    pin = await store.fetch(source, {"GOOGLE_BASE_URL": s3.endpoint})
    assert read(store.disk.folder(pin.revision)) == adapter_bytes()


async def test_the_cache_does_not_open_one_tenants_files_to_another(store, s3, upload):
    source = upload("alice", adapter_bytes())
    await store.fetch(source, s3.credentials("alice"))
    for credentials in (s3.credentials("bob"), {"AWS_ENDPOINT_URL": s3.endpoint}):
        with pytest.raises(SourceDeniedError, match="Check AWS_ACCESS_KEY_ID"):
            await store.fetch(source, credentials)


async def test_a_pin_outlives_an_overwrite_where_versions_are_kept(store, s3, upload):
    source, keys = upload("versioned", adapter_bytes()), s3.credentials("alice")
    pin = await store.fetch(source, keys)
    await store.disk.remove(pin.revision)
    upload("versioned", adapter_bytes(1) | {"tokenizer.json": b"new"})
    assert not await store.source_changed(source, keys, pin)
    await store.restore(source, keys, pin, [])
    assert read(store.disk.folder(pin.revision)) == adapter_bytes()


async def test_an_overwrite_in_an_unversioned_bucket_loses_the_revision(store, s3, upload):
    source, keys = upload("alice", adapter_bytes()), s3.credentials("alice")
    pin = await store.fetch(source, keys)
    await store.disk.remove(pin.revision)
    upload("alice", adapter_bytes(1))
    assert await store.source_changed(source, keys, pin)
    with pytest.raises(RevisionLostError):
        await store.restore(source, keys, pin, [])


async def test_an_object_replaced_after_the_listing_is_not_mixed_in(store, s3, upload, storage_paths):
    origin = open_origin(upload("alice", adapter_bytes()), storage_paths, s3.credentials("alice"))
    found = await origin.list()
    upload("alice", adapter_bytes(1))
    with pytest.raises(SourceUnavailableError, match="changed while it was read"):
        await store.transfer.copy(origin, found.files[WEIGHTS], None)


@pytest.mark.parametrize("source", ["s3://no-such-bucket/x", "s3://alice/no-such-prefix"])
async def test_what_is_missing_is_not_found(store, s3, source):
    with pytest.raises(SourceNotFoundError, match="Check its spelling"):
        await store.fetch(source, s3.credentials("admin"))


@pytest.mark.parametrize(
    ("source", "change", "words"),
    [
        ("s3://alice", {"AWS_SECRET_ACCESS_KEY": None}, "give both"),
        ("s3://alice", {"AWS_SECRET_ACCESS_KEY": "\n"}, "AWS_SECRET_ACCESS_KEY is empty"),
        ("s3://alice", {"AWS_SESSION_TOKEN": "a\nb"}, "AWS_SESSION_TOKEN must be one line"),
        ("s3://alice", {"AWS_ENDPOINT_URL": "127.0.0.1:9"}, "AWS_ENDPOINT_URL must be a URL"),
        ("s3://alice", {"AWS_REGION": "us east"}, "AWS_REGION must be a name"),
        ("s3://alice", {"AWS_SKIP_SIGNATURE": "yes"}, "AWS_SKIP_SIGNATURE must be true or false"),
        ("gs://alice", {"GOOGLE_SERVICE_ACCOUNT_KEY": "{}"}, "Check GOOGLE_SERVICE_ACCOUNT_KEY"),
    ],
)
async def test_a_malformed_secret_names_its_key(store, s3, source, change, words):
    secret = s3.credentials("alice") | {"GOOGLE_BASE_URL": s3.endpoint} | change
    with pytest.raises(SourceDeniedError, match=words):
        await store.fetch(source, {key: value for key, value in secret.items() if value is not None})


@pytest.mark.parametrize("status", [301, 400, 403, 500])
async def test_no_credential_reaches_a_message_or_a_log(store, s3, caplog, status):
    async def repeat_the_request(request):
        return web.Response(status=status, text=str(request.headers))

    caplog.set_level(logging.DEBUG, "lorakeet")
    async with RawTestServer(repeat_the_request) as server:
        keys = {"AWS_ENDPOINT_URL": str(server.make_url("")), "AWS_SESSION_TOKEN": "token-of-alice"}
        with pytest.raises(SourceError) as error:
            await store.fetch("s3://bucket/x", s3.credentials("alice") | keys)
    assert "of-alice" not in str(error.getrepr(style="native")) + caplog.text


async def test_no_credential_reaches_the_cache_or_a_pin(store, s3, upload, storage_paths):
    pin = await store.fetch(upload("versioned", adapter_bytes()), s3.credentials("alice"))
    kept = [
        path.read_bytes() if path.is_file() else bytes(path) for path in storage_paths.cache_dir.rglob("*")
    ]
    assert b"of-alice" not in b"".join(kept) + pin.model_dump_json().encode()


async def test_the_pods_own_keys_serve_a_source_without_a_secret_and_no_other(store, s3, upload, environment):
    source = upload("alice", adapter_bytes())
    environment(**s3.credentials("alice"))
    assert await store.fetch(source, {})
    for secret in (s3.credentials("bob"), {"AWS_ENDPOINT_URL": s3.endpoint}):
        with pytest.raises(SourceDeniedError):
            await store.fetch(source, secret)


async def test_the_pods_session_token_does_not_join_a_secrets_keys(store, s3, upload, environment):
    source = upload("bob", adapter_bytes())
    environment(**s3.credentials("alice"), AWS_SESSION_TOKEN="of the pod")
    assert await store.fetch(source, s3.credentials("bob"))


async def test_the_pods_cloud_identity_is_used(store, s3, upload, environment, tmp_path):
    """The agent of EKS Pod Identity, played on loopback."""
    keys = s3.credentials("alice")

    async def agent(request):
        assert request.headers["Authorization"] == "projected-token"
        answer = {"AccessKeyId": keys["AWS_ACCESS_KEY_ID"], "SecretAccessKey": keys["AWS_SECRET_ACCESS_KEY"]}
        return web.json_response(answer | {"Token": "", "Expiration": "2999-01-01T00:00:00Z"})

    source = upload("alice", adapter_bytes())
    (tmp_path / "token").write_text("projected-token")
    async with RawTestServer(agent) as server:
        environment(
            AWS_ENDPOINT_URL=s3.endpoint,
            AWS_METADATA_ENDPOINT=str(server.make_url("")),
            AWS_CONTAINER_CREDENTIALS_FULL_URI=str(server.make_url("/v1/credentials")),
            AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=str(tmp_path / "token"),
        )
        pin = await store.fetch(source, {})
    assert read(store.disk.folder(pin.revision)) == adapter_bytes()


@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.parametrize("source", ["s3://alice/x", "gs://alice/x", "az://alice/x"])
async def test_with_no_keys_and_no_identity_the_message_says_so(
    store, s3, environment, monkeypatch, source, hangs
):
    async def no_role(request):
        if hangs:
            await asyncio.Event().wait()
        return web.Response(status=404)

    if hangs:
        monkeypatch.setattr(clouds, "SILENCE_SECONDS", 0.2)
    environment(AZURE_STORAGE_ENDPOINT=s3.endpoint, AZURE_STORAGE_ACCOUNT_NAME="acme")

    async with RawTestServer(no_role) as server:
        environment(AWS_ENDPOINT_URL=s3.endpoint, GOOGLE_BASE_URL=s3.endpoint)
        environment(**metadata_at(f"127.0.0.1:{server.port}"))
        with pytest.raises(SourceDeniedError, match=r"there are no credentials.*SKIP_SIGNATURE") as error:
            await store.fetch(source, {})
    assert ("hop limit" in str(error.value)) == hangs


@pytest.fixture
async def google(s3, environment):
    """GCS and its metadata service. It notes each bearer token, and sends the request on to the S3 server."""
    tokens = set()

    async def answer(request):
        if request.path.startswith("/computeMetadata/"):
            return web.json_response({"access_token": "of-the-pod", "expires_in": 3600})
        tokens.add(request.headers["Authorization"].removeprefix("Bearer "))
        raise web.HTTPTemporaryRedirect(URL(s3.endpoint + request.raw_path, encoded=True))

    async with RawTestServer(answer) as server:
        address = f"127.0.0.1:{server.port}"
        environment(GOOGLE_BASE_URL=f"http://{address}", **metadata_at(address))
        yield tokens


async def test_gcs_is_shown_the_pods_identity_when_there_is_no_secret(store, upload, google):
    assert await store.fetch(upload("public", adapter_bytes()).replace("s3://", "gs://"), {})
    assert google == {"of-the-pod"}


async def test_the_pods_bearer_token_does_not_stand_in_for_a_secrets_key(store, google, environment):
    environment(GOOGLE_BEARER_TOKEN="of-the-pod")
    with pytest.raises(SourceDeniedError, match="GOOGLE_BEARER_TOKEN"):
        await store.fetch("gs://public/x", {"GOOGLE_SERVICE_ACCOUNT_KEY": "{}"})
    assert google == set()


async def test_gcs_is_shown_neither_identity_nor_token_outside_a_tenants_sources(store, s3, environment):
    shown = set()

    async def gcs(request):
        shown.add(request.headers.get("Authorization"))
        return web.Response(status=403)

    async with RawTestServer(gcs) as server:
        environment(GOOGLE_BASE_URL=f"http://127.0.0.1:{server.port}", GOOGLE_BEARER_TOKEN="of-the-pod")
        with pytest.raises(SourceDeniedError, match="outside its tenant's sources"):
            await store.fetch("gs://b/support", {}, Confinement(tenant="search", sources=["gs://b/search"]))
    assert shown == {None}


async def test_gcs_is_shown_the_service_account_of_a_secret(store, upload, google):
    key = {
        "private_key": subprocess.check_output(["openssl", "genrsa", "2048"], text=True),
        "private_key_id": "1",
        "client_email": "reader@example.com",
    }
    source = upload("public", adapter_bytes()).replace("s3://", "gs://")
    assert await store.fetch(source, {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(key, indent=2)})
    claims = [json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "==")) for token in google]
    assert {claim["iss"] for claim in claims} == {"reader@example.com"}
