"""Probes and life-cycle hooks, which are made of the same few actions."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp

from tools.local_cluster.node import Json
from tools.local_cluster.node.launch import Root


def port_number(port: int | str, containers: list[Json]) -> int | None:
    if isinstance(port, int):
        return port
    declared = itertools.chain.from_iterable(container.get("ports", []) for container in containers)
    return next((each["containerPort"] for each in declared if each.get("name") == port), None)


@dataclass(frozen=True)
class Target:
    """One run of a container, as an action reaches it."""

    spec: Json
    address: str
    root: Root
    environment: dict[str, str]

    async def perform(self, action: Json, timeout: float) -> bool:
        try:
            async with asyncio.timeout(timeout):
                return await self._perform(action)
        except (OSError, aiohttp.ClientError):
            return False

    async def probe_results(self, probe: Json) -> AsyncIterator[bool]:
        """Yields a probe's result whenever it reaches its success or failure threshold."""
        await asyncio.sleep(probe.get("initialDelaySeconds", 0))
        last, streak = None, 0
        while True:
            passed = await self.perform(probe, probe["timeoutSeconds"])
            last, streak = passed, streak + 1 if passed == last else 1
            if streak >= probe["successThreshold" if passed else "failureThreshold"]:
                yield passed
            await asyncio.sleep(probe["periodSeconds"])

    async def _perform(self, action: Json) -> bool:
        match action:
            case {"httpGet": get}:
                url = f"http://{self.address}:{port_number(get['port'], [self.spec])}{get['path']}"
                headers = {header["name"]: header["value"] for header in get.get("httpHeaders", [])}
                async with aiohttp.request("GET", url, headers=headers, allow_redirects=False) as response:
                    return response.ok
            case {"tcpSocket": {"port": port}}:
                _, writer = await asyncio.open_connection(self.address, port_number(port, [self.spec]))
                writer.close()
                return True
            case {"sleep": {"seconds": seconds}}:
                return await asyncio.sleep(seconds, True)
            case {"exec": {"command": command}}:
                words = map(self.root.rewrite, command)
                process = await asyncio.create_subprocess_exec(
                    *words, env=self.environment, cwd=self.root.folder
                )
                try:
                    return await process.wait() == 0
                finally:
                    if process.returncode is None:
                        process.kill()
        return False
