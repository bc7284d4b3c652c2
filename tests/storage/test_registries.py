import base64
import json
import logging
import tarfile

import pytest

from lorakeet.common.errors import AdapterError
from lorakeet.common.sources import parse
from lorakeet.common.tenants import Confinement
from lorakeet.storage.errors import (
    RevisionLostError,
    SourceDeniedError,
    SourceNotFoundError,
    SourceUnavailableError,
)
from lorakeet.storage.listing import Locator
from lorakeet.storage.model import open_model
from lorakeet.storage.origins.logins import find_login
from lorakeet.storage.origins.opening import open_origin
from tests.support.files import WEIGHTS, adapter_bytes, left_in, read, write
from tests.support.oci import PASSWORD, layer, under

pytestmark = pytest.mark.anyio

FILES = adapter_bytes(size=3 << 20) | {"additional_chat_templates/default.jinja": b"t"}
BUSYBOX = layer({"bin/busybox": b"x", "bin/sh": (tarfile.SYMTYPE, "/bin/busybox"), "etc/passwd": b"root"})


@pytest.fixture(autouse=True)
def docker_config(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    return tmp_path / "config.json"


@pytest.fixture(scope="module")
def pushed(registries, tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("up"), FILES)
    for reference in ("search/sql:v1", "public/sql:latest"):
        registries.push(reference, folder)
    return registries


async def files_of(store, source, credentials=None):
    return read(store.disk.folder((await store.fetch(source, credentials or {})).revision))


@pytest.mark.parametrize(
    ("cwd", "paths"), [("run/sql", []), ("run/sql", ["."]), ("run", ["sql"]), ("", ["run/sql"]), ("", [])]
)
async def test_an_adapter_is_found_however_oras_pushed_it(store, registries, tmp_path, cwd, paths):
    write(tmp_path / "up/run/sql", FILES | {"optimizer.pt": b"x"})
    assert await files_of(store, registries.push("ways:v1", tmp_path / "up" / cwd, *paths)) == FILES


async def test_a_modelcar_is_read_as_a_container_would_see_it(store, registries):
    stale = adapter_bytes(1) | {
        "tokenizer.json": b"deleted",
        "additional_chat_templates/tool_use.jinja": b"o",
    }
    deletions = {".wh.tokenizer.json": b"", "additional_chat_templates/.wh..wh..opq": b""}
    top = layer(under("./models", FILES | deletions), compress=bytes)
    registries.push_image("car:v1", BUSYBOX, layer(under("/models", stale)), top)
    assert await files_of(store, registries.source("car:v1")) == FILES


async def test_an_index_gives_every_pod_the_same_platform(store, registries):
    platforms = [("unknown", "unknown"), ("linux", "arm64"), ("linux", "amd64")]
    manifests = [
        registries.push_image(f"multi:{seed}", layer(under("models", adapter_bytes(seed))))
        | {"platform": {"os": system, "architecture": architecture}}
        for seed, (system, architecture) in enumerate(platforms)
    ]
    registries.put_manifest("multi:v1", "index", {"manifests": manifests})
    assert await files_of(store, registries.source("multi:v1")) == adapter_bytes(2)


async def test_one_of_an_images_adapters_is_named_by_its_folder(store, registries):
    both = under("models/a", adapter_bytes(1)) | under("models/b", adapter_bytes(2))
    registries.push_image("two:latest", BUSYBOX, layer(both))
    with pytest.raises(AdapterError, match="Name the subfolder") as error:
        await store.fetch(registries.source("two"), {})
    assert await files_of(store, str(error.value).rpartition(" as in ")[2]) == adapter_bytes(2)
    assert await files_of(store, registries.source("two:latest/models/a")) == adapter_bytes(1)


async def test_a_pin_outlives_a_moved_tag_but_not_its_manifest(store, registries):
    first = registries.push_image("moved:v1", layer(adapter_bytes()))["digest"]
    pin = await store.fetch(source := registries.source("moved:v1"), {})
    await store.disk.remove(pin.revision)
    registries.push_image("moved:v1", layer(adapter_bytes(1)))
    assert not await store.source_changed(source, {}, pin)
    await store.restore(source, {}, pin, [])
    assert (
        read(store.disk.folder(pin.revision)) == await files_of(store, f"{source}@{first}") == adapter_bytes()
    )
    await store.disk.remove(pin.revision)
    registries.oras("manifest", "delete", "--force", f"{registries.hosts['open']}/moved@{first}")
    assert await store.source_changed(source, {}, pin)
    with pytest.raises(RevisionLostError):
        await store.restore(source, {}, pin, [])


async def test_a_tag_is_followed_without_pulling_a_layer(store, registries):
    registries.push_image("followed:v1", first := layer(adapter_bytes(11)))
    pin = await store.fetch(source := registries.source("followed:v1"), {})
    registries.stored(first).write_bytes(b"would fail")
    assert not (await store.probe(source, {}, pin)).changed
    digest = registries.push_image("followed:v1", layer(adapter_bytes(12)))["digest"]
    probe = await store.probe(source, {}, pin)
    assert (probe.changed, probe.settle_seconds) == (True, 0)
    assert (
        Locator.decode((await store.fetch(source, {}, fingerprint=probe.fingerprint)).locator).manifest
        == digest
    )


@pytest.mark.parametrize("damage", [lambda data: data[:600] + b"!" + data[601:], lambda data: data[:600]])
@pytest.mark.parametrize("archived", [False, True])
async def test_a_damaged_blob_leaves_nothing(store, registries, tmp_path, archived, damage):
    files = adapter_bytes(tmp_path.name)
    blob = layer(dict(reversed(files.items())), compress=bytes) if archived else files[WEIGHTS]
    write(tmp_path / "up", {"model.tar": blob} if archived else files)
    source = registries.push("damaged:v1", tmp_path / "up")
    registries.stored(blob).write_bytes(damage(blob))
    with pytest.raises(SourceUnavailableError, match=r"other bytes than sha256:|cut off"):
        await store.fetch(source, {})
    assert left_in(store) == []


async def test_a_damaged_layer_is_not_blamed_on_its_author(store, registries):
    registries.push_image("garbled:v1", blob := layer(adapter_bytes(13, size=3 << 20)))
    registries.stored(blob).write_bytes(bytes([1] * 20) + blob[20:])
    with pytest.raises(SourceUnavailableError, match="other bytes than sha256:"):
        await store.fetch(registries.source("garbled:v1"), {})


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
async def test_a_link_in_a_layer_is_not_followed(store, registries, tmp_path, kind):
    outside = write(tmp_path / "outside", adapter_bytes())
    registries.push_image("linked:v1", layer(adapter_bytes() | {WEIGHTS: (kind, f"{outside}/{WEIGHTS}")}))
    with pytest.raises(AdapterError, match=f"{WEIGHTS} in .* is a link"):
        await store.fetch(registries.source("linked:v1"), {})


async def test_a_refused_layer_ends_its_download_with_the_true_cause(store, registries):
    registries.push_image("escaping:v1", layer({"../x": b"x"} | FILES))
    with pytest.raises(AdapterError, match=r"a path in it has '\.\.'"):
        await store.fetch(registries.source("escaping:v1"), {})


@pytest.mark.parametrize("reference", ["absent:v1", "search/sql:absent", "search/sql:v1/absent"])
async def test_what_is_missing_is_not_found(store, pushed, reference):
    with pytest.raises(SourceNotFoundError, match="Check its spelling"):
        await store.fetch(pushed.source(reference), {})


@pytest.mark.parametrize("server", ["basic", "bearer"])
async def test_a_private_repository_opens_to_its_login_alone(store, pushed, certificates, caplog, server):
    caplog.set_level(logging.DEBUG)
    source, ca = pushed.source("search/sql:v1", server), {"ca.crt": (certificates / "ca.crt").read_text()}
    assert await files_of(store, source, ca | pushed.login(server)) == FILES
    for other in ({}, pushed.login("open"), pushed.login(server, "wrong")):
        with pytest.raises(
            SourceDeniedError, match=r"HTTP 401.*login for 127.0.0.1:\d+ in .*dockerconfigjson"
        ):
            await store.fetch(source, ca | other)
    assert PASSWORD not in caplog.text and base64.b64encode(b"alice:").decode() not in caplog.text


async def test_a_public_repository_is_read_with_an_anonymous_token(store, pushed):
    assert await files_of(store, pushed.source("public/sql", "bearer")) == FILES


async def test_a_token_that_lapses_between_layers_is_renewed(store, pushed, storage_paths):
    origin = open_origin(pushed.source("search/sql:v1", "bearer"), storage_paths, pushed.login("bearer"))
    found = await store.transfer.list(origin)
    origin._repository._sdk.auth.headers = {"Authorization": "Bearer lapsed"}
    assert await store.transfer.copy(origin, found.files[WEIGHTS], None)


async def test_a_token_servers_outage_is_no_refusal(store, pushed, monkeypatch):
    monkeypatch.setattr(pushed, "token_status", 503)
    with pytest.raises(SourceUnavailableError, match="HTTP 503"):
        await store.fetch(pushed.source("search/other:v1", "bearer"), pushed.login("bearer"))


async def test_a_registrys_ca_comes_from_the_secret_or_the_deployment(
    store, pushed, certificates, tmp_path, monkeypatch
):
    source, login = pushed.source("search/sql:v1", "basic"), pushed.login("basic")
    assert await store.fetch(source, login | {"ca.crt": (certificates / "ca.crt").read_text()})
    monkeypatch.setenv("LORAKEET_CA_BUNDLE", str(bundle := tmp_path / "ca.crt"))
    bundle.write_text((certificates / "other-ca.crt").read_text())
    with pytest.raises(SourceDeniedError, match=r"TLS certificate is not trusted.*ca.crt"):
        await store.fetch(source, login)
    bundle.write_text((certificates / "ca.crt").read_text())
    assert await store.fetch(source, login)


async def test_plain_http_to_another_machine_must_be_asked_for(store, pushed, monkeypatch):
    monkeypatch.setattr("lorakeet.storage.origins.registry._LOOPBACK", "nothing")
    with pytest.raises(SourceDeniedError, match=r"does not speak TLS.*OCI_PLAIN_HTTP"):
        await store.fetch(pushed.source("public/sql"), {})
    assert await store.fetch(pushed.source("public/sql"), {"OCI_PLAIN_HTTP": "true"})


async def test_the_pods_login_opens_a_tenants_sources_and_no_other(store, pushed, docker_config):
    docker_config.write_text(pushed.login("bearer")[".dockerconfigjson"])
    source = pushed.source("search/sql:v1", "bearer")
    search, sea = (Confinement(tenant=t, sources=[pushed.source(t, "bearer")]) for t in ("search", "sea"))
    assert await store.fetch(source, {}) == await store.fetch(source, {}, search)
    for secret, confinement in (({}, sea), ({"OCI_PLAIN_HTTP": "true"}, search)):
        with pytest.raises(SourceDeniedError):
            await store.fetch(source, secret, confinement)


async def test_a_modelcar_is_pulled_once_for_its_cache(registries, storage_paths):
    model = {"config.json": b"{}", "model.safetensors": b"weights of a modelcar"}
    registries.push_image("base:v1", BUSYBOX, blob := layer(under("models", model | {"README.md": b""})))
    source, pins = registries.source("base:v1"), []
    assert not (await open_model(source, storage_paths, config_only=True)).has_weights
    for _ in range(2):
        await (opened := await open_model(source, storage_paths)).fetch_weights()
        assert model.items() <= read(opened.folder).items()
        pins.append(await opened.pin())
        registries.stored(blob).write_bytes(b"would fail")
    assert pins[0] == pins[1]


@pytest.mark.parametrize(
    ("source", "keys", "chosen"),
    [
        ("docker.io/acme/sql", ["ghcr.io", "https://index.docker.io/v1/"], 1),
        ("r.io/team/sql", ["r.io", "r.io/team", "r.io/tea", "r.io/team/other"], 1),
        ("eu.r.io/sql", ["*.r.io", "https://EU.r.io"], 1),
        ("eu.r.io/sql", ["*.r.io"], 0),
        ("a.b.r.io/sql", ["*.r.io", "r.io"], None),
        ("r.io:5000/sql", ["r.io"], None),
    ],
)
def test_the_most_specific_login_that_covers_an_image_is_chosen(source, keys, chosen):
    config = {"auths": {key: {"username": key, "password": "a:b"} for key in keys}, "credsStore": "desktop"}
    login = find_login(json.dumps(config), "it", parse(f"oci://{source}"))
    assert login == (None if chosen is None else (keys[chosen], "a:b"))


@pytest.mark.parametrize("config", ['{"auths": []}', '{"auths": {"r.io": {"auth": "secret"}}}', "{secret}"])
def test_a_malformed_docker_config_is_named_and_not_shown(config):
    with pytest.raises(
        SourceDeniedError, match=r"^it is not a Docker config with USER:PASSWORD logins\. Make"
    ):
        find_login(config, "it", parse("oci://r.io/sql"))
