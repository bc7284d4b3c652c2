import asyncio
import itertools
from contextlib import AsyncExitStack, suppress

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from benchmarks.stand_in_pod import TOKEN, StandInPod
from lorakeet.common.admin_token import AdminToken
from lorakeet_operator.gateway.metrics import Metrics
from lorakeet_operator.gateway.pod_pool import PodPool
from lorakeet_operator.gateway.proxy import Proxy
from tests.support.eventually import eventually


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    return tmp_path / "token"


class Deployment:
    """Stand-in pods behind a Service that deals connections to the ready ones, and a gateway."""

    def __init__(self, stack, token_file):
        self.pods, self._stack, self._token_file = [], stack, token_file
        self._turn = itertools.count()

    async def open(self):
        service = await asyncio.start_server(self._forward, "127.0.0.1", 0)
        self._stack.callback(service.close)
        self.service = f"http://127.0.0.1:{service.sockets[0].getsockname()[1]}"
        self.http = await self._stack.enter_async_context(aiohttp.ClientSession())

    async def add_pod(self, **options):
        pod = await StandInPod(**options).start()
        self._stack.push_async_callback(pod.stop)
        self.pods.append(pod)
        return pod

    async def start(self, pods, hold_seconds=60, max_held=8, timeout_seconds=20, **options):
        for _ in range(pods):
            await self.add_pod(**options)
        self.metrics = Metrics()
        self.pool = PodPool(self.service, AdminToken(self._token_file), 0.03, timeout_seconds)
        self.proxy = Proxy(self.pool, self.metrics, hold_seconds, max_held)
        runner = web.ServerRunner(self.proxy.server(), shutdown_timeout=0.01)
        for close in (self.pool.close, self.proxy.close, runner.cleanup):
            self._stack.push_async_callback(close)
        await self.pool.start()
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        await eventually(lambda: len(self.pool.usable()) == pods)
        return self.pods

    def post(self, model="base", **body):
        return self.http.post(f"{self.url}/v1/completions", json={"model": model, **body})

    async def served_by(self, model="base", **body):
        async with self.post(model, **body) as answer:
            assert answer.status == 200, await answer.text()
            url = (await answer.json())["choices"][0]["text"]
        return next(pod for pod in self.pods if pod.url == url)

    async def hold_on(self, pod, model):
        """Makes `pod` the gateway's first choice for `model`."""
        pod.adapters[model] = 0
        await eventually(lambda: self.pool.pods[pod.url].holds(model))

    def metric(self, name, **labels):
        return self.metrics.registry.get_sample_value(f"lorakeet_gateway_{name}", labels)

    async def _forward(self, reader, writer):
        async def pipe(source, target):
            while (data := await source.read(65536)) and not target.is_closing():
                target.write(data)
            target.close()

        with suppress(OSError, asyncio.CancelledError):
            if ready := [pod for pod in self.pods if pod.ready]:
                port = URL(ready[next(self._turn) % len(ready)].url).port
                pod_reader, pod_writer = await asyncio.open_connection("127.0.0.1", port)
                await asyncio.gather(pipe(reader, pod_writer), pipe(pod_reader, writer))
        writer.close()


@pytest.fixture
async def deployment(token_file):
    async with AsyncExitStack() as stack:
        deployment = Deployment(stack, token_file)
        await deployment.open()
        yield deployment
