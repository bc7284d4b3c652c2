"""The node's connection to the API server, and informers for the objects that it watches."""

import asyncio
import json
import logging
import ssl
from collections.abc import Callable
from datetime import UTC, datetime

import aiohttp

from tools.local_cluster.layout import Layout
from tools.local_cluster.node import Json

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.5


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def path_of(plural: str, item: Json) -> str:
    return f"namespaces/{item['metadata']['namespace']}/{plural}/{item['metadata']['name']}"


class Api:
    def __init__(self, layout: Layout) -> None:
        self.session = aiohttp.ClientSession(
            f"{layout.api_url}/api/v1/",
            headers={"Authorization": f"Bearer {layout.token.read_text()}"},
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=layout.certificate)),
            timeout=aiohttp.ClientTimeout(connect=10),
            read_bufsize=4 << 20,  # A watch sends each object as one line.
        )

    async def write(self, method: str, path: str, body: Json) -> Json | None:
        """Retries while the API server is down. Returns None if it refuses, as when the object is gone."""
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}"}
        while True:
            try:
                async with self.session.request(method, path, json=body, headers=headers) as response:
                    if response.ok:
                        return dict(await response.json())
                    log.info("%s %s: %s", method, path, await response.text())
                    if response.status < 500 and response.status != 429:
                        return None
            except aiohttp.ClientError as error:
                log.info("%s %s: %s", method, path, error)
            await asyncio.sleep(_RETRY_SECONDS)


class Informer:
    """The objects of one kind, by namespace and name."""

    def __init__(self, plural: str, field_selector: str = "") -> None:
        self.items: dict[tuple[str, str], Json] = {}
        self._plural = plural
        self._query = {"fieldSelector": field_selector}

    def within(self, namespace: str) -> list[Json]:
        return [item for key, item in self.items.items() if key[0] == namespace]

    async def follow(self, api: Api, changed: Callable[[], None]) -> None:
        while True:
            try:
                await self._list_and_watch(api, changed)
            except aiohttp.ClientError as error:
                log.info("watching %s: %s", self._plural, error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _list_and_watch(self, api: Api, changed: Callable[[], None]) -> None:
        async with api.session.get(self._plural, params=self._query, raise_for_status=True) as response:
            listing = await response.json()
        self.items = {_key(item): item for item in listing["items"]}
        changed()
        query = self._query | {"watch": "true", "resourceVersion": listing["metadata"]["resourceVersion"]}
        async with api.session.get(self._plural, params=query, raise_for_status=True) as response:
            async for line in response.content:
                match json.loads(line):
                    case {"type": "ADDED" | "MODIFIED", "object": item}:
                        self.items[_key(item)] = item
                    case {"type": "DELETED", "object": item}:
                        del self.items[_key(item)]
                    case _:
                        return
                changed()


def _key(item: Json) -> tuple[str, str]:
    return item["metadata"]["namespace"], item["metadata"]["name"]
