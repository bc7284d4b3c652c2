"""The S3 server behind real TLS, with certificates from a private CA."""

import asyncio
import ssl
from contextlib import asynccontextmanager, suppress

import pytest
from yarl import URL

from lorakeet.storage.errors import SourceDeniedError, SourceUnavailableError
from lorakeet.storage.origins import clouds, web
from tests.support.files import adapter_bytes, read, write

pytestmark = pytest.mark.anyio


@pytest.fixture
def source(s3, tmp_path):
    return s3.upload(write(tmp_path / "up", adapter_bytes()), "alice", "behind-tls")


@pytest.fixture
def behind_tls(s3, certificates):
    """Yields Alice's keys for an https endpoint that shows the named certificate."""

    async def forward(reader, writer):
        async def pipe(source, target):
            with suppress(OSError):
                while (data := await source.read(1 << 16)) and not target.is_closing():
                    target.write(data)
            target.close()

        s3_reader, s3_writer = await asyncio.open_connection("127.0.0.1", URL(s3.endpoint).port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(pipe(reader, s3_writer), pipe(s3_reader, writer))

    @asynccontextmanager
    async def behind_tls(name):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(certificates / f"{name}.crt", certificates / f"{name}.key")
        server = await asyncio.start_server(forward, "127.0.0.1", 0, ssl=context)
        endpoint = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield s3.credentials("alice") | {"AWS_ENDPOINT_URL": endpoint}
        finally:
            server.close()
            clouds._open.cache_clear()

    return behind_tls


@pytest.mark.parametrize(
    "saved",
    [
        lambda ca, other: ca,
        lambda ca, other: "\ufeff" + ca.replace("\n", "\r\n"),
        lambda ca, other: ca.replace("\n", " "),
        lambda ca, other: '"' + ca.replace("\n", "\\n") + '"',
        lambda ca, other: f"# Főtanúsítvány\n{other}\nsubject=CN=ca\n{ca}",
    ],
    ids=["plain", "windows", "folded", "escaped", "bundle"],
)
async def test_a_secret_carries_the_ca(store, source, behind_tls, certificates, saved):
    bundle = saved(*((certificates / name).read_text() for name in ("ca.crt", "other-ca.crt")))
    async with behind_tls("good") as keys:
        pin = await store.fetch(source, keys | {"AWS_CA_BUNDLE": bundle})
        with pytest.raises(SourceDeniedError, match="not trusted"):
            await store.fetch(source, keys)
    assert read(store.disk.folder(pin.revision)) == adapter_bytes()


async def test_the_environment_names_the_cas_file(store, source, behind_tls, certificates, monkeypatch):
    async with behind_tls("good") as keys:
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificates / "absent.crt"))
        with pytest.raises(SourceDeniedError, match=r"absent\.crt, which cannot be read"):
            await store.fetch(source, keys)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificates / "ca.crt"))
        assert await store.fetch(source, keys)


@pytest.mark.parametrize(
    ("shown", "trusted", "words"),
    [
        ("good", None, "signed by a CA that is not trusted.*as ca.crt"),
        ("good", "other-ca", "signed by a CA that is not trusted"),
        ("misnamed", "ca", "for another host name"),
        ("expired", "ca", "has expired"),
        ("ca", "ca", "itself a CA certificate"),
    ],
)
async def test_a_bad_certificate_is_named(store, source, behind_tls, certificates, shown, trusted, words):
    bundle = {"AWS_CA_BUNDLE": (certificates / f"{trusted}.crt").read_text()} if trusted else {}
    async with behind_tls(shown) as keys:
        with pytest.raises(SourceDeniedError, match=f"TLS certificate .*{words}"):
            await store.fetch(source, keys | bundle)


async def test_a_secrets_bundle_must_hold_certificates(store, s3, source, certificates):
    lines = (certificates / "ca.crt").read_text().splitlines()
    cases = {str(certificates / "ca.crt"): "no PEM", "\n".join(lines[:3] + lines[-1:]): "cannot be parsed"}
    for bundle, words in cases.items():
        with pytest.raises(SourceDeniedError, match=words):
            await store.fetch(source, s3.credentials("alice") | {"AWS_CA_BUNDLE": bundle})


async def test_the_pods_identity_is_not_used_with_a_secrets_ca(
    store, source, behind_tls, certificates, monkeypatch
):
    async with behind_tls("good") as keys:
        for name, value in keys.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(SourceDeniedError, match="HTTP 403"):
            await store.fetch(source, {"AWS_CA_BUNDLE": (certificates / "ca.crt").read_text()})


async def test_an_untrusted_hub_mirror_is_named_too(store, behind_tls):
    async with behind_tls("good") as keys:
        url = keys["AWS_ENDPOINT_URL"]
        with pytest.raises(SourceDeniedError, match="TLS certificate is not trusted"):
            await store.fetch("hf://acme/pirate", {"HF_ENDPOINT": url})
        with pytest.raises(SourceDeniedError, match="TLS certificate is not trusted"):
            await anext(web.get(url, {}, "the file", "the token", proxy=False))


async def test_other_failures_to_connect_do_not_blame_the_certificate(store, s3, source, behind_tls):
    async with behind_tls("good") as closed:
        pass
    plain = closed | {"AWS_ENDPOINT_URL": s3.endpoint.replace("http:", "https:")}
    for keys, words in ((closed, "refuses the connection"), (plain, "does not speak TLS")):
        with pytest.raises(SourceUnavailableError, match=words):
            await store.fetch(source, keys)
