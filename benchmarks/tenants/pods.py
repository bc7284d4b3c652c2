"""Real servers on loopback, and what the operator and a caller send them."""

import asyncio
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import aiohttp

from lorakeet.common.catalog import Admission, Candidate, Catalog, Entry, Version
from lorakeet.common.tenants import Limits, Tenancy, Tenant, key_digest
from tests.support import tiny
from tests.support.server import Server

_ADMIN = {"Authorization": "Bearer token"}


def tenant(name: str, weight: float = 1, **limits: int) -> Tenant:
    """Its key is its name."""
    digests, sources = [key_digest(name.encode())], ["pvc://adapters"]
    return Tenant(name=name, key_digests=digests, sources=sources, weight=weight, limits=Limits(**limits))


class Pods:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model = tiny.save_model(folder / "model", max_position_embeddings=8192)
        self.servers: list[Any] = []
        self._numbers = itertools.count(1)
        (folder / "token").write_text("token")

    async def __aenter__(self) -> Self:
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.http.close()
        for server in self.servers:
            server.stop()

    def start(self, *flags: str, paced: bool) -> Any:
        """A `paced` server has the stand-in for a GPU of `benchmarks.frontend`, which reads no weights."""
        # The test helper writes `serve` first, and the paced server takes only what follows it.
        skip_serve = (
            "import runpy, sys; del sys.argv[1]; "
            "runpy.run_module('benchmarks.frontend.paced_server', run_name='__main__')"
        )
        server = Server(
            f"--model={self.model}",
            *flags,
            f"--admin-token-file={self.folder / 'token'}",
            f"--claims-dir={self.folder}",
            env={"PYTHONPATH": str(Path(__file__).parents[2])},
            folder=self.folder / f"server-{len(self.servers)}",
            **({"command": [sys.executable, "-c", skip_serve]} if paced else {}),
        )
        self.servers.append(server)
        return server.wait()

    async def admit(self, folder: str) -> Version:
        candidate = Candidate(source=f"pvc://adapters/{folder}")
        url = self.servers[0].url + candidate.route
        async with self.http.post(url, data=candidate.model_dump_json(), headers=_ADMIN) as answer:
            admission = Admission.model_validate_json(await answer.read())
        assert admission.admitted, admission.refusal
        return Version(source=candidate.source, pin=admission.admitted.pin)

    async def publish(self, tenants: list[Tenant] | None, entries: Sequence[Entry] = ()) -> None:
        catalog = Catalog(
            number=next(self._numbers),
            adapters=list(entries),
            peers=[server.url for server in self.servers],
            tenancy=None if tenants is None else Tenancy(tenants=tenants),
        )
        body = catalog.model_dump_json(exclude_defaults=True)
        for server in self.servers:
            async with self.http.put(f"{server.url}/admin/catalog", data=body, headers=_ADMIN) as answer:
                answer.raise_for_status()

    def request(self, server: Any, key: str, prompt: int, output: int, **fields: object) -> Any:
        body = {"prompt": [9] * prompt, "max_tokens": output, "ignore_eos": True} | fields
        return self.http.post(f"{server.url}/v1/completions", json=body, headers={"x-api-key": key})

    async def complete(self, server: Any, key: str, prompt: int, output: int, **fields: object) -> int:
        async with self.request(server, key, prompt, output, **fields) as answer:
            await answer.read()
            return int(answer.status)


async def cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    """Raises the error of any that had ended with one."""
    for task in tasks:
        if not task.cancel():
            task.result()
    await asyncio.gather(*tasks, return_exceptions=True)
