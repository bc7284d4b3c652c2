import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from lorakeet.common.tenants import Confinement
from lorakeet.storage.errors import RevisionLostError, SourceDeniedError, SourceNotFoundError
from tests.support.azurite import ACCOUNT, KEY, entra_token, sas_token
from tests.support.files import adapter_bytes, read, write

pytestmark = pytest.mark.anyio

FILES = adapter_bytes(size=5 << 20) | {"merges.txt": b""}


@pytest.fixture(scope="module")
def source(azurite, tmp_path_factory):
    return azurite.upload(write(tmp_path_factory.mktemp("up"), FILES), "search/run 1+é")


def with_sas(azurite, token):
    return azurite.address | {"ca.crt": azurite.ca, "AZURE_STORAGE_SAS_TOKEN": token}


async def test_an_adapter_is_fetched_with_an_account_key_or_a_sas_token(store, azurite, source):
    for secret in (
        azurite.credentials,
        with_sas(azurite, sas_token()),
        with_sas(azurite, f"?{sas_token()}\r\n"),
    ):
        pin = await store.fetch(source, secret)
        assert read(store.disk.folder(pin.revision)) == FILES


async def test_an_overwritten_blob_is_never_served_under_the_old_pin(store, azurite, tmp_path):
    source = azurite.upload(write(tmp_path / "up", adapter_bytes()), "overwritten")
    await store.disk.remove((pin := await store.fetch(source, azurite.credentials)).revision)
    azurite.upload(write(tmp_path / "up", adapter_bytes(1)), "overwritten")
    with pytest.raises(RevisionLostError):
        await store.restore(source, azurite.credentials, pin, [])


@pytest.mark.parametrize("source", ["az://absent/x", "az://adapters/absent"])
async def test_what_is_missing_is_not_found(store, azurite, source):
    with pytest.raises(SourceNotFoundError, match="Check its spelling"):
        await store.fetch(source, azurite.credentials)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"AZURE_STORAGE_ACCOUNT_KEY": "d3Jvbmc="}, "is denied.*AZURE_STORAGE_ACCOUNT_KEY"),
        ({"AZURE_STORAGE_ACCOUNT_KEY": f"AccountName=acme;AccountKey={KEY}"}, "not a connection string"),
        ({"AZURE_STORAGE_ACCOUNT_KEY": "abcde"}, "in base64"),
        ({"AZURE_STORAGE_ACCOUNT_NAME": None}, "Check AZURE_STORAGE_ACCOUNT_NAME"),
        ({"AZURE_STORAGE_ACCOUNT_NAME": "evil.example/"}, "lower-case letters and digits"),
        ({"AZURE_STORAGE_SAS_TOKEN": sas_token()}, "not both"),
        ({"AZURE_STORAGE_ACCOUNT_KEY": None, "AZURE_STORAGE_SAS_TOKEN": sas_token("l")}, "HTTP 403"),
        ({"ca.crt": None}, "TLS certificate is signed by a CA that is not trusted"),
    ],
)
async def test_a_bad_secret_is_named_and_not_shown(store, azurite, source, change, words):
    secret = {key: value for key, value in (azurite.credentials | change).items() if value}
    with pytest.raises(SourceDeniedError, match=words) as error:
        await store.fetch(source, secret)
    assert KEY not in str(error.value) and "sig=" not in str(error.value)


@pytest.fixture
async def workload_identity(azurite, environment, tmp_path):
    """The variables that AKS injects, with Microsoft Entra played on loopback."""

    async def entra(request):
        if (await request.post())["client_assertion"] != "projected-token":
            return web.Response(status=400)
        return web.json_response({"access_token": entra_token(), "expires_in": 3600})

    (tmp_path / "token").write_text("projected-token")
    async with RawTestServer(entra) as server:
        environment(
            AZURE_AUTHORITY_HOST=str(server.make_url("")),
            AZURE_CLIENT_ID="reader",
            AZURE_TENANT_ID="acme",
            AZURE_FEDERATED_TOKEN_FILE=str(tmp_path / "token"),
            LORAKEET_CA_BUNDLE=azurite.ca,
            **azurite.address,
        )
        yield tmp_path / "token"


async def test_workload_identity_opens_a_tenants_sources_in_the_pods_own_account_alone(
    store, azurite, source, workload_identity
):
    account = {"AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT}
    search = Confinement(tenant="search", sources=["az://adapters/search"])
    support = Confinement(tenant="support", sources=["az://adapters/support"])
    assert await store.fetch(source, account)
    assert await store.fetch(source, {}, search)
    for secret, confinement in (({}, support), (account, search), (azurite.address, None)):
        with pytest.raises(SourceDeniedError):
            await store.fetch(source, secret, confinement)


async def test_a_refused_federated_token_is_named(store, source, workload_identity):
    workload_identity.write_text("of another service account")
    with pytest.raises(SourceDeniedError, match="Check its federated credential"):
        await store.fetch(source, {})


async def test_the_pods_key_does_not_stand_in_for_a_secrets(store, azurite, source, environment):
    environment(AZURE_STORAGE_ACCOUNT_KEY=KEY, AZURE_STORAGE_SAS_TOKEN=sas_token())
    for secret in (with_sas(azurite, "sv=1&sig=x"), azurite.address | {"ca.crt": azurite.ca}):
        with pytest.raises(SourceDeniedError):
            await store.fetch(source, secret)
