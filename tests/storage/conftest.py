import subprocess
from contextlib import closing

import pytest

from lorakeet.storage.origins import clouds
from lorakeet.storage.paths import StoragePaths
from lorakeet.storage.store import AdapterStore
from lorakeet.storage.transfer import Transfer
from tests.storage.hub import SOURCE, Hub
from tests.support.azurite import Azurite
from tests.support.buckets import s3  # noqa: F401
from tests.support.files import write
from tests.support.oci import Registries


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
    clouds._open.cache_clear()
    yield lambda **variables: [monkeypatch.setenv(name, value) for name, value in variables.items()]
    clouds._open.cache_clear()


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")

    def openssl(arguments):
        subprocess.run(["openssl", *arguments.split()], cwd=folder, check=True, capture_output=True)

    def request(name, host="IP:127.0.0.1"):
        key = f"-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout {name}.key"
        return f"req {key} -subj /CN={name} -addext subjectAltName={host}"

    for name in ("ca", "other-ca"):
        openssl(f"{request(name)} -x509 -addext keyUsage=keyCertSign -out {name}.crt")
    servers = {
        "good": ("IP:127.0.0.1", 2),
        "misnamed": ("DNS:s3.invalid", 2),
        "expired": ("IP:127.0.0.1", -1),
    }
    for name, (host, days) in servers.items():
        openssl(f"{request(name, host)} -out csr")
        openssl(
            f"x509 -req -in csr -copy_extensions copy -CA ca.crt -CAkey ca.key -days {days} -out {name}.crt"
        )
    return folder


@pytest.fixture(scope="session")
def registries(tmp_path_factory, certificates):
    with Registries(tmp_path_factory.mktemp("oci"), certificates / "good") as servers:
        yield servers


@pytest.fixture(scope="session")
def azurite(tmp_path_factory, certificates):
    with Azurite(
        tmp_path_factory.mktemp("azurite"), certificates / "good", certificates / "ca.crt"
    ) as server:
        yield server


@pytest.fixture
def publish(request, tmp_path, hub):
    """Writes files to one kind of source, and returns that source with its credentials."""

    def publish(kind, files):
        if kind == "hub":
            hub.push({f"v[1]/{name}": data for name, data in files.items()})
            return f"{SOURCE}/v[1]", hub.credentials
        folder = write(tmp_path / "model", files)
        if kind == "folder":
            return folder, {}
        if kind == "registry":
            reference = f"{tmp_path.name.lower().replace('_', '')}:v1"
            return request.getfixturevalue("registries").push(reference, tmp_path / "model"), {}
        if kind == "azure":
            azurite = request.getfixturevalue("azurite")
            return azurite.upload(folder, tmp_path.name), azurite.credentials
        server = request.getfixturevalue("s3")
        return server.upload(folder, kind, tmp_path.name), server.credentials("alice")

    return publish
