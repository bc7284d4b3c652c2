"""The part of a server pod that shares tenants' limits, alone behind its admin route."""

import asyncio
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from lorakeet.api.tenants.peers import Peers
from lorakeet.api.tenants.quotas import Quotas
from lorakeet.common.admin_token import AdminToken


class StandInPeer:
    def __init__(self, token_file: Path) -> None:
        self.peers = Peers(AdminToken(token_file))
        self.quotas = Quotas(self.peers)
        self.awake = asyncio.Event()
        """While it is clear, the pod accepts connections and answers nothing."""
        self.awake.set()
        self.exchanges = 0
        self._runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=0.01)

    async def start(self) -> "StandInPeer":
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._running = asyncio.create_task(self.peers.run())
        return self

    async def stop(self) -> None:
        if self._running.cancel():
            with suppress(asyncio.CancelledError):
                await self._running
            await self._runner.cleanup()
        elif not self._running.cancelled():
            self._running.result()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        body = await request.read()
        await self.awake.wait()
        self.exchanges += 1
        return web.Response(body=self.peers.answer(body, self.url))
