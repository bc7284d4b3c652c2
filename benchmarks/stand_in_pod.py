"""A server pod without a model, for measuring and testing the gateway alone.

It keeps the adapters that it was last asked for, and answers with `max_tokens` events that name it.
"""

import asyncio
import json
import sys
from collections import OrderedDict
from collections.abc import Awaitable, Callable

import uvloop
from aiohttp import web

from lorakeet.common.routing import Occupancy

TOKEN = "stand-in-token"

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class StandInPod:
    def __init__(self, room: int = 25, load_seconds: float = 0.0, token_seconds: float = 0.0) -> None:
        self.ready, self.catalog_number = True, 1
        self.has_tenants = False
        self.awake = asyncio.Event()
        """While it is clear, the pod accepts connections and answers nothing."""
        self.awake.set()
        self.answer: Handler = self.generate
        self.adapters = OrderedDict[str, float]()
        """When each is, or was, done loading."""
        self.running = self.requests = self.cold_loads = self.stalled = 0
        self._gone = False
        self._room, self._load_seconds, self._token_seconds = room, load_seconds, token_seconds
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)

    async def start(self) -> "StandInPod":
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def stop_listening(self) -> None:
        """Like a process that has exited, except that requests in progress may still finish."""
        self._gone, self.ready = True, False
        for site in self._runner.sites:
            await site.stop()

    async def generate(self, request: web.BaseRequest) -> web.StreamResponse:
        body = await request.json()
        await self._load(body["model"])
        chunk = {
            "object": "text_completion",
            "model": body["model"],
            "choices": [{"index": 0, "text": self.url}],
        }
        if not body.get("stream"):
            return web.json_response(chunk)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        event = f"data: {json.dumps(chunk)}\n\n".encode()
        for _ in range(body.get("max_tokens", 1)):
            await response.write(event)
            await asyncio.sleep(self._token_seconds)
        await response.write(b"data: [DONE]\n\n")
        return response

    async def _load(self, name: str) -> None:
        now = asyncio.get_running_loop().time()
        if name == "base":
            return
        if name not in self.adapters:
            self.cold_loads += 1
            self.adapters[name] = now + self._load_seconds
            if len(self.adapters) > self._room:
                self.adapters.popitem(last=False)
        self.adapters.move_to_end(name)
        if self.adapters[name] > now:
            await asyncio.sleep(self.adapters[name] - now)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.stalled += not self.awake.is_set()
        await self.awake.wait()
        if self._gone and request.transport:
            request.transport.abort()
            return web.Response()
        if request.path == "/admin/occupancy":
            if request.headers.get("Authorization") != f"Bearer {TOKEN}":
                return web.Response(status=401)
            occupancy = Occupancy(
                url=self.url,
                ready=self.ready,
                catalog_number=self.catalog_number,
                requests=self.running,
                models=["base", *self.adapters],
                has_tenants=self.has_tenants,
            )
            return web.json_response(text=occupancy.model_dump_json())
        if not self.ready:
            return web.Response(status=503)
        self.requests += 1
        self.running += 1
        try:
            return await self.answer(request)
        finally:
            self.running -= 1


async def _serve(token_seconds: float) -> None:
    print((await StandInPod(token_seconds=token_seconds).start()).url, flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(_serve(float(sys.argv[1])))
