import json

import pytest

from tests.support import tiny
from tests.support.server import Server
from tests.tenants.receiver import Receiver

TENANTS = [
    {"name": "search", "apiKeys": ["search-key"], "adapters": ["sql"]},
    {"name": "support", "apiKeys": ["support-key"], "adapters": ["tickets"], "weight": 3},
    {"name": "audit", "apiKeys": ["audit-key"], "adapters": ["*"]},
    {"name": "narrow", "apiKeys": ["narrow-key"], "limits": {"concurrentRequests": 2}},
    {"name": "frugal", "apiKeys": ["frugal-key"], "limits": {"tokensPerMinute": 60}},
    {"name": "idle", "apiKeys": []},
]


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    model = tiny.save_model(folder / "model", max_position_embeddings=32768)
    for seed, name in enumerate(["sql", "tickets"]):
        tiny.save_adapter(folder / "claims/teams" / name, model, seed=seed)
    (folder / "token").write_text("admin-token")
    (folder / "tenants.yaml").write_text(json.dumps(TENANTS))
    (folder / "keys").mkdir()
    (folder / "keys/mounted").write_text("mounted-key")
    return folder


@pytest.fixture(scope="package")
def receiver(folder):
    with Receiver(folder) as receiver:
        yield receiver


@pytest.fixture(scope="package")
def servers(folder, receiver):
    """They start together. Each one's own clients have full access."""
    shared = ["--admin-token-file", folder / "token", "--kv-cache-memory-bytes=64Mi", "--max-num-seqs=8"]
    from_file = Server(
        folder / "model",
        *shared,
        *("--tenants", folder / "tenants.yaml", "--api-key=master-key", "--allow-runtime-adapters"),
        *("--lora-modules", *(f"{name}={folder}/claims/teams/{name}" for name in ("sql", "tickets"))),
        *("--access-log", "--otlp-traces-endpoint", receiver.url),
        folder=folder / "from-file",
        env={"OTEL_BSP_SCHEDULE_DELAY": "50"},
        api_key="master-key",
    )
    from_catalog = Server(
        folder / "model",
        *shared,
        *(
            "--catalog",
            folder / "catalog",
            "--claims-dir",
            folder / "claims",
            "--api-keys-dir",
            folder / "keys",
        ),
        "--metrics-need-key",
        folder=folder / "from-catalog",
        api_key="master-key",
    )
    try:
        yield from_file.wait(), from_catalog.wait()
        assert "Traceback" not in from_file.log + from_catalog.log
    finally:
        from_file.stop()
        from_catalog.stop()


@pytest.fixture
def server(servers):
    return servers[0]


@pytest.fixture
def pod(servers):
    return servers[1]
