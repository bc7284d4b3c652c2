"""The CPU time that a server pod spends on finding that a followed adapter has not changed.

    python -m benchmarks.probing

The stores are the tests' own, in other processes, and their time is not counted.
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

import uvloop

from lorakeet.common.catalog import Credentials
from lorakeet.storage.paths import StoragePaths
from lorakeet.storage.store import AdapterStore
from tests.support.files import adapter_bytes, write
from tests.support.oci import Registries
from tests.support.s3 import S3
from tools.programs import output

ADAPTERS, PERIOD_SECONDS = 2000, 300


async def cpu_seconds_a_probe(cache: Path, source: str, credentials: Credentials, probes: int) -> float:
    with closing(AdapterStore(StoragePaths(cache))) as store:
        pin = await store.fetch(source, credentials)
        started = time.process_time()
        for _ in range(probes):
            assert not (await store.probe(source, credentials, pin)).changed
        return (time.process_time() - started) / probes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--probes", type=int, default=300)
    probes = parser.parse_args().probes
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        folder = write(root / "adapter", adapter_bytes())
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=registry -addext subjectAltName=IP:127.0.0.1"
        output(["openssl", *request.split(), "-keyout", "tls.key", "-out", "tls.crt"], cwd=root)
        with S3(root) as s3, Registries(root, root / "tls") as registries:
            registries.push("sql:v1", Path(folder))
            login = registries.login("basic") | {"ca.crt": (root / "tls.crt").read_text()}
            sources = {
                "folder": (folder, {}),
                "S3": (s3.upload(folder, "alice", "sql"), s3.credentials("alice")),
                "registry, with TLS and a login": (registries.source("sql:v1", "basic"), login),
            }
            for label, (source, credentials) in sources.items():
                seconds = uvloop.run(cpu_seconds_a_probe(root / "cache", source, credentials, probes))
                share = seconds * ADAPTERS / PERIOD_SECONDS
                print(f"{label}: {seconds * 1e3:.2f} ms, or {share:.1%} of a core for {ADAPTERS:,} adapters")


if __name__ == "__main__":
    main()
